"""A request's port and link, whether it is for this server, and where the reply goes."""

import dpkt
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from metadata_proxy.agents.network.builtin.dhcp_responder import Datagram, DhcpResponder
from metadata_proxy.model.errors import MalformedPacket
from tests.support import dhcp_served
from tests.support.dhcp_probe import ACK, DISCOVER, NAK, OFFER, REQUEST, decode6
from tests.support.dhcp_served import (
    BROADCAST,
    DUID,
    FAR,
    INFINIBAND_ID,
    NEAR,
    SEGMENT,
    V4,
    frame6,
    mac_of,
    port,
    relayed4,
    relayed6,
    served,
)
from tests.support.host_packets import association, ip, message4, message6

OWN, STRANGER = ip("10.0.0.2"), b"\2\0\0\0\0\x99"
INFINIBAND = {"hrd": 32, "hln": 0, "chaddr": b""}
CLIENT = 1, b"\0\4" + bytes(16)
SOLICIT = message6(1, CLIENT, association())


def ask4(message, sent_to=OWN, *more_ports):
    """Return the reply as dpkt reads it and its destination, or None."""
    if not (reply := DhcpResponder().answer4(served(*more_ports), SEGMENT, message, sent_to)[2]):
        return None
    if isinstance(reply, Datagram):
        return dpkt.dhcp.DHCP(reply.message), reply.destination
    return dpkt.dhcp.DHCP(reply[42:]), reply[:6]


def offered4(*request):
    return (found := ask4(*request)) and ".".join(map(str, found[0].yiaddr.to_bytes(4)))


def ask6(frame):
    return DhcpResponder().answer6(served(), SEGMENT, frame)[2]


def offered6(message):
    reply = ask6(frame6(message))
    return reply and [*decode6(reply[62 + 38 :])["addresses"]]


def test_a_relay_gets_its_segments_options_and_its_own_option_last():
    information = b"\1\4eth7\2\3abc"
    reply, destination = ask4(relayed4(DISCOVER, {82: information, 55: b"\1\3\6"}))
    assert destination == ("10.0.1.1", 67)
    assert (reply.yiaddr.to_bytes(4), reply.giaddr.to_bytes(4)) == (ip("10.0.1.5"), ip("10.0.1.1"))
    options = dict(reply.opts)
    assert (options[53], options[54]) == (bytes([OFFER]), OWN)
    assert (options[3], options[6]) == (ip("10.0.1.1"), OWN)
    assert reply.opts[-1] == (82, information)


@pytest.mark.parametrize(
    ("options", "relay", "expected"),
    [
        ({}, "10.0.1.1", "10.0.1.5"),
        ({}, "10.0.0.1", None),
        ({}, "192.0.2.1", None),
        ({118: ip("10.0.1.0")}, "192.0.2.1", "10.0.1.5"),
        ({82: b"\1\1a\5\4" + ip("10.0.1.0")}, "192.0.2.1", "10.0.1.5"),
        ({82: b"\5\4" + ip("10.0.0.0"), 118: ip("10.0.1.0")}, "10.0.1.1", None),
        ({82: b"\5\4\x0a\0", 118: bytes(4)}, "10.0.1.1", "10.0.1.5"),
        ({118: ip("10.0.1.0")}, "0.0.0.0", None),
    ],
)
def test_a_port_is_offered_its_address_only_on_its_own_link(options, relay, expected):
    assert offered4(relayed4(DISCOVER, options, relay)) == expected


def test_a_relay_can_have_itself_named_as_the_server():
    information = {82: b"\x0b\4" + ip("10.0.1.254")}
    chosen = {50: ip("10.0.1.5"), 54: ip("10.0.1.254")}
    for kind, options, expected in (DISCOVER, {}, OFFER), (REQUEST, chosen, ACK):
        found = dict(ask4(relayed4(kind, options | information))[0].opts)
        assert (found[53][0], found[54]) == (expected, ip("10.0.1.254"))
    assert ask4(relayed4(REQUEST, chosen)) is None


@pytest.mark.parametrize(("held", "expected"), [("10.0.1.5", ACK), ("10.0.1.9", NAK)])
def test_a_renewal_from_another_segment_is_answered_by_unicast(held, expected):
    reply, destination = ask4(message4(REQUEST, address=held, chaddr=mac_of(FAR)))
    assert (dict(reply.opts)[53][0], destination) == (expected, (held, 68))


@pytest.mark.parametrize("held", ["10.0.0.9", "192.0.2.9"])
def test_a_wrong_renewal_on_our_link_is_refused_by_broadcast(held):
    reply, destination = ask4(message4(REQUEST, address=held))
    assert (dict(reply.opts)[53][0], destination) == (NAK, b"\xff" * 6)


