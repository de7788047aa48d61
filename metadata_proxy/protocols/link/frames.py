"""Parse and build Ethernet, IP and UDP headers, ARP and neighbour discovery. No I/O.

The UDP checksums of requests are not verified, because guests offload them to the NIC.
"""

import socket
import struct

from metadata_proxy.model.errors import MalformedPacket

IPV4, ARP, IPV6 = b"\x08\x00", b"\x08\x06", b"\x86\xdd"
BROADCAST_MAC = b"\xff" * 6
BROADCAST = b"\xff" * 4
UDP, ICMPV6 = 17, 58
# The offset of the DHCP message in a frame that has no IP options.
DHCP4_START = 42

_ON_LINK_HOP_LIMIT = 255
# Two 16-bit words of a reply's IPv4 header: version, length and service class; TTL and protocol.
_IPV4_OPENING, _TTL_AND_UDP = 0x45C0, 64 << 8 | UDP
_IPV4_FIELDS, _IPV4_UDP_HEAD = struct.Struct("!BxH2xHxB"), struct.Struct("!HH4xHH8sHHH2x")


def packed_mac(mac: str) -> bytes:
    return bytes.fromhex(mac.replace(":", ""))


def packed_address(address: str) -> bytes:
    return socket.inet_pton(socket.AF_INET6 if ":" in address else socket.AF_INET, address)


def checksum(data: bytes) -> bytes:
    """Compute the Internet checksum (RFC 1071), which is arithmetic modulo 65,535."""
    return (-int.from_bytes(data + b"\0" * (len(data) % 2)) % 0xFFFF).to_bytes(2)


def _udp_payload(datagram: bytes) -> bytes:
    size = len(datagram)
    if size < 8 or not 8 <= (length := datagram[4] << 8 | datagram[5]) <= size:
        raise MalformedPacket("a UDP datagram is cut short")
    return datagram[8:length]


def udp4_payload(packet: bytes) -> bytes:
    if len(packet) < 28:
        raise MalformedPacket("not UDP over IPv4")
    version, length, fragment, protocol = _IPV4_FIELDS.unpack_from(packet)
    if not 0x45 <= version <= 0x4F or protocol != UDP:
        raise MalformedPacket("not UDP over IPv4")
    if fragment & 0x3FFF:
        raise MalformedPacket("a fragment")
    return _udp_payload(packet[4 * (version & 15) : length])


def udp4(source: bytes, destination: bytes, ports: tuple[int, int], message: bytes) -> bytes:
    """Build an IPv4 packet without the optional UDP checksum. `ports` are source, destination."""
    addresses, length = source + destination, 28 + len(message)
    total = -(_IPV4_OPENING + length + _TTL_AND_UDP + int.from_bytes(addresses)) % 0xFFFF
    head = _IPV4_UDP_HEAD.pack(
        _IPV4_OPENING, length, _TTL_AND_UDP, total, addresses, ports[0], ports[1], length - 20
    )
    return head + message


def ipv6_parts(packet: bytes) -> tuple[int, bytes, bytes]:
    """Return an IPv6 packet's protocol, source address and payload (without any UDP header)."""
    length = int.from_bytes(packet[4:6])
    if len(packet) < 40 + length or packet[0] >> 4 != 6:
        raise MalformedPacket("not IPv6")
    protocol, source, payload = packet[6], packet[8:24], packet[40 : 40 + length]
    if source[0] == 0xFF or (protocol == ICMPV6 and packet[7] != _ON_LINK_HOP_LIMIT):
        raise MalformedPacket("not from a neighbour")
    return protocol, source, _udp_payload(payload) if protocol == UDP else payload


def ipv6_packet(
    source: bytes, destination: bytes, protocol: int, body: bytes, sum_at: int
) -> bytes:
    total = checksum(source + destination + struct.pack("!II", len(body), protocol) + body)
    if protocol == UDP and not any(total):
        total = b"\xff\xff"  # Zero would mean "no checksum".
    head = (
        struct.pack("!IHBB", 6 << 28, len(body), protocol, _ON_LINK_HOP_LIMIT)
        + source
        + destination
    )
    return head + body[:sum_at] + total + body[sum_at + 2 :]


def udp6(source: bytes, destination: bytes, ports: tuple[int, int], message: bytes) -> bytes:
    udp_head = struct.pack("!4H", *ports, 8 + len(message), 0)
    return ipv6_packet(source, destination, UDP, udp_head + message, sum_at=6)
