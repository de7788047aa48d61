"""What a port is offered, and what a network needs of its host."""

from dataclasses import replace

import pytest

from metadata_proxy.agents.network import network_plan
from metadata_proxy.model.dns_names import names
from metadata_proxy.model.network import SLAAC, STATEFUL, STATELESS, Route
from metadata_proxy.protocols.dhcp import policy
from metadata_proxy.protocols.dhcp.policy import DhcpSettings
from metadata_proxy.sources.neutron.parsing import parse_snapshot
from tests.support.dhcp_samples import DUAL, V4, V6, an_id, network, port, subnet

ROUTER = port((V4, "10.0.0.1"), owner="network:router_interface", device_id=an_id(7), number=7)
OVN = port((V4, "10.0.0.3"), owner="network:distributed", device_id=f"ovnmeta-{an_id(100)}")
SUBNETS = {each.id: each for each in (V4, V6)}


def options(one, *others, hop=None, resolvers=(), room=255):
    found = policy.subnet_options(
        one, network(one, *others), DhcpSettings(), hop=hop, resolvers=resolvers, route_bytes=room
    )
    return {option.code: option.value.spelling for option in found}


@pytest.mark.parametrize(
    ("cidr", "address_mode", "ra_mode", "has_range", "leased"),
    [
        ("fd00::/64", None, None, True, True),
        ("fd00::/64", STATEFUL, STATEFUL, True, True),
        ("fd00::/64", STATELESS, None, True, False),
        ("fd00::/64", SLAAC, SLAAC, False, False),
        ("fd00::/64", None, STATEFUL, False, True),
        ("fd00::/48", STATEFUL, None, False, True),
    ],
)
def test_ipv6_mode_decides_what_is_offered(cidr, address_mode, ra_mode, has_range, leased):
    one = subnet(2, cidr, address_mode=address_mode, ra_mode=ra_mode)
    offer = policy.port_offer(port((one, "fd00::5")), {one.id: one}, "")
    assert (policy.has_range(one), bool(offer.leases)) == (has_range, leased)
    assert [name.fqdn for name in offer.names] == ["host-fd00--5"]


def test_address_without_dhcp_has_a_name_but_no_lease():
    offer = policy.port_offer(port(*DUAL), SUBNETS | {V4.id: replace(V4, dhcp=False)}, "d")
    assert [name.address for name in offer.names] == ["10.0.0.5", "fd00::5"]
    assert [name.address for _, name in offer.leases] == ["fd00::5"]


@pytest.mark.parametrize("owner", ["dhcp", "distributed", "floatingip", "router_ha_interface"])
def test_neutrons_own_ports_are_offered_nothing(owner):
    offer = policy.port_offer(port(*DUAL, owner=f"network:{owner}"), SUBNETS, "d")
    assert offer == policy.PortOffer()


@pytest.mark.parametrize(
    ("given", "fqdn"),
    [
        (("web", "web.example."), "web.example."),
        (("", ""), "host-10-0-0-5.d"),
        (("ignore", "ignore"), "host-10-0-0-5.d"),
        (("web", "web,ignore."), "host-10-0-0-5.d"),
    ],
)
def test_names_come_from_neutron_or_from_the_address(given, fqdn):
    assert names(port(DUAL[0], names=given), "d")[0].fqdn == fqdn


def test_plain_subnet_gets_only_a_router():
    assert options(V4) == {3: "10.0.0.1"}
    assert options(replace(V4, gateway=None)) == {3: ""}
    assert options(replace(V4, gateway=None, routes=(Route("0.0.0.0/0", "10.0.0.9"),))) == {
        3: "10.0.0.9"
    }


def test_subnet_resolvers_override_the_default_ones():
    agents = ("10.0.0.2", "10.0.0.3")
    assert options(V4, resolvers=agents)[6] == "10.0.0.2,10.0.0.3"
    assert options(replace(V4, resolvers=("10.9.9.9",)), resolvers=agents)[6] == "10.9.9.9"
    assert options(replace(V4, resolvers=("0.0.0.0",)), resolvers=agents)[6] == ""
    assert options(replace(V6, resolvers=("::",))) == {23: "", 24: "openstacklocal"}
    assert options(replace(V6, resolvers=("10.9.9.9", "fd00::9")))[23] == "[fd00::9]"


