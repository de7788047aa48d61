"""Host mode's DHCPv4, from frame to frame. dpkt builds the requests and decodes the replies."""

import dataclasses
from unittest import mock

import dpkt
import pytest
from hypothesis import given
from hypothesis import strategies as st

from metadata_proxy.agents import frame_handler
from metadata_proxy.model.errors import MalformedPacket
from metadata_proxy.model.network import Route
from metadata_proxy.protocols.dhcp import packet4, server4
from tests.support import client_messages, dhcp_probe
from tests.support.dhcp_samples import V4, V6, subnet
from tests.support.host_packets import (
    MAC,
    OWN_SERVER,
    SERVER_V4,
    frame4,
    handler,
    handler_of,
    ip,
    message4,
)

DISCOVER, OFFER, REQUEST, DECLINE, ACK, NAK, RELEASE, INFORM = range(1, 9)
MINE, OTHER, US, EVERYONE = "10.0.0.5", "10.0.0.6", ip(OWN_SERVER), "255.255.255.255"
SECOND = subnet(3, "10.0.1.0/25", gateway="10.0.1.1")
REQUIRED_ROUTES = b"".join(b"\x20" + ip(each) + bytes(4) for each in (OWN_SERVER, SERVER_V4))
OURS_AND_DEFAULT = REQUIRED_ROUTES + b"\0" + ip("10.0.0.1")


def decode(frame):
    ethernet = dpkt.ethernet.Ethernet(frame)
    message = dpkt.dhcp.DHCP(ethernet.data.data.data)
    extra = {"mac": ethernet.dst, "message": message, "size": len(ethernet.data)}
    return dhcp_probe.decode4(ethernet) | extra


def ask(kind, options=None, at=None, **fields):
    counted, reply = (at or handler()).respond(frame4(message4(kind, options, **fields)))
    assert counted == "dhcp4"
    return reply and decode(reply)


def encode(options, **fields):
    encoded = b"".join(packet4.option(*each) for each in options.items())
    reply = packet4.Dhcp4Reply(OFFER, encoded, **fields)
    return packet4.encode(reply, packet4.parse(message4(DISCOVER)))


def seconds(reply):
    return [int.from_bytes(reply[code]) for code in (51, 58, 59) if code in reply]


def test_offer_holds_the_ports_address_and_its_subnets_settings():
    reply = ask(DISCOVER, {55: bytes([1, 3, 6, 12, 15, 121])})
    message = reply["message"]
    assert (message.op, message.xid, message.chaddr, message.ciaddr) == (2, 0x01020304, MAC, 0)
    assert (reply["address"], reply["sent to"], reply["mac"]) == (MINE, MINE, MAC)
    assert dict(message.opts) == {
        53: bytes([OFFER]),
        54: US,
        51: (86400).to_bytes(4),
        58: (43200).to_bytes(4),
        59: (75600).to_bytes(4),
        1: ip("255.255.255.0"),
        28: ip("10.0.0.255"),
        26: (1450).to_bytes(2),
        3: ip("10.0.0.1"),
        6: US,
        12: b"host-10-0-0-5",
        15: b"openstacklocal",
        121: OURS_AND_DEFAULT,
    }


def test_options_come_once_in_the_order_asked_but_the_netmask_before_the_router():
    codes = [code for code, _ in ask(DISCOVER, {55: bytes([15, 3, 1, 6, 3, 99])})["message"].opts]
    assert codes == [53, 54, 51, 58, 59, 1, 28, 26, 15, 3, 6]


@pytest.mark.parametrize(
    ("options", "address", "client_address"),
    [
        pytest.param({50: ip(MINE), 54: US}, "0.0.0.0", "0.0.0.0", id="selecting"),
        pytest.param({50: ip(MINE)}, "0.0.0.0", "0.0.0.0", id="rebooting"),
        pytest.param({50: ip(MINE)}, OTHER, "0.0.0.0", id="rebooting with a stale ciaddr"),
        pytest.param({}, MINE, MINE, id="renewing or rebinding"),
    ],
)
def test_request_for_the_ports_address_is_acknowledged(options, address, client_address):
    reply = ask(REQUEST, options, address=address)
    assert (reply[53], reply["address"], reply["sent to"]) == (bytes([ACK]), MINE, MINE)
    assert reply["message"].ciaddr.to_bytes(4) == ip(client_address)
    assert seconds(reply) == [86400, 43200, 75600]


