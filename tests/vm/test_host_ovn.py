"""metadata-proxy-ovn.service beside real ovn-controller, on Open vSwitch's kernel datapath."""

import contextlib
import tempfile
from pathlib import Path

import pytest

from tests.lab import config, services
from tests.lab.cloud import Cloud
from tests.lab.layout import LOOPBACK
from tests.vm.host import CONTROLLER, SOUTHBOUND_PORT, tap_of

pytestmark = pytest.mark.timeout(1200)

UNIT, STOCK = "metadata-proxy-ovn", "neutron-ovn-metadata-agent"
SOUTHBOUND = f"tcp:{CONTROLLER}:{SOUTHBOUND_PORT}"


@contextlib.contextmanager
def southbound_on_tcp(lab, namespace):
    """Let the lab's database listen in the machine's namespace, through a relay of OVSDB's own."""
    with tempfile.TemporaryDirectory() as folder:
        namespace.run(
            *("ovsdb-server", f"relay:OVN_Southbound:unix:{lab.southbound}", "--detach"),
            *(f"--remote=ptcp:{SOUTHBOUND_PORT}:{LOOPBACK}", "-vconsole:off"),
            *(f"--unixctl={folder}/ctl", f"--pidfile={folder}/pid"),
        )
        try:
            yield
        finally:
            namespace.run("ovs-appctl", "-t", f"{folder}/ctl", "exit")


@pytest.fixture(scope="module")
def ovn_cloud(installed_host, ovn_lab):
    """Make the host a chassis of the OVN lab, on which the stock agent runs."""
    host, cloud = installed_host, Cloud(ovn_lab)
    options = {
        "nova_metadata_host": CONTROLLER,
        "nova_metadata_port": ovn_lab.port("nova"),
        "metadata_proxy_shared_secret": ovn_lab.secret,
        "metadata_request_deadline": 120,
        "ovs.ovsdb_connection": f"tcp:{LOOPBACK}:6640",
        "ovn.ovn_sb_connection": SOUTHBOUND,
    }
    with tempfile.TemporaryDirectory() as folder:
        text = config.write_ini(Path(folder, "ini"), options).read_text()
    host.write("/etc/neutron/neutron_ovn_metadata_agent.ini", text)
    host.stop_everything()
    with southbound_on_tcp(ovn_lab, host.namespace):
        host.run(
            f"ovs-vsctl del-br br-int -- set Open_vSwitch . external_ids:hostname={host.name} "
            f"external_ids:ovn-remote={SOUTHBOUND} external_ids:ovn-remote-probe-interval=0 "
            "external_ids:ovn-encap-type=geneve external_ids:ovn-encap-ip=192.0.2.2; "
            f"systemctl start ovn-controller; systemctl enable --now {STOCK}"
        )
        host.until(lambda: cloud.agents(host=host.name), "the chassis")
        yield cloud
        host.stop_everything()
        host.run(
            "systemctl stop ovn-controller; ovs-vsctl del-br br-int; ovs-vsctl add-br br-int; "
            "ovs-vsctl remove Open_vSwitch . external_ids ovn-remote"
        )
    chassis = host.run("ovs-vsctl get Open_vSwitch . external_ids:system-id").strip('"')
    services.ovn_ctl(ovn_lab, "sb", "--if-exists", "chassis-del", chassis)


@pytest.fixture
def ours(host, ovn_cloud):
    if host.state(UNIT) != "active":
        assert f"{STOCK} is running" in host.follow("Start the OVN service")
        host.follow("Stop the stock agent")
    assert host.state(STOCK) == "inactive"
    return host


@contextlib.contextmanager
def served_guest(host, cloud, *, has_tap):
    guest = cloud.port(cloud.network("10.48.0.0/24", "fd00:48::/64"), "ovn", host=host.name)
    cloud.boot([guest])
    device = tap_of(guest) if has_tap else f"vhu{guest.port_id[:11]}"
    with host.client(guest, device):
        host.plug(device, guest)
        assert device in host.run("ovs-dpctl show system@ovs-system")
        assert host.lease() == guest.ip
        # OVN's lease names the network's metadata port as the next hop.
        query = f"ports?network_id={guest.network_id}&device_owner=network:distributed"
        [port] = cloud.call("GET", query)["ports"]
        [hop] = (each["ip_address"] for each in port["fixed_ips"] if "." in each["ip_address"])
        host.run(f"ip -n guest route add 169.254.169.254 via {hop}")
        host.until(lambda: host.instance_of_client() == guest.instance_id, "the guest's metadata")
        yield guest


@pytest.mark.parametrize("has_tap", [True, False], ids=["tap", "localport"])
def test_a_guest_is_served_and_loses_no_request_in_a_restart(ours, ovn_cloud, has_tap):
    with served_guest(ours, ovn_cloud, has_tap=has_tap) as guest:
        assert ours.instance_of_client("[fe80::a9fe:a9fe%eth0]") == guest.instance_id
        assert ours.errors(UNIT) == []
        with ours.client_asks(guest):
            ours.run(f"systemctl restart {UNIT}", timeout=300)
    assert ours.errors(UNIT) == []

    def is_alive():
        agents = ovn_cloud.agents(host=ours.name, agent_type="OVN Metadata agent")
        return [each["alive"] for each in agents] == [True]

    ours.until(is_alive, "Neutron to list the agent")


def test_a_roll_back_leaves_nothing(ours, ovn_cloud):
    with served_guest(ours, ovn_cloud, has_tap=False) as guest:
        assert any("mp-i" in each for each in ours.leftovers())
        assert guest.network_id in ours.follow("Start the stock agent")
        ours.follow("Stop the OVN service")
        assert (ours.state(STOCK), ours.show(UNIT, "Result")) == ("active", "success")
        ours.wait_for_no_leftovers()
