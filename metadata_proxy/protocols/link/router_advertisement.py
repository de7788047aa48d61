"""Build IPv6 router advertisements (RFC 4861, section 4.2), and time them. No I/O."""

import ipaddress
import random
import struct
from dataclasses import dataclass

from metadata_proxy.protocols.link.frames import ICMPV6, ipv6_packet, packed_address, packed_mac

SOLICITATION = b"\x85\0"
ALL_NODES, ALL_NODES_MAC = packed_address("ff02::1"), b"\x33\x33\0\0\0\1"
# Three of the longest intervals, so that a guest can miss two advertisements.
LIFETIME = 1800
# With these limits, an advertisement fits in IPv6's minimum MTU.
MAX_PREFIXES, MAX_RESOLVERS = 16, 20

_ADVERTISEMENT, _HOP_LIMIT, _MANAGED_AND_OTHER = 134, 64, 0xC0
_SOURCE_MAC, _PREFIX, _RESOLVERS, _SEARCH_LIST = 1, 3, 25, 31
_ON_LINK_AND_AUTONOMOUS = 0xC0
_FIRST_MINUTE, _FIRST_INTERVALS, _LATER_INTERVALS = 60, (5, 20), (450, 600)


@dataclass(frozen=True, slots=True)
class Prefix:
    """A guest takes its address from a prefix that `is_slaac`, and otherwise from DHCPv6."""

    network: ipaddress.IPv6Network
    is_slaac: bool


@dataclass(frozen=True, slots=True)
class RouterAdvertisement:
    """`source` is the router's link-local address. `search_list` is in DNS wire format."""

    source: str
    mac: str
    prefixes: tuple[Prefix, ...]
    prefix_lifetime: int
    resolvers: tuple[str, ...] = ()
    search_list: bytes = b""

    def packet(self, destination: bytes) -> bytes:
        flags = 0 if all(each.is_slaac for each in self.prefixes) else _MANAGED_AND_OTHER
        body = struct.pack("!B3xBBH8x", _ADVERTISEMENT, _HOP_LIMIT, flags, LIFETIME)
        body += _option(_SOURCE_MAC, packed_mac(self.mac))
        body += b"".join(map(self._prefix, self.prefixes[:MAX_PREFIXES]))
        # These two options are from RFC 8106.
        resolvers = b"".join(map(packed_address, self.resolvers[:MAX_RESOLVERS]))
        for kind, value in (_RESOLVERS, resolvers), (_SEARCH_LIST, self.search_list):
            body += _option(kind, struct.pack("!2xI", LIFETIME) + value) if value else b""
        return ipv6_packet(packed_address(self.source), destination, ICMPV6, body, sum_at=2)

    def _prefix(self, prefix: Prefix) -> bytes:
        flags, seconds = _ON_LINK_AND_AUTONOMOUS * prefix.is_slaac, self.prefix_lifetime
        head = struct.pack("!BBII4x", prefix.network.prefixlen, flags, seconds, seconds)
        return _option(_PREFIX, head + prefix.network.network_address.packed)


def _option(kind: int, value: bytes) -> bytes:
    padded = value + bytes(-(2 + len(value)) % 8)
    return bytes([kind, (2 + len(padded)) // 8]) + padded


def interval(age: float) -> float:
    """The seconds until an advertisement is repeated, if it was first sent `age` seconds ago."""
    return random.uniform(*(_FIRST_INTERVALS if age < _FIRST_MINUTE else _LATER_INTERVALS))
