"""Which address host mode answers at and offers, and which routes lead there."""

import dataclasses
import ipaddress
import uuid

import pytest
from hypothesis import given
from hypothesis import strategies as st

from metadata_proxy.model.network import Route
from metadata_proxy.model.port import DHCP_OWNER
from metadata_proxy.protocols.dhcp import server_addresses, static_routes
from metadata_proxy.protocols.dhcp.policy import DhcpSettings
from tests.support import dhcp_probe
from tests.support import dhcp_samples as samples
from tests.support import host_packets as packets
from tests.support.dhcp_samples import V4
from tests.support.host_packets import OWN_SERVER, SERVER_V4, frame4, ip, message4
from tests.unit.protocols.dhcp.test_server4 import ACK, DISCOVER, INFORM, MINE, NAK, REQUEST, decode

EVERYONE, FIRST, SECOND = "255.255.255.255", "10.0.0.3", "10.0.0.2"
DHCP_PORTS = [
    samples.port((V4, address), number=number, owner=DHCP_OWNER)
    for number, address in [(302, SECOND), (301, FIRST)]
]


def handler(dhcp_ports=(), subnet=V4, options=(), local_metadata=True, **dhcp_settings):
    port = samples.port((subnet, MINE), options=options)
    network = samples.network(subnet)
    return packets.handler_for(
        port, network, DhcpSettings(**dhcp_settings), dhcp_ports, local_metadata
    )


def ask(at, kind, options=None, to=EVERYONE, **fields):
    reply = at.respond(frame4(message4(kind, options, **fields), to))[1]
    return reply and decode(reply) | {"from": reply[26:30]}


def route_list(reply, code=121):
    def spelled(route):
        destination = ipaddress.ip_address(route[1:-4].ljust(4, b"\0"))
        return f"{destination}/{route[0]} via {ipaddress.ip_address(route[-4:])}"

    return [spelled(each) for each in dhcp_probe.routes(reply.get(code, b""))]


@pytest.mark.parametrize(
    ("port_id", "address"),
    [
        ("00000000-0000-0000-0000-0000000000c8", "169.254.12.4"),
        ("00000000-0000-0000-0000-000000000000", "169.254.2.1"),
        ("ffffffff-ffff-ffff-ffff-ffffffffffff", "169.254.4.1"),
    ],
)
def test_ports_link_local_address_never_changes_since_leases_name_it(port_id, address):
    port = dataclasses.replace(samples.port(), id=port_id)
    assert server_addresses.link_local_address(port, samples.network(V4), SERVER_V4) == address


@given(st.integers(0, 2**128 - 1))
def test_link_local_address_is_in_range_and_outside_the_networks_subnets(number):
    port = dataclasses.replace(samples.port(), id=str(uuid.UUID(int=number)))
    network = samples.network(samples.subnet(1, "169.254.0.0/19"))
    octets = ip(server_addresses.link_local_address(port, network, SERVER_V4))
    assert octets[:2] == b"\xa9\xfe"
    assert 32 <= octets[2] <= 63
    assert 1 <= octets[3] <= 254


def test_network_that_takes_the_whole_range_gets_the_metadata_address():
    network = samples.network(samples.subnet(1, "169.254.0.0/16"))
    assert server_addresses.link_local_address(samples.port(), network, SERVER_V4) == SERVER_V4


@pytest.mark.parametrize(
    ("dhcp_ports", "to", "server", "resolvers"),
    [
        ([], OWN_SERVER, OWN_SERVER, [OWN_SERVER]),
        ([], SERVER_V4, SERVER_V4, [SERVER_V4]),
        ([], EVERYONE, OWN_SERVER, [SERVER_V4, OWN_SERVER]),
        (DHCP_PORTS, SECOND, SECOND, [FIRST, SECOND]),
        *((DHCP_PORTS, to, FIRST, [FIRST, SECOND]) for to in (SERVER_V4, OWN_SERVER, EVERYONE)),
    ],
)
@pytest.mark.parametrize("kind", [REQUEST, INFORM])
def test_renewal_names_only_addresses_that_the_guest_can_reach(
    kind, dhcp_ports, to, server, resolvers
):
    reply = ask(handler(dhcp_ports), kind, to=to, address=MINE)
    assert (reply[53], reply[54], reply[6]) == (bytes([ACK]), ip(server), ip(*resolvers))
    assert reply["from"] == ip(server if to == EVERYONE else to)