@pytest.mark.parametrize(
    ("options", "address"),
    [
        pytest.param({50: ip(OTHER), 54: US}, "0.0.0.0", id="selecting"),
        pytest.param({50: ip("192.0.2.1")}, "0.0.0.0", id="rebooting on another network"),
        pytest.param({}, OTHER, id="renewing or rebinding"),
        pytest.param({}, "0.0.0.0", id="no address at all"),
    ],
)
def test_request_for_another_address_gets_a_broadcast_nak(options, address):
    reply = ask(REQUEST, options, address=address)
    assert (reply[53], reply[54], reply["address"]) == (bytes([NAK]), US, "0.0.0.0")
    assert (reply["sent to"], reply["mac"], reply["message"].ciaddr) == (EVERYONE, b"\xff" * 6, 0)
    assert dict(reply["message"].opts).keys() == {53, 54, 56}


@pytest.mark.parametrize("address", [MINE, OTHER])
def test_request_for_another_server_gets_no_reply(address):
    assert ask(REQUEST, {50: ip(address), 54: ip("10.0.0.2")}) is None


@pytest.mark.parametrize("kind", [OFFER, DECLINE, ACK, NAK, RELEASE, 0, 9, 255])
def test_other_messages_get_no_reply_and_change_nothing(kind):
    at = handler()
    assert ask(kind, {50: ip(MINE), 54: US}, at, address=MINE) is None
    assert ask(DISCOVER, at=at)["address"] == MINE


def test_decline_is_recorded_with_its_port():
    at = handler()
    assert not at.declined_by
    ask(DECLINE, {50: ip(MINE), 54: US}, at)
    assert at.declined_by == at.guest.port.id


@pytest.mark.parametrize("address", [MINE, OTHER])
def test_inform_gets_settings_but_no_lease(address):
    reply = ask(INFORM, {55: bytes([3, 51, 58])}, address=address, flags=0x8000)
    assert (reply[53], reply["address"], reply["sent to"]) == (bytes([ACK]), "0.0.0.0", address)
    assert (reply[3], reply["mac"], seconds(reply)) == (ip("10.0.0.1"), MAC, [])


def test_inform_without_an_address_cannot_be_answered():
    assert ask(INFORM) is None


@pytest.mark.parametrize(("flags", "always"), [(0x8000, False), (0, True)])
def test_broadcast_if_either_side_wants_it_but_never_for_a_renewal(flags, always):
    at = handler(broadcast=always)
    offer = ask(DISCOVER, at=at, flags=flags, address=OTHER)
    assert (offer["sent to"], offer["mac"]) == (EVERYONE, b"\xff" * 6)
    assert offer["message"].flags == 0x8000
    renewal = ask(REQUEST, at=at, flags=flags, address=MINE)
    assert (renewal["sent to"], renewal["mac"]) == (MINE, MAC)


def test_only_a_reply_to_a_configured_client_counts_as_a_renewal():
    messages = [message4(DISCOVER), *(message4(REQUEST, address=a) for a in (OTHER, MINE))]
    replies = [handler().respond(frame4(each))[1] for each in messages]
    assert list(map(frame_handler.is_renewal, replies)) == [False, False, True]


def test_client_supplied_identity_does_not_change_the_offer():
    claims = {61: b"\1\xfa\x16\x3e\0\0\2", 12: b"other", 50: ip(OTHER)}
    offer = ask(DISCOVER, claims, chaddr=b"\xfa\x16\x3e\0\0\2")
    assert (offer["address"], offer.get(12), offer["mac"]) == (MINE, None, MAC)
    assert ask(REQUEST, claims | {50: ip(MINE)})[12] == b"host-10-0-0-5"


def test_each_of_several_addresses_comes_with_its_own_subnet():
    at = handler([(V4, MINE), (SECOND, "10.0.1.5")])
    assert ask(DISCOVER, at=at)[3] == ip("10.0.1.1")
    assert ask(DISCOVER, {50: ip(MINE)}, at)[3] == ip("10.0.0.1")
    assert ask(REQUEST, at=at, address="10.0.1.5")[1] == ip("255.255.255.128")


@pytest.mark.parametrize("placed", [(V6, "fd00::5"), (dataclasses.replace(V4, dhcp=False), MINE)])
@pytest.mark.parametrize("kind", [DISCOVER, REQUEST, INFORM])
def test_port_without_a_dhcp_subnet_gets_no_reply(placed, kind):
    assert ask(kind, at=handler([placed]), address=MINE) is None


@pytest.mark.parametrize(
    ("dhcp_settings", "wish", "expected"),
    [
        ({"lease": -1}, None, [2**32 - 1]),
        ({"lease": 2**32}, None, [2**32 - 1]),
        ({"lease": -1}, 800, [800, 400, 700]),
        ({"lease": 1}, None, [120, 60, 105]),
        ({"lease": 800}, 2**32 - 1, [800, 400, 700]),
        ({"lease": 800}, 0, [120, 60, 105]),
        ({"lease": 800, "renewal": 100, "rebinding": 200}, None, [800, 100, 200]),
        ({"lease": 800, "renewal": 900, "rebinding": 200}, None, [800, 199, 200]),
    ],
)
def test_lease_and_timers_follow_settings_and_request(dhcp_settings, wish, expected):
    options = {} if wish is None else {51: wish.to_bytes(4)}
    assert seconds(ask(DISCOVER, options, handler(**dhcp_settings))) == expected


