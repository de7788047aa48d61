"""Our agent on the network node, with dnsmasq. The guests reach it through VXLAN."""

import pytest

from tests.interop.node import instance_of
from tests.lab.ovs_node import L3, OURS, PATIENCE
from tests.support import wait
from tests.support.compute_host import METADATA_V6, SERVER_V4


@pytest.fixture(scope="module")
def servers(cloud, nodes, nova):
    """Two tenants with one address, each behind its own router, and one with no router."""
    networks = {
        "red": cloud.network("10.1.0.0/24", router=router(cloud, nodes), **nodes.hints),
        "blue": cloud.network("10.1.0.0/24", router=router(cloud, nodes), **nodes.hints),
        "isolated": cloud.network("10.1.0.0/24", "fd00:1::/64", **nodes.hints),
    }
    host = nodes.computes[0].host
    return nova.boot(*(cloud.port(each, n, "10.1.0.10", host) for n, each in networks.items()))


def router(cloud, nodes, **fields):
    return cloud.router(**nodes.hints, **fields)


def next_hop(server):
    return server.vm.show("route", "get", SERVER_V4)[0]["gateway"]


def has_haproxy(node, router_id):
    pids = node.call("ip", "netns", "pids", f"qrouter-{router_id}").split()
    names = node.call("sh", "-c", 'for pid; do cat "/proc/$pid/comm"; done; true', "-", *pids)
    return "haproxy" in names.split()


@pytest.mark.parametrize("name", ["red", "blue"])
def test_metadata_comes_through_a_routers_haproxy(nodes, nova, servers, name):
    server = servers[name]
    assert server.assert_served().server == nova.dhcp_address(server.guest)
    assert next_hop(server) == "10.1.0.1"
    assert has_haproxy(nodes.network, server.guest.router_id)


def test_isolated_network_gets_dhcp_dns_and_metadata_from_its_dhcp_port(nova, servers):
    server = servers["isolated"]
    lease, address = server.assert_served(), nova.dhcp_address(server.guest)
    assert (lease.server, lease.resolvers, next_hop(server)) == (address, [address], address)
    wait.until(
        lambda: [port["status"] for port in nova.dhcp_ports(server.guest)] == ["ACTIVE"],
        PATIENCE,
        "the DHCP port to be ACTIVE",
        interval=0.5,
    )
    assert server.vm.lease("dhclient", 6).address == server.guest.ipv6
    assert instance_of(server.vm.fetch(server=METADATA_V6)) == server.guest.instance_id


@pytest.mark.long
def test_a_distributed_router_serves_metadata_on_the_compute_node(cloud, nodes, nova):
    compute = nodes.computes[1]
    compute.start_ours("metadata")
    compute.start_l3("dvr")
    try:
        compute.wait_for_row("L3 agent")
        distributed = router(cloud, nodes, distributed=True)
        network = cloud.network("10.2.0.0/24", router=distributed, **nodes.hints)
        [server] = nova.boot(cloud.port(network, "dvr", host=compute.host)).values()
        server.assert_served()
        assert next_hop(server) == "10.2.0.1"
        assert has_haproxy(compute, distributed["id"])
        assert server.guest.ip in compute.log(OURS)
    finally:
        compute.stop(L3)
        compute.stop(OURS)


@pytest.mark.long
def test_an_ha_router_serves_metadata_once_it_is_active(cloud, nodes, nova):
    ha = router(cloud, nodes, ha=True)
    network = cloud.network("10.3.0.0/24", router=ha, **nodes.hints)
    [server] = nova.boot(cloud.port(network, "ha", host=nodes.computes[0].host)).values()

    def is_active():
        agents = cloud.call("GET", f"routers/{ha['id']}/l3-agents")["agents"]
        return "active" in [agent["ha_state"] for agent in agents]

    wait.until(is_active, PATIENCE, "keepalived to elect the router", interval=1)
    server.assert_served()
    assert next_hop(server) == "10.3.0.1"
    assert has_haproxy(nodes.network, ha["id"])
