"""A Debian guest is set up by its own cloud-init, with real Neutron and Nova behind us."""

import contextlib
import gzip
import json
import tempfile
import uuid
from pathlib import Path

import psutil
import pytest

from tests.lab import config, fabric, install
from tests.lab.cloud import PUBLIC_KEY
from tests.lab.dhcp_node import DhcpNode
from tests.lab.ovn_node import OvnNode
from tests.support import compute_host, wait
from tests.support.agent import DHCP_WORKER, WORKER, Agent
from tests.support.dhcp_clients import Namespace
from tests.support.guest import Load
from tests.vm import machine
from tests.vm.host import remove_rows, tap_of

pytestmark = pytest.mark.timeout(1200)

META_DATA = "http://169.254.169.254/openstack/latest/meta_data.json"
# Without an address, udev would give the bond a MAC that Neutron does not know.
MAKE_BOND = """ifdown eth0
ip link add bond0 address $(cat /sys/class/net/eth0/address) type bond mode active-backup miimon 100
for nic in eth0 eth1; do ip link set $nic down; ip link set $nic master bond0; done
ip link set bond0 type bond primary eth0
ip link set bond0 up"""
TAKE_LEASE = "dhclient -x bond0; dhclient -1 -v bond0"


def new_guest(cloud, network, host):
    guest = cloud.port(network, f"vm-{uuid.uuid4().hex[:8]}", host=host)
    user_data = {
        "write_files": [{"path": "/root/mine", "content": guest.instance_id}],
        "ssh_genkeytypes": ["ed25519"],  # An RSA key takes an emulator minutes.
        "locale": False,  # The image has none.
    }
    text = f"#cloud-config\n{json.dumps(user_data)}"
    cloud.boot([guest], {guest.hostname: gzip.compress(text.encode())})
    return guest


@contextlib.contextmanager
def set_up_by_cloud_init(lab, guest, namespace, other_nics=None):
    """Boot the guest behind its existing tap, check cloud-init's work, and yield a Shell."""
    as_nova_does = ("-smbios", f"type=1,product=OpenStack Nova,uuid={guest.instance_id}")
    nics = {tap_of(guest): guest.mac} | (other_nics or {})
    with machine.booted(lab, namespace, nics, *as_nova_does) as shell:
        shell.attempt("systemctl is-system-running --wait", machine.BOOT_SECONDS)
        shell.run("systemctl start cloud-final", machine.BOOT_SECONDS)
        print(shell.run("grep -E 'WARN|ERROR|Read from' /var/log/cloud-init.log | tail -n 60"))
        result = json.loads(shell.run("cat /run/cloud-init/result.json"))["v1"]
        assert result["errors"] == []
        assert result["datasource"].startswith("DataSourceOpenStack")
        assert shell.run("cat /var/lib/cloud/data/instance-id") == guest.instance_id
        # The lease is for reaching us. Nova's network data may then set the address statically.
        leases = shell.run("grep 'Received dhcp lease' /var/log/cloud-init.log")
        assert f"on eth0 for {guest.ip}/" in leases
        [link] = json.loads(shell.run("ip -json -4 address show eth0"))
        assert [each["local"] for each in link["addr_info"]] == [guest.ip]
        assert shell.run("hostname") == guest.hostname
        assert shell.run("cat /home/debian/.ssh/authorized_keys") == PUBLIC_KEY
        assert shell.run("cat /root/mine") == guest.instance_id
        yield shell


@contextlib.contextmanager
def on_network_node(lab, **options):
    """Yield the node and a guest of an isolated network, and a context in which that has booted."""
    with DhcpNode(lab) as node:
        options["enable_isolated_metadata"] = True
        node.start(options=options, services="metadata,dhcp")
        network = node.cloud.network("10.40.0.0/24", **node.zone)
        node.wait_until_plugged(network.network_id)
        guest = new_guest(node.cloud, network, node.host)
        node.wait_until_active(guest.port_id)
        namespace = Namespace(lab.fabric)
        with machine.tap(namespace, tap_of(guest), fabric.bridge(network.network_id)):
            yield node, guest, set_up_by_cloud_init(lab, guest, namespace)


