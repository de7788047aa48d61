"""A Debian node under real systemd, with the stock agents' units and our package at hand."""

import collections
import contextlib
import operator
import shutil
import subprocess
import tempfile
import uuid
from pathlib import Path

from tests.lab import config, install
from tests.lab.cloud import Cloud
from tests.lab.layout import LOOPBACK, Lab
from tests.support import manual, packages, wait
from tests.support.compute_host import ComputeHost, tap_name
from tests.vm import earlier, machine

CONTROLLER, MAC = "192.0.2.1", "02:00:00:00:00:01"
NO_GUEST = "cloud-init=disabled systemd.mask=ssh.service"
STOCK_AGENTS = ("neutron-metadata-agent", "neutron-dhcp-agent", "neutron-ovn-metadata-agent")
UNITS = ("metadata-proxy.socket", *(f"metadata-proxy{end}" for end in ("", "-dhcp", "-ovn")))
SOUTHBOUND_PORT = 6642
GUEST = "ip netns exec guest /root/checkout/tests/vm/inside/guest.sh"
ASK = "/usr/bin/python3 -m tests.vm.inside.ask"
PATIENCE = 240


class Host(machine.Shell):
    def __init__(self, path, name, cloud, namespace):
        super().__init__(path)
        self.name, self.cloud, self.namespace = name, cloud, namespace

    def follow(self, heading, folder="/root", **variables):
        """Run the commands that the manual gives under this heading."""
        settings = "".join(f"{name}='{value}'\n" for name, value in variables.items())
        return self.run(f"cd {folder}\n{settings}{manual.block(heading)}", timeout=1800)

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
    def _asking(self, command, expected):
        """Run a command that asks again and again, from before the block until after it.

        Yields a list, which holds all the answers once the block has ended.
        """
        unit, answers = f"asking-{uuid.uuid4().hex[:8]}", []

        def wait_for_more():
            def counts():
                answers[:] = self.run(f"cat /run/{unit}").splitlines()
                return [answers.count(each) for each in expected]

            goals = [each + 2 for each in counts()]
            self.until(lambda: all(map(operator.ge, counts(), goals)), f"more of {expected}")

        self.run(
            f"systemd-run --unit {unit} --collect --service-type exec --working-directory "
            f"/root/checkout -p StandardOutput=append:/run/{unit} -p StandardError=journal "
            f"{command}"
        )
        try:
            wait_for_more()
            yield answers
            wait_for_more()
        finally:
            self.run(f"systemctl stop {unit}")
            print(collections.Counter(answers))

    @contextlib.contextmanager
    def load(self, guest):
        """Ask on the metadata socket during the block. Every answer must be the guest's own."""
        command = f"{ASK} {guest.ip} {guest.network_id} 1200"
        with self._asking(command, [guest.instance_id]) as answers:
            yield
        assert set(answers) == {guest.instance_id}

    @contextlib.contextmanager
    def client_asks(self, guest, *, may_fail=False):
        """The client asks for leases and metadata during the block, and never repeats a request."""
        own = {guest.ip, guest.instance_id}
        patience = f"env SECONDS_TO_WAIT={30 if may_fail else 200}"
        with self._asking(f"{patience} {GUEST} repeat", sorted(own)) as answers:
            yield
        assert set(answers) - ({"no lease", "no metadata"} if may_fail else set()) == own

    @contextlib.contextmanager
    def client(self, guest, outer=None):
        """A namespace "guest" with the port's MAC. Its cable ends in `outer`, or the port's tap."""
        outer = outer or tap_of(guest)
        self.run(
            f"ip netns add guest; ip link add {outer} up type veth "
            f"peer name eth0 address {guest.mac} netns guest; ip -n guest link set eth0 up; "
            # An emulated processor's restart outlasts the usual three tries of ARP.
            "ip netns exec guest sysctl net.ipv4.neigh.eth0.{u,m}cast_solicit=1000"
        )
        try:
            yield
        finally:
            self.run(
                f"ovs-vsctl --if-exists del-port {outer}; ip link delete {outer}; "
                "ip netns delete guest"
            )

    def plug(self, device, guest):
        """Add a port's device to the switch, as os-vif does."""
        ids = {"iface-id": guest.port_id, "attached-mac": guest.mac, "vm-uuid": guest.instance_id}
        pairs = " ".join(f"'external_ids:{key}=\"{value}\"'" for key, value in ids.items())
        self.run(f"ovs-vsctl add-port br-int {device} -- set Interface {device} {pairs}")

    def join_dhcp_port(self, device, guest):
        """As the L2 agent would, put a guest's device and its network's DHCP port on one VLAN.

        Other networks' ports must stay off it, since each has the metadata address too.
        """
        self.run(
            f"ovs-vsctl --may-exist add-port br-int {device}; "
            "for port in $(ovs-vsctl list-ports br-int); do tag=4095; "
            f"if [ $port = {device} ] || ip -n qdhcp-{guest.network_id} link show $port; "
            "then tag=1; fi; ovs-vsctl set port $port tag=$tag vlan_mode=access trunks=[]; done"
        )

    def lease(self):
        """Get a lease, configure its address with an on-link route, and return the address."""
        return self.run(f"{GUEST} configure", timeout=300)

    def instance_of_client(self, server=""):
        if server.startswith("[fe80:"):
            # Duplicate address detection leaves the client no source address for up to 2 s.
            usable = "ip -n guest -6 address show dev eth0 scope link -tentative"
            self.until(lambda: "inet6" in self.run(usable), "the client's link-local address")
        return self.run(f"{GUEST} instance {server}", timeout=300)

    def leftovers(self):
        """Our tables, devices, flows and ports on the node."""
        return self.run(
            "{ nft list tables; ip -all netns exec nft list tables; ip -brief link; "
            "ovs-vsctl show; for bridge in $(ovs-vsctl list-br); "
            "do ovs-ofctl -O OpenFlow15 dump-flows $bridge; "
            "done; } | { grep -E 'metadata.proxy|\\bmp-|cookie=0x6d70726f' || true; }"
        ).splitlines()

    def wait_for_no_leftovers(self):
        # The kernel removes the service namespace's devices some time after its last socket.
        self.until(
            lambda: not any("mp-stack" in each for each in self.leftovers()), "mp-stack to go"
        )
        assert self.leftovers() == []

    def stop_everything(self):
        self.run(f"systemctl disable --now {' '.join(STOCK_AGENTS + UNITS)}")