@pytest.mark.parametrize(
    ("flags", "domain", "expected"),
    [
        (0, "a.b.", b"\3\xff\xffhost-10-0-0-5.a.b"),
        (5, "a.b", b"\5\xff\xff\x0dhost-10-0-0-5\1a\1b\0"),
        (0xFC, "", b"\7\xff\xff\x0dhost-10-0-0-5"),
    ],
)
def test_fqdn_is_the_ports_in_the_clients_encoding(flags, domain, expected):
    assert (
        ask(REQUEST, {81: bytes([flags, 0, 0])}, handler(domain=domain), address=MINE)[81]
        == expected
    )


def test_boot_options_go_in_the_header_unless_they_are_asked_for():
    given = {"tag:!ipxe,67": "first", "tag:ipxe,67": "second", "66": "tftp", "255": "10.0.0.9"}
    at = handler(options=[(*each, 4) for each in given.items()])
    for options in {}, {55: b"\3"}:
        reply = ask(DISCOVER, options, at)
        assert (reply["file"], reply["sname"], reply.keys() & {66, 67}) == (
            b"first",
            b"tftp",
            set(),
        )
    reply = ask(DISCOVER, {55: b"\x42\x43", 175: b"\1"}, at)
    assert (reply[67], reply[66], reply["file"], reply["sname"]) == (
        b"second\0",
        b"tftp\0",
        b"",
        b"",
    )
    assert reply["next server"] == "10.0.0.9"


@pytest.mark.parametrize(
    ("stated", "mtu", "limit", "kept"),
    [(0, 1500, 576, 29), (576, 1500, 576, 29), (9000, 9000, 1500, 55), (1500, 800, 800, 43)],
)
def test_long_routes_are_split_and_the_last_are_kept_if_not_all_fit(stated, mtu, limit, kept):
    routes = tuple(Route(f"10.9.{n}.0/24", "10.0.0.9") for n in range(55))
    at = handler([(dataclasses.replace(V4, routes=routes), MINE)], mtu=mtu)
    reply = ask(DISCOVER, {55: bytes([121, 249, 3, 6, 12, 15]), 57: stated.to_bytes(2)}, at)
    last = b"".join(bytes([24, 10, 9, n]) + ip("10.0.0.9") for n in range(55 - kept, 55))
    assert reply[121] == last + OURS_AND_DEFAULT
    assert reply["size"] <= limit
    assert reply.keys() >= {1, 3, 6, 12, 15}


def test_requests_split_options_are_joined_in_the_order_of_rfc_3396():
    fields = {"file": b"\0\x37\1\6\xff", "sname": b"\x37\1\x0f\xff"}
    for overload, expected in (0, b"\3"), (1, b"\3\6"), (2, b"\3\x0f"), (3, b"\3\6\x0f"):
        message = message4(DISCOVER, {55: b"\3", 52: bytes([overload])}, **fields)
        assert packet4.parse(message).options[55] == expected


@pytest.mark.parametrize(
    "message",
    [
        pytest.param(message4(DISCOVER, op=2), id="a reply"),
        pytest.param(message4(DISCOVER, hrd=32), id="not Ethernet"),
        pytest.param(message4(DISCOVER, giaddr=1), id="relayed"),
        pytest.param(message4(DISCOVER, magic=0), id="no cookie"),
        pytest.param(message4(DISCOVER)[:239], id="half a header"),
        pytest.param(message4(DISCOVER)[:-1] + b"\x37", id="no length"),
        pytest.param(message4(DISCOVER)[:-1] + b"\x37\2\1", id="half a value"),
        pytest.param(message4(DISCOVER, {53: b"\3"}), id="two types"),
    ],
)
def test_malformed_messages_are_rejected(message):
    with pytest.raises(MalformedPacket):
        handler().respond(frame4(message))


CODES = st.integers(1, 254).filter(lambda code: code not in (52, 53))
SIZED = st.integers(0, 600).map(lambda size: bytes(n % 251 for n in range(size)))


