"""Host mode on both compute nodes. The central agent still runs, but must answer no guest."""

import dataclasses

import dns.exception
import dns.message
import dns.query
import pytest

from tests.interop.node import instance_of
from tests.interop.ovs.servers import start_host_mode
from tests.lab.ovs_node import L2, OURS, PATIENCE
from tests.lab.running_guest import RunningGuest
from tests.support import wait
from tests.support.agent import DHCP_WORKER, title
from tests.support.compute_host import METADATA_V6, SERVER_V4

NO_FIREWALL = {"security_groups": [], "port_security_enabled": False}
# The L2 agent logs this after it has set up its first ports and deleted all flows but its own.
CLEANED = "Cleaning stale br-tun flows"


@pytest.fixture(scope="module")
def servers(cloud, nodes, nova):
    """Boot the guests. Without port security, any leaked frame reaches the central agent."""
    for compute in nodes.computes:
        start_host_mode(compute, child_timeout=300)  # One test pauses the worker.
    host = nodes.computes[0].host
    network = cloud.network("10.4.0.0/24", "fd00:4::/64", **nodes.hints)
    guests = [cloud.port(network, name, host=host) for name in ("web", "open", "mover", "disabled")]
    cloud.update("port", guests[1].port_id, **NO_FIREWALL)
    # Neutron makes a trunk only of a port that is not bound yet.
    parent = cloud.port(network, "parent", host="")
    cloud.update("port", parent.port_id, **NO_FIREWALL)
    cloud.create("trunk", port_id=parent.port_id, project_id=parent.project_id)
    cloud.update("port", parent.port_id, **{"binding:host_id": host})
    servers = nova.boot(*guests, dataclasses.replace(parent, host=host))
    for server in servers.values():
        wait_captured(server)
    yield servers
    for compute in nodes.computes:
        compute.stop(OURS)


def wait_captured(server):
    wait.until(lambda: CLEANED in server.node.log(L2), PATIENCE, repr(CLEANED), interval=0.2)
    bridge = server.node.vsctl(f"port-to-br {server.vm.outer}").strip()

    def is_dropped():
        return any(server.vm.mac in flow for flow in server.node.our_flows(bridge))

    wait.until(is_dropped, 60, f"the flows for {server.name} on {bridge}", interval=0.2)


def assert_served_by_its_host(server):
    """Check that host mode served the guest. Only its log tells it from the central agent."""
    before = len(server.node.log(OURS))
    lease = server.assert_served()
    server.assert_one_offer()
    wait.until(lambda: server.guest.ip in server.node.log(OURS)[before:], what="the request's line")
    return lease


def test_a_guest_gets_its_lease_names_and_metadata(nova, servers):
    web, peer = servers["web"], servers["open"]
    lease, address = assert_served_by_its_host(web), nova.dhcp_address(web.guest)
    assert (lease.server, lease.resolvers) == (address, [address])
    assert web.vm.resolve(address, peer.name) == [peer.guest.ip]
    assert web.vm.lease("dhclient", 6).address == web.guest.ipv6
    assert instance_of(web.vm.fetch(server=METADATA_V6)) == web.guest.instance_id


def test_a_trunks_parent_gets_one_offer(servers):
    parent = servers["parent"]
    assert parent.node.vsctl(f"port-to-br {parent.vm.outer}").startswith("tbr-")
    assert_served_by_its_host(parent)


def test_a_disabled_port_gets_nothing(cloud, nova, servers):
    server = servers["disabled"]
    resolver = assert_served_by_its_host(server).resolvers[0]
    cloud.update("port", server.guest.port_id, admin_state_up=False)
    wait.until(lambda: nova.port(server.guest)["status"] == "DOWN", 60, "DOWN", interval=0.5)
    wait.until(lambda: not server.offers(), 60, "the offers to end")
    for address in resolver, SERVER_V4:
        with server.vm.inside(), pytest.raises((OSError, dns.exception.Timeout)):
            dns.query.udp(dns.message.make_query(server.name, "A"), address, timeout=1)
    for address in SERVER_V4, METADATA_V6:
        with pytest.raises(OSError, match=r"timed out|No route|unreachable"):
            server.vm.fetch(server=address, timeout=1)
    cloud.update("port", server.guest.port_id, admin_state_up=True)
    nova.wait_until_active(server)
    assert_served_by_its_host(server)


def assert_all_served(nova, servers):
    for name in "open", "web", "parent":
        nova.wait_until_active(servers[name])
        wait_captured(servers[name])
        assert_served_by_its_host(servers[name])


@pytest.mark.long
def test_guests_are_served_after_the_l2_agent_restarts(nova, servers):
    """The L2 agent deletes host mode's flows. Pausing the worker rules out its periodic check."""
    node = servers["open"].node
    [worker] = [p for p in node.descendants(OURS) if title(p).startswith(DHCP_WORKER)]
    worker.suspend()
    try:
        with node.until_l2_logs(CLEANED):
            node.start_l2()
        wait_captured(servers["open"])
    finally:
        worker.resume()
    assert_all_served(nova, servers)


def test_guests_are_served_after_open_vswitch_restarts(nova, servers):
    node = servers["open"].node
    with node.until_l2_logs("Configuration for devices up"):
        node.restart_vswitchd()
    assert_all_served(nova, servers)


def test_a_guest_is_served_after_a_live_migration(nodes, nova, servers):
    (source, target), mover = nodes.computes, servers["mover"]
    with RunningGuest(mover.vm) as running:
        first = running.leases()[0]
        nova.live_migrate(mover, target)
        wait_captured(mover)
        assert running.renewed() == dataclasses.replace(first, reason="RENEW")
        mover.assert_answered(running)
    assert_served_by_its_host(mover)
    wait.until(lambda: mover.vm.mac not in source.rules(), what="the source's rules to go")
    wait.until(lambda: mover.vm.mac not in str(source.our_flows()), what="its flows to go")