@pytest.mark.parametrize(("mode", "has_dnsmasq"), [("dnsmasq", True), ("builtin", False)])
def test_a_guest_boots_behind_a_network_node(lab, mode, has_dnsmasq):
    with on_network_node(lab, dhcp_mode=mode) as (node, guest, booted), booted:
        assert bool(node.daemons(guest.network_id)) == has_dnsmasq


def test_a_guest_boots_while_workers_are_being_killed(lab):
    with on_network_node(lab) as (node, _, booted):
        agent, kills = node.agent, []

        def kill_once_the_guest_has_advanced():
            """Kill by progress, since at a fixed rate no worker would live long enough on a slow
            VM.
            """
            if agent.output.count(" status=") > 3 * len(kills):
                kills.append(agent.children(WORKER)[:1] + agent.children(DHCP_WORKER))
                for worker in kills[-1]:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        worker.kill()

        with Load(kill_once_the_guest_has_advanced, threads=1, pause=0.2, limit=900), booted:
            assert agent.popen.poll() is None
        assert sum(map(len, kills)) > 5


def test_a_guest_boots_under_ovn(ovn_lab):
    with OvnNode(ovn_lab) as node:
        node.host.relay(ovn_lab.port("nova"))
        node.start_ours()
        node.wait_ready()
        guest = new_guest(node.cloud, node.cloud.network("10.39.0.0/24"), node.name)
        with machine.tap(node.host, tap_of(guest)):
            node.attach(tap_of(guest), node.port(guest))
            with set_up_by_cloud_init(ovn_lab, guest, node.host):
                assert [each["state"] for each in node.ctl("guests")["guests"]] == ["served"]


@contextlib.contextmanager
def in_host_mode(lab, cloud):
    """Yield a compute host's name and namespace."""
    install.apt(*compute_host.PACKAGES)
    name = f"compute-{uuid.uuid4().hex[:8]}"
    with contextlib.ExitStack() as stack:
        stack.callback(remove_rows, cloud, name)
        state = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="node-")))
        host = stack.enter_context(compute_host.ComputeHost())
        for listener in "rabbitmq", "nova":
            host.relay(lab.port(listener))
        own = {
            "host": name,
            "dhcp_mode": "host",
            "state_path": state,
            "metadata_proxy_socket": state / "metadata_proxy",
        }
        files = lab.neutron_conf, lab.metadata_ini, config.write_ini(state / "node.ini", own)
        argv = ["--services=metadata,dhcp", *(f"--config-file={file}" for file in files)]
        stack.enter_context(Agent(*argv, prefix=host.prefix))
        wait.until(lambda: len(cloud.agents(host=name)) == 2, 120, "the agents' rows", 0.5)
        yield name, host


def test_a_guest_boots_in_host_mode_and_is_served_after_its_bond_fails_over(lab, cloud):
    with in_host_mode(lab, cloud) as (name, host), contextlib.ExitStack() as stack:
        guest = new_guest(cloud, cloud.network("10.41.0.0/24"), name)
        second = cloud.create(
            "port",
            network_id=guest.network_id,
            project_id=guest.project_id,
            device_id=guest.instance_id,
            device_owner="compute:nova",
            allowed_address_pairs=[{"mac_address": guest.mac, "ip_address": guest.ip}],
            **{"binding:host_id": name},
        )
        backup = compute_host.tap_name(second)
        for tap in tap_of(guest), backup:
            stack.enter_context(machine.tap(host, tap, host.bridge(guest.network_id)))
        shell = stack.enter_context(
            set_up_by_cloud_init(lab, guest, host, {backup: second["mac_address"]})
        )
        shell.run(MAKE_BOND)
        for active, failed in ("eth0", None), ("eth1", "eth0"):
            if failed:
                shell.run(f"ip link set {failed} down; ip neighbour flush all")
            member = "cat /sys/class/net/bond0/bonding/active_slave"
            wait.until(lambda a=active, m=member: shell.run(m) == a, 60, f"{active} to be active")
            assert f"DHCPACK of {guest.ip} " in shell.run(TAKE_LEASE)
            assert shell.run(f"getent ahostsv4 {guest.hostname}.lab.test").startswith(guest.ip)
            assert (
                json.loads(shell.run(f"busybox wget -qO- {META_DATA}"))["uuid"] == guest.instance_id
            )
