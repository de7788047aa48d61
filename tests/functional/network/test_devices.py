"""A DHCP device that loses its carrier or its switch port is plugged again."""

import os

import psutil
import pytest

from metadata_proxy.privileged import ovsdb
from tests.functional.network.test_drivers import start_switch
from tests.support import wait
from tests.support.agent import running as is_running
from tests.support.dhcp_clients import DEVICE, offered
from tests.support.fake_neutron.dhcp_plugin import DHCP_OWNER
from tests.support.network_node import bridge, qdhcp

V4 = "10.0.0.0/24"
OPTIONS = {"enable_isolated_metadata": True}


def tap_of(node, network):
    [own] = node.neutron.ports(network, DHCP_OWNER)
    return f"tap{own['id'][:11]}"


def row(node, network):
    return next(each for each in node.ctl("networks")["networks"] if each["id"] == network)


@pytest.mark.parametrize(
    "loss", ["down", "deleted", "inner end down", "namespace deleted", "off its bridge"]
)
def test_a_lost_veth_is_repaired_with_no_event(running, loss):
    network = running.network(V4)
    port = running.port(network, "10.0.0.5")
    wait.until(lambda: running.states()[network] == "served")
    tap, before = tap_of(running, network), running.daemons(network)
    if loss == "namespace deleted":
        running.namespace.ip(f"netns delete {qdhcp(network).name}")
    elif loss == "off its bridge":
        running.port(network, "10.0.0.6")  # By now the agent has seen it attached.
        running.namespace.ip(f"link set {tap} nomaster")
    elif loss == "inner end down":
        qdhcp(network).ip(f"link set ns-{tap[3:]} down")
    else:
        running.namespace.ip(f"link set {tap} down" if loss == "down" else f"link delete {tap}")
    wait.until(lambda: f"Network {network}: " in running.agent.output, 20, "the warning")
    wait.until(lambda: running.states()[network] == "served")
    wait.until(lambda: offered(running.ask(port, seconds=0.5)) == "10.0.0.5", what="an offer")
    assert len(running.daemons(network)) == 2
    assert [is_running(each) for each in before] == ["down" in loss] * 2


@pytest.mark.long
def test_a_device_that_cannot_be_repaired_fails_its_network(node):
    node.start(interface_driver="null")
    network = node.network(V4)
    first = node.neutron.create_port(network, "10.0.0.5")
    wait.until(lambda: "interface_driver is null" in node.agent.output)
    peer = f"peer name {(tap := tap_of(node, network))} netns {qdhcp(network).name}"
    node.namespace.ip(f"link add outer up master {bridge(network)} type veth {peer}")
    node.wait_ready(first)

    def refuse(port_ids):
        raise RuntimeError("the database is read-only")

    with node.neutron.hook("dhcp_ready_on_ports", refuse):
        reports = node.neutron.count("dhcp_ready_on_ports")
        queued = node.neutron.create_port(network, "10.0.0.7")
        wait.until(lambda: node.neutron.count("dhcp_ready_on_ports") > reports)
        node.namespace.ip("link set outer down")
        second = node.neutron.create_port(network, "10.0.0.6")
        wait.until(lambda: node.states()[network] == "failing")
        wait.until(lambda: not node.metric("dhcp_queue_depth", "ready"), what="the withdrawal")
    assert f"{tap} has no carrier" in row(node, network)["error"]
    assert not {queued["id"], second["id"]} & set(node.neutron.ready)
    node.namespace.ip("link set outer up")
    node.wait_ready(queued, second)
    node.assert_offered(first, second)


