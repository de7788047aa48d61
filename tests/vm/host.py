"""A Debian node under real systemd, on which the manual's commands have installed the project."""

import contextlib
import json
import shutil
import subprocess
import tempfile
import uuid
from pathlib import Path

from tests.lab import config, install
from tests.lab.cloud import Cloud
from tests.lab.layout import LOOPBACK
from tests.support import manual, wait
from tests.support.compute_host import ComputeHost
from tests.vm import machine, wheels

CONTROLLER, MAC = "192.0.2.1", "02:00:00:00:00:01"
NO_GUEST = "cloud-init=disabled systemd.mask=ssh.service"
PACKAGES = ("neutron-common", "neutron-metadata-agent", "neutron-dhcp-agent")
ASK = "/usr/bin/python3 -m tests.vm.inside.ask"
PATIENCE = 240


class Host(machine.Shell):
    def __init__(self, path, name, cloud):
        super().__init__(path)
        self.name, self.cloud = name, cloud

    def follow(self, heading):
        """Run the commands that the manual gives under this heading."""
        return self.run(f"cd /root/checkout\n{manual.block(heading)}", timeout=1800)

    def until(self, condition, what):
        return wait.until(condition, PATIENCE, what, interval=1)

    def show(self, unit, name):
        return self.run(f"systemctl show --value --property {name} {unit}")

    def state(self, unit):
        return self.show(unit, "ActiveState")

    def processes(self, unit):
        """The user and title of each process in the unit's control group, by pid."""
        listing = self.run("ps -eww -o pid=,unit:64=,user:16=,args=")
        rows = (line.split(maxsplit=3) for line in listing.splitlines())
        return {int(row[0]): (row[2], row[3]) for row in rows if row[1] == f"{unit}.service"}

    def pids(self, unit, title):
        return {pid for pid, (_, words) in self.processes(unit).items() if title in words}

    def journal(self, unit):
        """What the unit has logged since it last started."""
        this_run = self.show(unit, "InvocationID")
        return self.run(f"journalctl --output cat _SYSTEMD_INVOCATION_ID={this_run}")

    def errors(self, unit):
        """Return the unit's logged errors, except outages, which depend on the lab's load."""
        lines = self.journal(unit).splitlines()
        return [line for line in lines if " ERROR " in line and "Outage of" not in line]

    def wait_logged(self, unit, text):
        self.until(lambda: text in self.journal(unit), f"{unit} to log {text!r}")

    def row(self, agent_type):
        return next(iter(self.cloud.agents(host=self.name, agent_type=agent_type)), None)

    def wait_heartbeat(self, agent_type):
        def stamp():
            return (self.row(agent_type) or {}).get("heartbeat_timestamp")

        before = stamp()
        self.until(lambda: stamp() != before, f"a heartbeat of the {agent_type}")

    def ask(self, guest):
        """The instance id that the metadata socket gives this guest, "stock", or a failure."""
        return self.run(f"cd /root/checkout; {ASK} {guest.ip} {guest.network_id} 0")

    @contextlib.contextmanager
    def load(self, guest):
        """Send requests during the block, and fail if any answer is not the guest's own."""

        def answers():
            return self.run("cat /run/answers").splitlines()

        def wait_for_more():
            before = len(answers())
            self.until(lambda: len(answers()) > before + 2, "answers")

        self.run(
            "systemd-run --unit load --collect --service-type exec --working-directory "
            "/root/checkout -p StandardOutput=truncate:/run/answers "
            f"{ASK} {guest.ip} {guest.network_id} 600"
        )
        try:
            wait_for_more()
            yield
            wait_for_more()
        finally:
            self.run("systemctl stop load")
        assert set(answers()) == {guest.instance_id}

    @contextlib.contextmanager
    def client(self, guest, outer):
        """A namespace "guest" with the port's MAC. The other end of its cable is `outer`."""
        self.run(
            f"ip netns add guest; ip link add {outer} up type veth "
            f"peer name eth0 address {guest.mac} netns guest; ip -n guest link set eth0 up"
        )
        try:
            yield
        finally:
            self.run(f"ip link delete {outer}; ip netns delete guest")

    def lease(self):
        """Get a lease, configure its address with an on-link route, and return the address."""
        self.write(
            "/root/lease",
            '#!/bin/sh\n[ "$1" = bound ] || exit 0\nip address replace $ip/24 dev eth0\n'
            "ip route replace 169.254.169.254 dev eth0\necho $ip",
        )
        command = "ip netns exec guest udhcpc -i eth0 -fnq -t 40 -s /root/lease 2>/dev/null"
        return self.run(f"chmod +x /root/lease; {command}")

    def instance_of_client(self):
        url = "http://169.254.169.254/openstack/latest/meta_data.json"
        return json.loads(self.run(f"ip netns exec guest busybox wget -qO- {url}"))["uuid"]


