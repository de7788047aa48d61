"""Ports are reported only when they are served, and what leaves a node leaves nothing behind."""

import dns.message
import dns.query
import dns.rcode
import pytest

from tests.functional.builtin.life_cycle import (
    BUILTIN,
    V4,
    V6,
    WITH_METADATA,
    leaving_nothing,
    listening,
    neutron_away,
    tap_of,
    wait_offered,
    wait_saved,
    why_unready,
)
from tests.functional.network.test_metadata import boot, fetch
from tests.support import wait
from tests.support.agent import DHCP_WORKER
from tests.support.deployment import new_id
from tests.support.fake_neutron.dhcp_plugin import DHCP_OWNER
from tests.support.network_node import bridge, qdhcp

OPTIONS = WITH_METADATA | {"dnsmasq_dns_servers": "127.0.0.1#1"}
FREQUENT_AUDITS = "check_child_processes_interval = 1"
ONLY_V4 = ["packet", "tcp4 53", "udp4 53", "udp4 67"]
ISOLATED_V4 = sorted([*ONLY_V4, "tcp4 80"])
ISOLATED_DUAL = sorted([*ISOLATED_V4, "tcp6 53", "tcp6 80", "udp6 53", "udp6 547"])


def assert_answered_when_reported(node, network, outer, break_device):
    """A port arrives just after the damage. No repair can happen while its report is checked."""
    worker, offers = node.agent.child(DHCP_WORKER), []
    [helper] = worker.children()

    def ask(port_ids):
        if port["id"] in port_ids:
            helper.suspend()
            try:
                offers.append(node.wire(outer).offered(port["mac_address"], 3, 0.2))
            finally:
                helper.resume()

    wait.until(lambda: node.states()[network] == "served")
    worker.suspend()
    try:
        break_device()
        port = node.neutron.create_port(network, "10.0.0.6")
        node.neutron.hooks["dhcp_ready_on_ports"] = ask
    finally:
        worker.resume()
    try:
        node.wait_ready(port)
    finally:
        del node.neutron.hooks["dhcp_ready_on_ports"]
    assert {*offers} == {"10.0.0.6"}


def wait_listening(network, expected):
    wait.until(lambda: listening(network) == sorted(expected), what=f"the sockets {expected}")


@pytest.mark.parametrize("loss", ["down", "deleted", "inner end down", "namespace deleted"])
def test_a_port_is_reported_only_once_its_lost_device_is_back(running, loss):
    network = running.network(V4)
    guest, instance = boot(running, network, "10.0.0.5")
    tap = tap_of(running, network)
    place, command = {
        "down": (running.namespace, f"link set {tap} down"),
        "deleted": (running.namespace, f"link delete {tap}"),
        "inner end down": (qdhcp(network), f"link set ns-{tap[3:]} down"),
        "namespace deleted": (running.namespace, f"netns delete {qdhcp(network).name}"),
    }[loss]
    assert_answered_when_reported(running, network, tap, lambda: place.ip(command))
    wait_listening(network, ISOLATED_V4)
    assert guest.resolve(running.server_address(network), "host-10-0-0-6") == ["10.0.0.6"]
    assert fetch(guest) == instance
    assert tap[3:] in qdhcp(network).run("nft", "list", "ruleset"), "the limits are back"


def test_a_lost_device_is_repaired_with_no_event(running):
    port = running.port(network := running.network(V4), "10.0.0.5")
    running.namespace.ip(f"link delete {tap_of(running, network)}")
    wait_offered(running, port)


def flap(node, network):
    """Take the device down and up, too briefly for the worker to see it down."""
    worker, device = node.agent.child(DHCP_WORKER), f"ns-{tap_of(node, network)[3:]}"
    frozen = [worker, *worker.children()]
    for each in frozen:
        each.suspend()
    try:
        qdhcp(network).ip(f"link set {device} down")
        qdhcp(network).ip(f"link set {device} up")
    finally:
        for each in frozen:
            each.resume()


def gateways(network):
    shown = (qdhcp(network).run("ip", f"-{v}", "route", "show", "default") for v in (4, 6))
    return [each.split()[2] for each in shown if each]


def test_a_lost_default_route_is_restored_and_a_refused_one_is_left_alone(node):
    node.start(**BUILTIN, sections=FREQUENT_AUDITS)
    refused, network = node.network(), node.network(V4)
    node.neutron.add_subnet(refused, V4, gateway_ip="10.0.0.255")
    for each in refused, network:
        node.port(each, "10.0.0.5")
    node.wait_synced()
    assert (gateways(refused), gateways(network)) == ([], ["10.0.0.1"])
    for _ in range(2):  # So a whole audit has passed.
        flap(node, network)
        wait.until(lambda: gateways(network) == ["10.0.0.1"], what="the route")
    assert f"network {refused} does not answer" not in node.agent.output


def test_lost_addresses_and_routes_are_restored_while_neutron_is_away(node):
    def is_whole():
        return address in str(qdhcp(network).show("address")) and gateways(network) == routes

    node.start(**BUILTIN)
    wait_saved(node, port := node.port(network := node.network(V4, V6), "10.0.0.5"))
    address, routes = node.server_address(network, 6), ["10.0.0.1", "fd00:1::1"]
    assert is_whole()
    assert node.agent.stop() == 0
    with neutron_away(node):
        node.start(**BUILTIN, sections=FREQUENT_AUDITS)
        wait_offered(node, port)
        for _ in range(2):  # First as an earlier worker has plugged it, and then as this one has.
            flap(node, network)
            wait.until(is_whole, what="the addresses and routes")
        qdhcp(network).run("ip", "-6", "route", "flush", "default")
        wait.until(is_whole, what="the IPv6 route")