class OnSwitch:
    """A served network on a real Open vSwitch, with a guest."""

    def __init__(self, node, *, veth):
        node.uses_bridges, self.node = False, node
        database, self.vsctl = start_switch(node)
        sections = f"[OVS]\novsdb_connection = {database}\novsdb_timeout = 2"
        node.start(interface_driver="openvswitch", ovs_use_veth=veth, sections=sections)
        self.network = node.network(V4)
        self.guest = node.guest(node.port(self.network, "10.0.0.5"))
        self.tap = tap_of(node, self.network)
        self.assert_served()

    def assert_served(self):
        def is_offered():
            # An L2 agent would do this.
            self.vsctl("--may-exist", "add-port", "br-int", self.guest.outer, "tag=1")
            self.vsctl(
                "--if-exists", "set", "Port", self.tap, "tag=1", "vlan_mode=access", "trunks=[]"
            )
            return offered(self.guest.ask(DEVICE, self.guest.mac, seconds=0.5)) == "10.0.0.5"

        wait.until(is_offered, what="an offer")
        wait.until(lambda: self.node.states()[self.network] == "served")


def test_a_veth_is_put_back_on_the_switch_before_any_port_is_reported(node):
    switch = OnSwitch(node, veth=True)
    dnsmasq, ports_at_report = node.daemon(switch.network), []

    def look(port_ids):
        ports_at_report.append(switch.vsctl("list-ports", "br-int").split())

    switch.vsctl("del-port", switch.tap)
    with node.neutron.hook("dhcp_ready_on_ports", look):
        node.port(switch.network, "10.0.0.6")
    assert switch.tap in ports_at_report[-1]
    switch.vsctl("del-port", switch.tap)
    switch.assert_served()
    assert node.daemon(switch.network) == dnsmasq

    switch.vsctl("del-br", "br-int")
    waiting = node.neutron.create_port(switch.network, "10.0.0.7")
    wait.until(lambda: node.states()[switch.network] == "failing")
    assert "no bridge named br-int" in row(node, switch.network)["error"]
    assert waiting["id"] not in node.neutron.ready
    switch.vsctl("add-br", "br-int", "--", "set", "Bridge", "br-int", "datapath_type=netdev")
    node.wait_ready(waiting)
    switch.assert_served()


def test_every_kind_of_database_address_shows_the_same_working_interfaces(node):
    database, vsctl = start_switch(node, "--remote=ptcp:6640:127.0.0.1")
    node.namespace.ip("link add good type veth peer name unmarked")
    vsctl("add-port", "br-int", "unmarked")
    for name in "good", "missing":
        marked = "set", "Interface", name, "external_ids:iface-id=1"
        vsctl("add-port", "br-int", name, "--", *marked)
    # A list of addresses is left to ovs-vsctl.
    for address in database, "tcp:127.0.0.1:6640", f"{database},{database}":
        with node.namespace.inside():
            found = [
                ovsdb.working_interfaces([f"--db={address}"], name)
                for name in (None, "good", "missing")
            ]
        assert found == [{"good"}, {"good"}, set()], address


def test_an_internal_port_is_plugged_again_after_the_switch_restarts(node):
    switch = OnSwitch(node, veth=False)
    folder = node.folder / "ovs"
    vswitchd = psutil.Process(int((folder / "ovs-vswitchd.pid").read_text()))
    vswitchd.kill()
    wait.until(lambda: not is_running(vswitchd))
    # Its other threads can hold the tap open for a moment after the first has ended.
    wait.until(
        lambda: "LOWER_UP" not in qdhcp(switch.network).run("ip", "link", "show", "type", "tun")
    )
    waiting = node.neutron.create_port(switch.network, "10.0.0.6")
    wait.until(lambda: node.states()[switch.network] == "failing")
    assert f"{switch.tap} has no carrier" in row(node, switch.network)["error"]
    assert waiting["id"] not in node.neutron.ready
    places = {f"OVS_{name}DIR": str(folder) for name in ("RUN", "LOG", "DB", "SYSCONF")}
    argv = "ovs-vswitchd", "--disable-system", "--detach", "--pidfile"
    node.namespace.run(*argv, env=os.environ | places)
    node.wait_ready(waiting)
    switch.assert_served()
    switch.vsctl("del-port", switch.tap)
    switch.assert_served()