def tap_of(guest):
    return tap_name({"id": guest.port_id})


def _write_config(lab, name, folder):
    """Debian's settings, with the lab as the controller."""
    common = {
        "transport_url": lab.transport_url.replace(LOOPBACK, CONTROLLER),
        "interface_driver": "openvswitch",
        "agent.root_helper": "sudo neutron-rootwrap /etc/neutron/rootwrap.conf",
        "agent.report_interval": 5,
        "child_timeout": 50,  # An emulated processor can take a minute to start the children.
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
    for path in subprocess.check_output(git, cwd=packages.CHECKOUT, text=True).splitlines():
        (folder / "checkout" / path).parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileNotFoundError):
            shutil.copy(packages.CHECKOUT / path, folder / "checkout" / path)
    packages.next_version(packages.build(folder / "dist"), folder / "next/dist")
    debian = "neutron-common", *STOCK_AGENTS
    return {
        "root/checkout": folder / "checkout",
        "root/config": folder / "config",
        "root/dist": folder / "dist",
        "root/next": folder / "next",
        "opt": earlier.opt(lab),
        **{f"root/debian/{package}": install.unpack(lab, package) for package in debian},
    }


def _lead_to_lab(lab, namespace):
    """Let the machine reach the broker, both labs' Nova and OVN's database, and nothing else."""
    ports = [
        lab.port("rabbitmq"),
        lab.port("nova"),
        Lab.from_environment(has_ovn=True).port("nova"),
    ]
    for port in ports:
        namespace.relay(port)
    namespace.ip(f"address add {CONTROLLER}/24 dev tap0")
    namespace.run("sysctl", "net.ipv4.conf.tap0.route_localnet=1")
    hook = "type nat hook prerouting priority dstnat"
    listed = ", ".join(map(str, [*ports, SOUTHBOUND_PORT]))
    rule = f"ip daddr {CONTROLLER} tcp dport {{ {listed} }} dnat to {LOOPBACK}"
    namespace.run("nft", f"table ip lab {{ chain in {{ {hook}; {rule}; }}; }}")


def remove_rows(cloud, name):
    for row in cloud.agents(host=name):
        cloud.call("DELETE", f"agents/{row['id']}")


@contextlib.contextmanager
def booted(lab):
    install.apt("nftables", "procps")
    name, cloud = f"vm-{uuid.uuid4().hex[:8]}", Cloud(lab)
    with contextlib.ExitStack() as stack:
        stack.callback(remove_rows, cloud, name)
        files = _files(lab, name, Path(stack.enter_context(tempfile.TemporaryDirectory())))
        namespace = stack.enter_context(ComputeHost())
        stack.enter_context(machine.tap(namespace, "tap0"))
        _lead_to_lab(lab, namespace)
        booting = machine.booted(
            lab, namespace, {"tap0": MAC}, kernel_arguments=NO_GUEST, files=files
        )
        host = Host(stack.enter_context(booting).path, name, cloud, namespace)
        host.run(f"HOST={name} bash -e /root/checkout/tests/vm/inside/prepare.sh", timeout=600)
        yield host