@pytest.mark.parametrize("server", [FIRST, SECOND, SERVER_V4, OWN_SERVER])
def test_any_server_address_may_be_selected_and_a_nak_names_it(server):
    at = handler(DHCP_PORTS)
    assert ask(at, REQUEST, {50: ip(MINE), 54: ip(server)})[53] == bytes([ACK])
    refusal = ask(at, REQUEST, to=server, address="10.0.0.99")
    assert (refusal[53], refusal[54]) == (bytes([NAK]), ip(server))


def test_another_nics_renewal_gets_no_nak():
    assert ask(handler(), REQUEST, to=SERVER_V4, address="10.1.0.5", chaddr=b"\2\0\0\0\0\1") is None


def test_dhcp_addresses_are_limited_and_exclude_the_guests_own():
    ports = [
        samples.port((V4, f"10.0.0.{n}"), number=300 + n, owner=DHCP_OWNER) for n in range(2, 200)
    ]
    found = [each.address for each in handler(ports).guest.dhcp_addresses]
    assert len(found) == server_addresses.MAX_DHCP_ADDRESSES
    assert MINE not in found


TENANTS = dataclasses.replace(
    V4,
    routes=tuple(
        Route(destination, f"10.0.0.{n}")
        for n, destination in enumerate([f"{SERVER_V4}/32", "10.9.0.0/16", "10.9.0.0/16"], 7)
    ),
)
OWN, DEFAULT = f"{OWN_SERVER}/32 via 0.0.0.0", "0.0.0.0/0 via 10.0.0.1"
METADATA, THEIRS = f"{SERVER_V4}/32 via ", "10.9.0.0/16 via 10.0.0.8"


@pytest.mark.parametrize("code", [121, 249])
@pytest.mark.parametrize(
    ("how", "given", "expected"),
    [
        ({"subnet": TENANTS}, None, [THEIRS, OWN, METADATA + "0.0.0.0", DEFAULT]),
        ({"subnet": TENANTS, "dhcp_ports": DHCP_PORTS}, None, [THEIRS, METADATA + FIRST, DEFAULT]),
        (
            {"subnet": TENANTS, "local_metadata": False},
            None,
            [METADATA + "10.0.0.7", THEIRS, OWN, DEFAULT],
        ),
        ({"local_metadata": False, "dhcp_ports": DHCP_PORTS}, None, []),
        (
            {"local_metadata": False, "dhcp_ports": DHCP_PORTS, "isolated_metadata": True},
            None,
            [METADATA + FIRST, DEFAULT],
        ),
        ({}, "10.9.0.0/16,10.0.0.8", [THEIRS, OWN, METADATA + "0.0.0.0"]),
        ({"dhcp_ports": DHCP_PORTS}, f"{SERVER_V4}/32,10.0.0.7", [METADATA + FIRST]),
        ({}, "", [DEFAULT, OWN, METADATA + "0.0.0.0"]),
    ],
)
def test_tenant_routes_never_displace_required_routes_or_repeat(code, how, given, expected):
    options = [] if given is None else [(str(code), given, 4)]
    reply = ask(handler(options=options, **how), DISCOVER, {55: bytes([3, code])})
    assert route_list(reply, code) == expected


@given(st.binary(max_size=40))
def test_required_routes_are_merged_only_into_valid_route_options(data):
    ours = static_routes.encode([Route(f"{SERVER_V4}/32", "10.0.0.2")])
    merged = static_routes.merge(data, ours)
    assert (
        merged == data if static_routes.split(data) is None else ours in static_routes.split(merged)
    )


@pytest.mark.parametrize("area", [b"\x63\x82\x53\x63\xff", b""], ids=["cookie", "empty"])
def test_bootp_request_gets_a_bootp_reply(area):
    request = (message4(DISCOVER)[:236] + area).ljust(300, b"\0")
    reply = decode(handler(DHCP_PORTS).respond(frame4(request))[1])
    assert (reply["address"], reply["size"] - 28) == (MINE, 300)
    assert (reply[1], reply[3], reply[6]) == (
        ip("255.255.255.0"),
        ip(V4.gateway),
        ip(FIRST, SECOND),
    )
    assert not reply.keys() & {51, 52, 53, 54}
