"""DHCPv6 through relays (RFC 8415, section 19), and the MAC of a client behind them. No I/O."""

from collections.abc import Sequence
from typing import NamedTuple

from metadata_proxy.model.errors import MalformedPacket
from metadata_proxy.protocols.dhcp import packet6
from metadata_proxy.protocols.dhcp.packet6 import Dhcp6Message

HOP_COUNT_LIMIT = 8

_FORWARD, _REPLY = 12, 13
_MESSAGE, _INTERFACE_ID, _CLIENT_HARDWARE = 9, 18, 79
_HEAD_BYTES, _LINK, _PEER = 34, slice(2, 18), slice(18, 34)
_ETHERNET, _DUID_LLT, _DUID_LL = b"\0\1", b"\0\1", b"\0\3"


class Hop(NamedTuple):
    """One relay's part of a message. `head` has its hop count, link address and peer address."""

    head: bytes
    options: dict[int, bytes]


def parse(data: bytes) -> tuple[Dhcp6Message, list[Hop]]:
    """Return the client's message and its relays, the nearest to the client last."""
    hops: list[Hop] = []
    while data[:1] == bytes([_FORWARD]):
        if len(hops) > HOP_COUNT_LIMIT or len(data) < _HEAD_BYTES:
            raise MalformedPacket("a relay's message is cut short, or has too many hops")
        hops.append(Hop(data[:_HEAD_BYTES], dict(packet6.parse_options(data[_HEAD_BYTES:]))))
        data = hops[-1].options.get(_MESSAGE, b"")
    return packet6.parse(data), hops


def link_address(hops: Sequence[Hop]) -> bytes:
    """An address on the client's link. A relay that only bridges leaves its own empty."""
    named = (hop.head[_LINK] for hop in reversed(hops))
    return next((each for each in named if any(each) and each[:2] != b"\xfe\x80"), b"")


def client_macs(message: Dhcp6Message, hops: Sequence[Hop]) -> list[bytes]:
    """List what may be a relayed client's MAC: by RFC 6939, by its address, and by its DUID."""
    stated, peer = hops[-1].options.get(_CLIENT_HARDWARE, b""), hops[-1].head[_PEER]
    if stated[:2] == _ETHERNET:
        return [stated[2:]]
    found = [bytes([peer[8] ^ 2]) + peer[9:11] + peer[13:]] if peer[11:13] == b"\xff\xfe" else []
    duid = message.first(packet6.CLIENT_ID) or b""
    if duid[:4] in (_DUID_LLT + _ETHERNET, _DUID_LL + _ETHERNET):
        found.append(duid[-6:])
    return found


def wrap(reply: bytes, hops: Sequence[Hop]) -> bytes:
    for hop in reversed(hops):
        echoed = [each for each in hop.options.items() if each[0] == _INTERFACE_ID]
        reply = bytes([_REPLY]) + hop.head[1:] + packet6.options([*echoed, (_MESSAGE, reply)])
    return reply
