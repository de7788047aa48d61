"""The headers around host mode's replies, ARP, neighbour discovery, and garbage."""

import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scapy.layers.inet import IP, UDP
from scapy.layers.inet6 import ICMPv6ND_NA, ICMPv6NDOptDstLLAddr, IPv6
from scapy.layers.l2 import ARP, Ether
from scapy.packet import Raw

from metadata_proxy.model.errors import MalformedPacket
from metadata_proxy.protocols.link import frames
from tests.support import host_packets as packets
from tests.support.dhcp_samples import MAC
from tests.support.host_packets import (
    LINK_LOCAL,
    MARK,
    SERVER_MAC,
    SERVER_V4,
    SERVER_V6,
    handler,
    ip,
)

DISCOVER = packets.frame4(packets.message4(1))
INFORMATION = packets.frame6(packets.message6(11))
VALID = packets.valid_frames()


def udp4(address, message):
    return frames.udp4(ip(SERVER_V4), address, (67, 68), message)


def udp6(address, message):
    return frames.udp6(ip(SERVER_V6), address, (547, 546), message)


def by_scapy4(address, message):
    header = IP(src=SERVER_V4, dst=address, tos=0xC0, id=0)
    return bytes(header / UDP(sport=67, dport=68, chksum=0) / Raw(message))


def by_scapy6(address, message):
    header = IPv6(src=SERVER_V6, dst=address, hlim=255)
    return bytes(header / UDP(sport=547, dport=546) / Raw(message))


@given(st.ip_addresses(v=4), st.binary(max_size=600))
def test_ipv4_headers_are_those_that_scapy_builds(address, message):
    assert udp4(address.packed, message) == by_scapy4(str(address), message)


@given(st.ip_addresses(network="fe80::/64"), st.binary(max_size=600))
def test_ipv6_headers_are_those_that_scapy_builds(address, message):
    assert udp6(address.packed, message) == by_scapy6(str(address), message)


def test_checksum_of_zero_is_written_as_zero_in_ipv4_and_as_all_ones_in_udp():
    """udhcpc compares the header's checksum with its own, so the two zeros are not the same."""
    address = ip("10.0.0.0")[:2] + by_scapy4("10.0.0.0", b"")[10:12]
    assert udp4(address, b"")[10:12] == b"\0\0"
    message = by_scapy6(LINK_LOCAL, bytes(2))[46:48]
    assert udp6(ip(LINK_LOCAL), message)[46:48] == b"\xff\xff"


@given(st.binary(max_size=100), st.integers(0, 10), st.binary(max_size=20))
def test_payloads_are_found_behind_ip_options_and_before_padding(message, words, padding):
    datagram = UDP(sport=68, dport=67) / Raw(message)
    in_v4 = IP(src="0.0.0.0", dst=SERVER_V4, flags="DF", options=b"\1" * 4 * words) / datagram
    assert frames.udp4_payload(bytes(in_v4) + padding) == message
    in_v6 = IPv6(src=LINK_LOCAL, dst="ff02::1:2") / datagram
    assert frames.ipv6_parts(bytes(in_v6) + padding) == (17, ip(LINK_LOCAL), message)


def test_arp_for_a_server_address_is_answered():
    arp = ARP(op=2, hwsrc=SERVER_MAC, psrc=SERVER_V4, hwdst=MAC, pdst="10.0.0.5")
    expected = bytes(Ether(dst=MAC, src=MARK.hex(":")) / arp)
    assert handler().respond(packets.arp(SERVER_V4) + bytes(18)) == ("neighbour", expected)


@pytest.mark.parametrize("target", [SERVER_V6, packets.METADATA_V6])
def test_solicitation_for_a_server_address_is_answered(target):
    counted, reply = handler().respond(packets.solicitation(target))
    expected = (
        Ether(dst=MAC, src=reply[6:12].hex(":"))
        / IPv6(src=target, dst=LINK_LOCAL, hlim=255)
        / ICMPv6ND_NA(R=0, S=1, O=1, tgt=target)
        / ICMPv6NDOptDstLLAddr(lladdr=SERVER_MAC)
    )
    assert (counted, reply, packets.marked_for(reply)) == ("neighbour", bytes(expected), MARK)


def test_duplicate_address_detection_gets_no_reply():
    assert handler().respond(packets.solicitation(SERVER_V6, source="::")) == ("neighbour", None)


def changed(frame, at, value):
    return frame[:at] + bytes([value]) + frame[at + 1 :]


MALFORMED = {
    "a VLAN tag": DISCOVER[:12] + b"\x81\0\0\1" + DISCOVER[12:],
    "the wrong IP version": changed(DISCOVER, 14, 0x65),
    "a short IP header": changed(DISCOVER, 14, 0x44),
    "a first fragment": changed(DISCOVER, 20, 0x20),
    "a later fragment": changed(DISCOVER, 21, 1),
    "TCP": changed(DISCOVER, 23, 6),
    "UDP longer than its packet": changed(DISCOVER, 38, 9),
    "an extension header": changed(INFORMATION, 20, 0),
    "a multicast source": packets.frame6(packets.message6(11), source="ff02::1"),
    "ARP for another": packets.arp("10.0.0.1"),
    "an ARP reply": packets.arp(SERVER_V4, operation=2),
    "a solicitation for another": packets.solicitation("fe80::1"),
    "a forwarded solicitation": packets.solicitation(SERVER_V6, hops=254),
    "a solicitation with a code": packets.solicitation(SERVER_V6, code=1),
    "an advertisement": packets.solicitation(SERVER_V6, kind=136),
}


@pytest.mark.parametrize("name", MALFORMED)
def test_malformed_frames_are_rejected(name):
    with pytest.raises(MalformedPacket):
        handler().respond(MALFORMED[name])


def test_every_frame_that_is_cut_short_is_malformed():
    at = handler()
    for frame in VALID:
        at.respond(frame)
        for size in range(len(frame)):
            with pytest.raises(MalformedPacket):
                at.respond(frame[:size])


@st.composite
def damaged(draw):
    frame = draw(st.sampled_from(VALID))
    # Options are at the end, behind a header that is mostly zeros.
    places = st.integers(12, len(frame) - 1) | st.integers(len(frame) - 30, len(frame) - 1)
    for at, value in draw(st.lists(st.tuples(places, st.integers(0, 255)), max_size=5)):
        frame = changed(frame, at, value)
    return frame


@settings(max_examples=600)
@given(
    damaged()
    | st.binary(max_size=80)
    | st.binary(max_size=80).map(lambda tail: packets.frame4(packets.message4(1)[:-1] + tail))
)
def test_garbage_is_malformed_or_answered_to_its_own_tap(frame):
    with contextlib.suppress(MalformedPacket):
        if reply := handler().respond(frame)[1]:
            assert reply[:6] in (frame[6:12], b"\xff" * 6)
            assert packets.marked_for(reply) == MARK
            assert len(reply) <= 14 + 1450