def test_a_device_that_others_replace_or_take_down(node):
    def plug():
        peer = f"peer name {tap} index 77 netns {qdhcp(network).name}"
        node.namespace.ip(f"link add outer index 777 up master {bridge(network)} type veth {peer}")
        qdhcp(network).ip(f"link set {tap} up")

    def replace():
        node.namespace.ip("link delete outer")
        plug()

    node.start(**BUILTIN, interface_driver="null")
    first = node.neutron.create_port(network := node.network(V4), "10.0.0.5")
    wait.until(lambda: "interface_driver is null" in node.agent.output)
    tap = tap_of(node, network)
    plug()
    node.wait_ready(first)
    # The new device has the old one's name, index and carrier.
    assert_answered_when_reported(node, network, "outer", replace)
    assert node.server_address(network) in str(qdhcp(network).show("address"))

    node.wait_synced()
    node.namespace.ip("link set outer down")
    waiting = node.neutron.create_port(network, "10.0.0.7")
    wait.until(lambda: f"{tap} has no carrier" in why_unready(node), interval=0.2)
    assert waiting["id"] not in node.neutron.ready
    node.namespace.ip("link set outer up")
    node.wait_ready(waiting)
    wait_offered(node, waiting)


def test_subnets_and_routers_come_and_go_with_their_sockets(running):
    network = running.network()
    first = running.neutron.add_subnet(network, V4)
    guest, instance = boot(running, network, "10.0.0.5")
    assert listening(network) == ISOLATED_V4
    second = running.neutron.add_subnet(network, V6)
    with running.wire(bridge(network)).probe(
        running.port(network, "fd00:1::6")["mac_address"]
    ) as p:
        assert [*p.lease6()[1]["addresses"]] == ["fd00:1::6"]
    assert listening(network) == ISOLATED_DUAL
    running.neutron.delete_subnet(second)
    wait_listening(network, ISOLATED_V4)

    owner = {"device_owner": "network:router_interface", "device_id": new_id()}
    router = running.port(network, "10.0.0.1", **owner)
    assert listening(network) == ONLY_V4
    running.neutron.remove_port(router)
    running.port(network, "10.0.0.7")
    assert fetch(guest) == instance

    # A forwarded query opens more sockets in the namespace, although nobody answers it.
    query = dns.message.make_query("example.org", "A")
    with guest.inside():
        reply = dns.query.udp(query, running.server_address(network), timeout=30)
    assert reply.rcode() == dns.rcode.SERVFAIL
    with leaving_nothing(running, network):
        running.neutron.delete_subnet(first)
    wait.until(lambda: not running.neutron.ports(network, DHCP_OWNER))
    running.neutron.add_subnet(network, "10.0.1.0/24")
    running.assert_offered(port := running.port(network, "10.0.1.5"))
    wait_saved(running, port)
    with leaving_nothing(running, network):
        running.neutron.delete_network(network)


def test_a_deleted_dhcp_port_is_replaced(running):
    port = running.port(network := running.network(V4), "10.0.0.5")
    running.neutron.remove_port(*running.neutron.ports(network, DHCP_OWNER))
    running.assert_offered(running.port(network, "10.0.0.6"), port)
    assert qdhcp(network).devices() == {f"ns-{tap_of(running, network)[3:]}"}
    wait_listening(network, ISOLATED_V4)


def test_segments_come_and_go_with_their_sockets_and_files(running):
    def files():
        return [path.parts[-3] for path in running.folder.glob(f"dhcp/*/{network}/network.json")]

    segments = [{"id": new_id(), "segmentation_id": 100 + n} for n in range(2)]
    network = running.network(segments=segments)
    subnets, ports = {}, {}
    for n in 1, 0:
        where = {"segment_id": segments[n]["id"]}
        subnets[n] = running.neutron.add_subnet(network, f"10.0.{n}.0/24", **where)
        ports[n] = running.port(network, f"10.0.{n}.5")
        running.assert_offered(*ports.values())
        wait.until(lambda n=n: files() == [f"10{n}"], what="one saved file")
    assert listening(network) == sorted(2 * ISOLATED_V4)
    running.neutron.delete_subnet(subnets[0])
    wait_listening(network, ISOLATED_V4)
    running.assert_offered(running.port(network, "10.0.1.6"), ports[1])
    wait.until(lambda: files() == ["101"], what="the file in the remaining folder")
    assert len(qdhcp(network).devices()) == 1
    with leaving_nothing(running, network):
        running.neutron.delete_network(network)


def test_the_node_is_unready_while_nobody_serves_its_isolated_metadata(node):
    node.start(**BUILTIN, enable_isolated_metadata=True)
    node.wait_synced()
    node.port(network := node.network(V4), "10.0.0.5")
    wait.until(lambda: "no metadata service" in why_unready(node), interval=0.2)
    node.neutron.delete_network(network)
    node.wait_synced()