@given(
    st.integers(0, 255),
    st.dictionaries(CODES, st.binary(max_size=255), max_size=8),
    st.integers(0, 2**32 - 1),
    st.integers(0, 2**16 - 1),
    st.ip_addresses(v=4),
    st.binary(min_size=6, max_size=6),
)
def test_parser_reads_what_dpkt_writes(kind, options, xid, flags, address, mac):
    message = message4(kind, options, xid=xid, flags=flags, address=str(address), chaddr=mac)
    options = {53: bytes([kind])} | options
    expected = packet4.Dhcp4Request(
        kind, xid.to_bytes(4), flags >= 0x8000, address.packed, mac, options
    )
    assert packet4.parse(message) == expected


@given(
    st.dictionaries(CODES, SIZED | st.binary(max_size=40), max_size=12),
    st.sampled_from([548, 549, 700, 1472]),
    st.sampled_from([b"", b"s" * 70]),
    st.sampled_from([b"", b"f" * 130]),
)
def test_dpkt_reads_encoded_replies_and_no_option_is_cut(options, room, name, file):
    options = {53: b"\2"} | options
    encoded = encode(options, max_bytes=room, server_name=name, boot_file=file)
    found = decode(frame4(encoded))
    assert 300 <= len(encoded) <= room
    assert (found["sname"], found["file"]) == (name[:63], file[:127])
    sent = {code: value for code, value in found.items() if isinstance(code, int) and code != 52}
    assert sent.items() <= options.items()
    assert found["message"].opts[0] == (53, b"\2")
    if sum(len(value) + 6 for value in options.values()) <= room - 237:
        assert (sent, 52 in found) == (options, False)


def test_file_and_name_fields_take_what_the_options_field_cannot():
    options = {53: b"\2", 224: b"a" * 250, 225: b"b" * 120, 226: b"c" * 60, 227: b"d" * 100}
    found = decode(frame4(encode(options)))
    assert [found.get(code) for code in (52, 224, 225, 226, 227)] == [
        *(b"\3", options[224], options[225], options[226], None)
    ]


ADDRESSES = st.sampled_from(["0.0.0.0", MINE, OTHER, "10.0.1.5"])
REQUESTS = st.builds(
    message4,
    st.sampled_from([DISCOVER, REQUEST, INFORM, RELEASE]),
    st.fixed_dictionaries(
        {}, optional={50: ADDRESSES.map(ip), 55: st.sampled_from([b"\3", b"\6"])}
    ),
    address=ADDRESSES,
    flags=st.sampled_from([0, 0x8000]),
)


@given(st.lists(REQUESTS, min_size=1, max_size=3), st.data())
def test_earlier_requests_do_not_change_a_reply(messages, data):
    used = handler([(V4, MINE), (SECOND, "10.0.1.5")])
    for _ in range(10):
        message = bytearray(data.draw(st.sampled_from(messages)))
        message[4:10] = data.draw(st.binary(min_size=6, max_size=6))
        frame = frame4(bytes(message))
        assert used.respond(frame) == handler_of(used.guest).respond(frame)


@given(REQUESTS, st.sampled_from([EVERYONE, OWN_SERVER, SERVER_V4]), st.booleans())
def test_options_rendered_ahead_equal_those_rendered_for_the_request(message, to, is_ipxe):
    options = [("tag:ipxe,67", "script", 4), ("tag:!ipxe,42", "0.0.0.0", 4)]
    ahead = handler([(V4, MINE), (SECOND, "10.0.1.5")], options=options)
    with mock.patch.object(server4, "MAX_RENDERED_ADDRESSES", 0):
        on_demand = handler_of(ahead.guest)
    frame = frame4(message[:-1] + b"\xaf\1\1\xff" if is_ipxe else message, to)
    assert ahead.respond(frame) == on_demand.respond(frame)


@pytest.mark.parametrize("client", client_messages.CLIENTS)
def test_a_guests_first_exchange_and_renewal_render_no_options(client):
    at, asking = handler(), client_messages.options(client, MAC, "vm")
    with mock.patch.object(server4, "RenderedOptions", side_effect=AssertionError):
        assert ask(DISCOVER, asking, at)["address"] == MINE
        assert ask(REQUEST, asking | {50: ip(MINE), 54: US}, at)[53] == bytes([ACK])
        renewal = frame4(message4(REQUEST, asking, address=MINE), OWN_SERVER)
        assert decode(at.respond(renewal)[1])[53] == bytes([ACK])


def test_a_port_with_many_addresses_renders_few_ahead_and_is_served_at_all():
    addresses = [f"10.0.0.{number}" for number in range(5, 105)]
    with mock.patch.object(server4, "RenderedOptions", wraps=server4.RenderedOptions) as render:
        at = handler([(V4, each) for each in addresses])
    assert render.call_count == server4.MAX_RENDERED_ADDRESSES
    assert [ask(REQUEST, {50: ip(each)}, at)["address"] for each in addresses] == addresses