def _write_config(lab, name, folder):
    """Debian's settings, with the lab as the controller."""
    common = {
        "transport_url": lab.transport_url.replace(LOOPBACK, CONTROLLER),
        "interface_driver": "openvswitch",
        "agent.root_helper": "sudo neutron-rootwrap /etc/neutron/rootwrap.conf",
        "agent.report_interval": 5,
        "child_timeout": 14,  # An emulated processor takes over 30 s to start all children at once.
        "oslo_concurrency.lock_path": "/var/lock/neutron",
    }
    metadata = {
        "nova_metadata_host": CONTROLLER,
        "nova_metadata_port": lab.port("nova"),
        "metadata_proxy_shared_secret": lab.secret,
        "metadata_request_deadline": 120,  # The emulator takes the lab's processors too.
    }
    dhcp = {"enable_isolated_metadata": True, "agent.availability_zone": name}
    folder.mkdir()
    config.write_ini(folder / "neutron.conf", common)
    config.write_ini(folder / "metadata_agent.ini", metadata)
    config.write_ini(folder / "dhcp_agent.ini", dhcp)


def _files(lab, name, folder):
    """Return the files to put into the machine, keyed by their paths there."""
    _write_config(lab, name, folder / "config")
    git = ["git", "ls-files", "--cached", "--others", "--exclude-standard"]
    for path in subprocess.check_output(git, cwd=wheels.CHECKOUT, text=True).splitlines():
        (folder / "checkout" / path).parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileNotFoundError):
            shutil.copy(wheels.CHECKOUT / path, folder / "checkout" / path)
    return {
        "root/checkout": folder / "checkout",
        "root/config": folder / "config",
        "root/wheels": wheels.wheelhouse(lab),
        "opt": wheels.preloaded_opt(lab),
        **{f"root/debian/{package}": install.unpack(lab, package) for package in PACKAGES},
    }


def _lead_to_lab(lab, namespace):
    """Let the machine reach the broker and Nova, and nothing else."""
    ports = [lab.port("rabbitmq"), lab.port("nova")]
    for port in ports:
        namespace.relay(port)
    namespace.ip(f"address add {CONTROLLER}/24 dev tap0")
    namespace.run("sysctl", "net.ipv4.conf.tap0.route_localnet=1")
    hook = "type nat hook prerouting priority dstnat"
    rule = f"ip daddr {CONTROLLER} tcp dport {{ {ports[0]}, {ports[1]} }} dnat to {LOOPBACK}"
    namespace.run("nft", f"table ip lab {{ chain in {{ {hook}; {rule}; }}; }}")


def remove_rows(cloud, name):
    for row in cloud.agents(host=name):
        cloud.call("DELETE", f"agents/{row['id']}")


@contextlib.contextmanager
def installed(lab):
    install.apt("nftables", "procps")
    name, cloud = f"vm-{uuid.uuid4().hex[:8]}", Cloud(lab)
    with contextlib.ExitStack() as stack:
        stack.callback(remove_rows, cloud, name)
        files = _files(lab, name, Path(stack.enter_context(tempfile.TemporaryDirectory())))
        namespace = stack.enter_context(ComputeHost())
        stack.enter_context(machine.tap(namespace, "tap0"))
        _lead_to_lab(lab, namespace)
        booting = machine.booted(
            lab, namespace, "tap0", MAC, kernel_arguments=NO_GUEST, files=files
        )
        host = Host(stack.enter_context(booting).path, name, cloud)
        host.run(f"HOST={name} bash -e /root/checkout/tests/vm/inside/prepare.sh", timeout=600)
        host.follow("Install")
        yield host