def test_routes_lead_to_neighbours_then_the_tenants_then_metadata_then_the_default():
    own = replace(V4, routes=(Route("10.9.0.0/16", "10.0.0.9"), Route("0.0.0.0/0", "10.0.0.8")))
    others = subnet(3, "10.1.0.0/24"), subnet(4, "10.2.0.0/24", segment_id="elsewhere"), V6
    found = options(own, *others, hop="10.0.0.2")
    assert found[121] == (
        "10.1.0.0/24,0.0.0.0,10.9.0.0/16,10.0.0.9,169.254.169.254/32,10.0.0.2,0.0.0.0/0,10.0.0.1"
    )
    assert found[249] == found[121]


def test_routes_to_neighbouring_subnets_are_dropped_first():
    others = [subnet(10 + n, f"10.1.{n}.0/24") for n in range(40)]
    routes = options(V4, *others, hop="10.0.0.2")[121]
    assert routes.endswith("169.254.169.254/32,10.0.0.2,0.0.0.0/0,10.0.0.1")
    assert routes.count("/24") == (255 - 9 - 5) // 8


@pytest.mark.parametrize(
    ("ports", "dhcp_settings", "hop", "proxied"),
    [
        ([], DhcpSettings(), None, False),
        ([ROUTER], DhcpSettings(), "10.0.0.1", False),
        ([], DhcpSettings(isolated_metadata=True), "10.0.0.2", True),
        ([ROUTER], DhcpSettings(isolated_metadata=True), "10.0.0.1", False),
        (
            [replace(ROUTER, owner="compute:nova")],
            DhcpSettings(isolated_metadata=True),
            "10.0.0.2",
            True,
        ),
        (
            [port(DUAL[0], owner=ROUTER.owner)],
            DhcpSettings(isolated_metadata=True),
            "10.0.0.2",
            True,
        ),
        ([ROUTER], DhcpSettings(force_metadata=True), "10.0.0.2", True),
        ([ROUTER, OVN], DhcpSettings(force_metadata=True), "10.0.0.3", False),
    ],
)
def test_metadata_next_hop_follows_service_ports_and_settings(ports, dhcp_settings, hop, proxied):
    service_ports = policy.find_service_ports(network(V4), ports)
    own = "10.0.0.2" if policy.proxies_metadata(V4, service_ports, dhcp_settings) else None
    assert policy.metadata_hop(V4, service_ports, own) == hop
    identity = network_plan.proxy_identity(network(V4), service_ports, dhcp_settings)
    assert identity == (("Network", an_id(100)) if proxied else None)


def test_invalid_record_does_not_affect_others():
    routes = [
        {"destination": to, "nexthop": "10.0.0.9"} for to in ("10.9/16", "10.9.0.0/255.255.0.0")
    ]
    raw_subnet = {"id": V4.id, "cidr": "10.0.0.0/24", "enable_dhcp": True, "host_routes": routes}
    common = {"network_id": an_id(100), "fixed_ips": [], "device_owner": "", "device_id": ""}
    macs = {an_id(1): "fa16.3e00.0001", an_id(2): "FA:16:3E:00:00:02"}
    found = parse_snapshot(
        {
            "id": an_id(100),
            "admin_state_up": True,
            "subnets": [raw_subnet | {"dns_nameservers": ["dns.example", "10.0.0.53"]}],
            "ports": [{"id": key, "mac_address": mac, **common} for key, mac in macs.items()],
        }
    )
    [kept] = found.network.subnets
    assert (kept.resolvers, kept.routes) == (("10.0.0.53",), (Route("10.9.0.0/16", "10.0.0.9"),))
    assert [each.mac for each in found.ports.values()] == ["fa:16:3e:00:00:02"]


def test_tenant_port_cannot_pose_as_the_agents_dhcp_port():
    device_id = network_plan.device_id("node.example", an_id(100))
    ours = port((V4, "10.0.0.2"), owner="network:dhcp", device_id=device_id)
    posing = replace(ours, id=an_id(1), owner="compute:nova")
    assert [s.port for s in network_plan.segments(network(V4), [posing, ours], "node")] == [ours]


def test_port_is_served_only_once_each_of_its_dhcp_subnets_is():
    guest, both = port(*DUAL), network(V4, V6)
    assert network_plan.is_served(guest, both, {V4.id, V6.id})
    assert network_plan.is_served(guest, network(V4, replace(V6, dhcp=False)), {V4.id})
    assert not network_plan.is_served(guest, both, {V4.id})
    assert not network_plan.is_served(guest, network(V4), {V4.id})
    assert not network_plan.is_served(guest, replace(both, up=False), {V4.id, V6.id})
