"""Host mode's DHCPv6, from frame to frame. scapy decodes the replies."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scapy.layers import dhcp6
from scapy.layers.l2 import Ether

from metadata_proxy.model.errors import MalformedPacket
from metadata_proxy.model.network import SLAAC, STATELESS
from metadata_proxy.protocols.dhcp import packet6
from tests.support.dhcp_samples import V4, V6, subnet
from tests.support.host_packets import (
    CLIENT_DUID,
    SERVER_DUID,
    SERVER_V6,
    association,
    frame6,
    handler,
    message6,
)

SOLICIT, ADVERTISE, REQUEST, CONFIRM, RENEW, REBIND, REPLY, RELEASE, DECLINE = range(1, 10)
INFORMATION = 11
SUCCESS, NO_ADDRESSES, NO_BINDING, NOT_ON_LINK, NO_PREFIXES = 0, 2, 3, 4, 6
CLIENT, SERVER, WANTED = (1, CLIENT_DUID), (2, SERVER_DUID), (6, b"\0\x17\0\x18\0\x20\0\x3b")
TO_ONE, TO_ANY = (REQUEST, RENEW, RELEASE, DECLINE), (SOLICIT, CONFIRM, REBIND)
MINE, OTHER, DAY = "fd00::5", "fd00::6", 86400
STATELESS = subnet(3, "fd00:3::/64", address_mode=STATELESS)


def send(kind, *options, at=None):
    counted, reply = (at or handler()).respond(frame6(message6(kind, *options)))
    assert counted == "dhcp6"
    return reply and Ether(reply)["UDP"].payload


def ask(kind, *options, at=None):
    return send(kind, CLIENT, *[SERVER] * (kind in TO_ONE), *options, at=at)


def chain(first):
    return [layer for layer in first.iterpayloads() if "optcode" in layer.fields]


def codes(reply):
    return [option.optcode for option in chain(reply)]


def assigned(reply):
    """By IAID: the lifetime of each address, and any status."""
    found = {}
    for each in chain(reply):
        if field := {3: "ianaopts", 4: "iataopts", 25: "iapdopt"}.get(each.optcode):
            inner = [option for first in getattr(each, field) for option in chain(first)]
            assert all(o.preflft == o.validlft for o in inner if o.optcode == 5)
            found[each.iaid] = dict(
                (o.addr, o.validlft) if o.optcode == 5 else ("status", o.statuscode) for o in inner
            )
    return found


@pytest.mark.parametrize("kind", [SOLICIT, REQUEST, RENEW, REBIND])
@pytest.mark.parametrize("held", [[], [MINE]])
def test_port_gets_its_address_and_settings(kind, held):
    reply = ask(kind, association(*held, iaid=9), WANTED)
    assert (reply.msgtype, reply.trid) == (ADVERTISE if kind == SOLICIT else REPLY, 0x010203)
    assert bytes(reply[dhcp6.DHCP6OptClientId].duid) == CLIENT_DUID
    assert bytes(reply[dhcp6.DHCP6OptServerId].duid) == SERVER_DUID
    assert assigned(reply) == {9: {MINE: DAY}}
    assert (reply[dhcp6.DHCP6OptIA_NA].T1, reply[dhcp6.DHCP6OptIA_NA].T2) == (43200, 75600)
    assert reply[dhcp6.DHCP6OptDNSServers].dnsservers == [SERVER_V6]
    assert reply[dhcp6.DHCP6OptDNSDomains].dnsdomains == ["openstacklocal."]
    assert not {14, 32} & {*codes(reply)}


def test_rapid_commit_gets_an_immediate_reply():
    reply = ask(SOLICIT, association(), (14, b""))
    assert (reply.msgtype, assigned(reply)) == (REPLY, {1: {MINE: DAY}})
    assert {7, 14} & {*codes(reply)} == {14}


def test_infinite_lease_is_never_renewed():
    reply = ask(REQUEST, association(), at=handler(lease=-1))
    assert assigned(reply) == {1: {MINE: 2**32 - 1}}
    assert reply[dhcp6.DHCP6OptIA_NA].T1 == reply[dhcp6.DHCP6OptIA_NA].T2 == 2**32 - 1


@pytest.mark.parametrize(
    ("kind", "held", "expected"),
    [
        (SOLICIT, "2001:db8::1", {MINE: DAY}),
        (REQUEST, OTHER, {MINE: DAY}),
        (REQUEST, "2001:db8::1", {"status": NOT_ON_LINK}),
        (RENEW, OTHER, {MINE: DAY, OTHER: 0}),
        (REBIND, "2001:db8::1", {MINE: DAY, "2001:db8::1": 0}),
    ],
)
def test_address_that_is_not_the_ports_is_never_granted(kind, held, expected):
    assert assigned(ask(kind, association(held))) == {1: expected}


def test_each_association_keeps_its_address_and_none_is_given_twice():
    at = handler([(V6, MINE), (V6, OTHER), (subnet(3, "fd00:3::/64"), "fd00:3::5")])
    for held, free in (MINE, OTHER), (OTHER, MINE):
        asked = association(iaid=1), association(held, iaid=2), association(iaid=3)
        assert assigned(ask(RENEW, *asked, at=at)) == {
            1: {free: DAY, "fd00:3::5": DAY},
            2: {held: DAY},
            3: {"status": NO_BINDING},
        }


def test_prefixes_and_temporary_addresses_are_refused_beside_the_address():
    asked = association(iaid=1, code=25), association(iaid=2, code=4), association(iaid=3)
    assert assigned(ask(SOLICIT, *asked)) == {
        1: {"status": NO_PREFIXES},
        2: {"status": NO_ADDRESSES},
        3: {MINE: DAY},
    }


@pytest.mark.parametrize(
    ("held", "status"), [([MINE], SUCCESS), ([OTHER], NOT_ON_LINK), ([MINE, "::1"], NOT_ON_LINK)]
)
def test_confirm_succeeds_only_for_the_ports_addresses(held, status):
    reply = ask(CONFIRM, association(*held))
    assert (reply.msgtype, codes(reply)) == (REPLY, [1, 2, 13])
    assert reply[dhcp6.DHCP6OptStatusCode].statuscode == status


def test_confirm_without_addresses_gets_no_reply():
    assert ask(CONFIRM, association()) is None


@pytest.mark.parametrize("kind", [RELEASE, DECLINE])
def test_release_and_decline_succeed_and_the_address_stays_the_ports(kind):
    at = handler()
    reply = ask(kind, association(MINE), at=at)
    assert (reply.msgtype, codes(reply)) == (REPLY, [1, 2, 13])
    assert reply[dhcp6.DHCP6OptStatusCode].statuscode == SUCCESS
    assert assigned(ask(SOLICIT, association(), at=at)) == {1: {MINE: DAY}}


@pytest.mark.parametrize(("lease", "refresh"), [(DAY, DAY), (120, 600)])
def test_stateless_port_gets_settings_but_no_address(lease, refresh):
    at = handler([(STATELESS, "fd00:3::f816:3eff:fe00:1")], lease=lease)
    reply = send(INFORMATION, WANTED, at=at)
    assert (reply.msgtype, sorted(codes(reply))) == (REPLY, [2, 23, 24, 32])
    assert reply[dhcp6.DHCP6OptInfoRefreshTime].reftime == refresh
    assert assigned(ask(SOLICIT, association(), at=at)) == {1: {"status": NO_ADDRESSES}}


@pytest.mark.parametrize(
    ("wanted", "expected"),
    [([], [23, 24, 32]), ([(6, b"")], []), ([(6, b"\0\x18")], [24]), ([(6, b"\x17")], [])],
)
def test_only_what_is_asked_for_is_sent(wanted, expected):
    assert sorted(codes(ask(INFORMATION, *wanted))) == [1, 2, *expected]


def test_ports_options_replace_the_subnets_and_follow_tags():
    given = {"23": "[fd00::53],[::]", "tag:ipxe6,59": "http://b", "tag:!ipxe6,59": "tftp://a"}
    at = handler(options=[(*each, 6) for each in given.items()])
    for extra, url in ([], b"tftp://a"), ([(15, b"\0\4iPXE")], b"http://b"):
        reply = ask(INFORMATION, WANTED, *extra, at=at)
        assert reply[dhcp6.DHCP6OptBootFileUrl].optdata == url
        assert reply[dhcp6.DHCP6OptDNSServers].dnsservers == ["fd00::53", SERVER_V6]


@pytest.mark.parametrize(("flags", "expected"), [(0, 3), (1, 1), (4, 3)])
def test_fqdn_option_holds_the_ports_name(flags, expected):
    reply = ask(REQUEST, association(), (39, bytes([flags]) + b"\5other\0"))
    option = reply[dhcp6.DHCP6OptClientFQDN]
    assert (int(option.flags), option.fqdn) == (expected, b"host-fd00--5.openstacklocal.")


@pytest.mark.parametrize(
    ("kind", "ids"),
    [
        *((kind, []) for kind in TO_ANY),
        *((kind, [CLIENT, SERVER]) for kind in TO_ANY),
        *((kind, ids) for kind in TO_ONE for ids in ([CLIENT], [SERVER])),
        *((kind, [CLIENT, (2, b"else")]) for kind in (REQUEST, DECLINE)),
        *((kind, [CLIENT, SERVER]) for kind in (0, ADVERTISE, REPLY, 10, INFORMATION, 12, 13, 255)),
    ],
)
def test_what_rfc_8415_says_to_discard_gets_no_reply(kind, ids):
    assert send(kind, *ids, association(MINE)) is None


def test_lease_from_another_server_is_renewed_and_released_under_that_servers_id():
    central = bytes.fromhex("00010001 2f000000 fa163e000002")
    renewed, released = (send(k, CLIENT, (2, central), association(MINE)) for k in (RENEW, RELEASE))
    assert assigned(renewed) == {1: {MINE: DAY}}
    for reply in renewed, released:
        assert bytes(reply[dhcp6.DHCP6OptServerId].duid) == central


def test_information_request_for_another_server_gets_no_reply():
    assert send(INFORMATION, (2, b"else")) is None
    assert send(INFORMATION, SERVER).msgtype == REPLY


@pytest.mark.parametrize(
    "placed", [(V4, "10.0.0.5"), (subnet(3, "fd00::/64", address_mode=SLAAC), MINE)]
)
def test_port_without_a_dhcpv6_subnet_gets_no_reply(placed):
    assert ask(INFORMATION, at=handler([placed])) is None


@pytest.mark.parametrize(
    "message",
    [
        pytest.param(b"\1\0\0", id="half a header"),
        pytest.param(message6(SOLICIT, CLIENT) + b"\0\3\0", id="half an option's header"),
        pytest.param(message6(SOLICIT, CLIENT)[:-1], id="half a value"),
        pytest.param(message6(SOLICIT, (1, bytes(131))), id="a long DUID"),
        pytest.param(message6(SOLICIT, CLIENT, (3, bytes(11))), id="half an association"),
        pytest.param(message6(SOLICIT, CLIENT, (3, bytes(13))), id="half an inner option"),
    ],
)
def test_malformed_messages_are_rejected(message):
    with pytest.raises(MalformedPacket):
        handler().respond(frame6(message))


@given(st.lists(st.tuples(st.integers(1000, 2**16 - 1), st.binary(max_size=300)), max_size=6))
def test_option_encoding_agrees_with_scapy(pairs):
    parts = (bytes(dhcp6.DHCP6OptUnknown(optcode=code, data=value)) for code, value in pairs)
    written = b"".join(parts)
    assert packet6.options(pairs) == written
    message = bytes(dhcp6.DHCP6_Renew(trid=0x010203)) + written
    assert packet6.parse(message) == packet6.Dhcp6Message(RENEW, b"\1\2\3", pairs)


ADDRESSES = st.sampled_from([MINE, OTHER]) | st.ip_addresses(network="fd00::/60").map(str)


@given(
    st.sampled_from([SOLICIT, REQUEST, RENEW, REBIND]),
    st.lists(st.lists(ADDRESSES, max_size=10), max_size=10),
)
def test_any_request_is_granted_only_the_ports_addresses_each_once(kind, groups):
    asked = (association(*held, iaid=n) for n, held in enumerate(groups))
    reply = ask(kind, *asked, WANTED, at=handler([(V6, MINE), (V6, OTHER)]))
    granted = [a for each in assigned(reply).values() for a, time in each.items() if time == DAY]
    assert sorted(granted) in ([], [MINE], [OTHER], [MINE, OTHER])
    assert len(reply.original) <= 1280 - 48
    assert not {"Raw", "DHCP6OptUnknown"} & {layer.__name__ for layer in reply.layers()}