def test_infiniband_is_known_by_its_client_id_and_gets_a_broadcast_or_a_refusal():
    near = port(7, (V4, "10.0.0.7"), options=[("client-id", "ff:01:02", 4)])
    reply, destination = ask4(message4(DISCOVER, {61: b"\xff\1\2"}, **INFINIBAND), BROADCAST, near)
    assert (reply.hrd, reply.hln, reply.yiaddr.to_bytes(4)) == (32, 0, ip("10.0.0.7"))
    assert destination == b"\xff" * 6
    assert offered4(relayed4(DISCOVER, {61: INFINIBAND_ID}, **INFINIBAND)) == "10.0.1.6"
    stale = message4(REQUEST, {61: INFINIBAND_ID}, address="10.0.1.9", **INFINIBAND)
    assert dict(ask4(stale)[0].opts)[53][0] == NAK


def test_copying_a_client_id_captures_no_guest():
    first, copy = (port(n, (V4, f"10.0.0.{n}"), options=[("61", "blade", 4)]) for n in (7, 8))

    def offered(mac, client_id, *ports):
        return offered4(message4(DISCOVER, {61: client_id}, chaddr=mac), BROADCAST, *ports)

    assert offered(STRANGER, b"blade", first) == offered(STRANGER, b"\0blade", first) == "10.0.0.7"
    assert offered(mac_of(NEAR), b"blade", copy) == "10.0.0.5"
    assert offered(STRANGER, b"blade", first, copy) is None


def test_a_request_for_another_server_is_not_recorded_as_the_guests_failure():
    responder, network = DhcpResponder(), served()
    message = message4(REQUEST, {50: ip("10.0.0.9"), 54: ip("10.0.0.3")})
    assert responder.answer4(network, SEGMENT, message, BROADCAST) == ("dhcp4", None, None)
    for kind in 3, 5, 8, 9, 11:
        frame = frame6(relayed6(message6(kind, CLIENT, (2, b"another"))))
        assert responder.answer6(network, SEGMENT, frame) == ("dhcp6", None, None)


def test_a_changed_port_gets_its_new_address_at_once():
    responder, network = DhcpResponder(), served()
    for address in "10.0.0.5", "10.0.0.9":
        network.index.update(network.index.ports | {NEAR.id: port(1, (V4, address))})
        frame = responder.answer4(network, SEGMENT, message4(DISCOVER), BROADCAST)[2]
        assert (frame[:6], frame[30:34]) == (mac_of(NEAR), ip(address))


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        (relayed6(SOLICIT), ["fd00:1::5"]),
        (relayed6(SOLICIT, (79, b"\0\1" + mac_of(FAR)), peer="fe80::1"), ["fd00:1::5"]),
        (
            relayed6(message6(1, (1, b"\0\3\0\1" + mac_of(FAR)), association()), peer="fe80::1"),
            ["fd00:1::5"],
        ),
        (relayed6(SOLICIT, (79, b"\0\1" + STRANGER)), None),
        (relayed6(SOLICIT, peer="fe80::1"), None),
        (relayed6(SOLICIT, link="fd00::1"), None),
        (relayed6(SOLICIT, link="2001:db8::1"), None),
    ],
    ids=["address", "option 79", "duid", "stranger", "no mac", "wrong link", "unknown link"],
)
def test_a_relayed_dhcpv6_client_is_found_by_its_mac_and_link(message, expected):
    assert offered6(message) == expected


def test_a_reply_goes_back_through_each_relay():
    inner = relayed6(SOLICIT, (18, b"port 7"), link="::")
    reply = ask6(frame6(outer := relayed6(inner, (37, b"not echoed"), peer="fe80::7", hops=1)))
    packet = dpkt.ethernet.Ethernet(reply).data
    assert (packet.src + packet.dst, packet.data.dport) == (ip("fd00::2", "fd00::1"), 547)
    message = packet.data.data
    assert message[:36] == b"\x0d" + outer[1:34] + b"\0\x09"
    assert message[38:84] == b"\x0d" + inner[1:46]
    found = decode6(message[86:])
    assert ([*found["addresses"]], found[2], found[23]) == (["fd00:1::5"], DUID, ip("fd00::2"))


def test_a_relays_message_to_another_servers_mac_is_ignored():
    assert ask6(frame6(relayed6(SOLICIT), to="fd00::3", mac="fa:16:3e:00:00:03")) is None


def test_the_number_of_relays_is_limited():
    message = SOLICIT
    for hops in range(9):
        message = relayed6(message, hops=hops)
    assert ask6(frame6(message))
    with pytest.raises(MalformedPacket):
        ask6(frame6(relayed6(message, hops=9)))


@settings(max_examples=500)
@given(
    st.sampled_from([*dhcp_served.valid_inputs()]),
    st.lists(st.tuples(st.integers(0, 600), st.integers(0, 255)), max_size=4),
    st.integers(0, 1500),
)
def test_damaged_requests_get_sound_replies_or_none(valid, changes, length):
    check, data = valid[0], bytearray(valid[1])
    for at, value in changes:
        data[at % len(data)] = value
    check(bytes(data))
    check(bytes(data[:length]))
