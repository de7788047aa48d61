"""DHCPv4 messages: RFC 2131 and 2132, with the long options of RFC 3396. No I/O."""

import os
import struct
from collections.abc import Mapping
from dataclasses import dataclass

from metadata_proxy.model.errors import MalformedPacket

SERVER_PORT, CLIENT_PORT = PORTS = 67, 68
DISCOVER, OFFER, REQUEST, DECLINE, ACK, NAK, RELEASE, INFORM = range(1, 9)
# The kind of a request that has no message type (RFC 1534).
BOOTP = -1
REQUESTED_ADDRESS, LEASE_TIME, OVERLOAD, TYPE, SERVER_ID, WANTED = range(50, 56)
MESSAGE, MAX_SIZE, CLIENT_ID = 56, 57, 61

NO_ADDRESS = bytes(4)
# The size of a message that every client accepts, without its IP and UDP headers.
DEFAULT_MAX_BYTES = 548

_PAD, _END = 0, 255
_COOKIE = b"\x63\x82\x53\x63"
_BROADCAST_FLAG = 0x8000
_HEAD = struct.Struct("!4B4sHH4s4s4s4s16s64s128s4s")
_MIN_MESSAGE_BYTES = 300


@dataclass(frozen=True, slots=True)
class Dhcp4Request:
    kind: int
    transaction: bytes
    broadcast: bool
    address: bytes
    hardware: bytes
    options: Mapping[int, bytes]


def parse(data: bytes) -> Dhcp4Request:
    """Parse a client's message. Raises MalformedPacket, also if it is relayed or not Ethernet."""
    if len(data) < _HEAD.size:
        raise MalformedPacket("too short")
    op, medium, length, _, xid, _, flags, address, _, _, relay, hardware, name, file, cookie = (
        _HEAD.unpack_from(data)
    )
    # A BOOTP client that wants no options leaves the whole area empty (RFC 951).
    is_known = cookie == _COOKIE or not any(data[_HEAD.size - len(_COOKIE) :])
    if (op, medium, length, relay) != (1, 1, 6, NO_ADDRESS) or not is_known:
        raise MalformedPacket("not a direct DHCP request")
    options: dict[int, bytes] = {}
    _read_options(data[_HEAD.size :], options)
    overload = options.get(OVERLOAD, b"")
    for field, marks in (file, (b"\1", b"\3")), (name, (b"\2", b"\3")):
        if overload in marks:
            _read_options(field, options)
    if len(options.get(TYPE, b"?")) != 1:
        raise MalformedPacket("the message type is not one byte")
    kind = options[TYPE][0] if TYPE in options else BOOTP
    return Dhcp4Request(kind, xid, bool(flags & _BROADCAST_FLAG), address, hardware[:6], options)


def _read_options(area: bytes, options: dict[int, bytes]) -> None:
    at = 0
    while at < len(area) and (code := area[at]) != _END:
        if code == _PAD:
            at += 1
            continue
        if at + 1 >= len(area) or (end := at + 2 + area[at + 1]) > len(area):
            raise MalformedPacket("an option is cut short")
        options[code] = options.get(code, b"") + area[at + 2 : end]
        at = end


def request(hardware: bytes, address: bytes, options: Mapping[int, bytes]) -> bytes:
    """Build a client's message, for probing a server."""
    blank = (NO_ADDRESS,) * 3
    head = _HEAD.pack(1, 1, 6, 0, os.urandom(4), 0, 0, address, *blank, hardware, b"", b"", _COOKIE)
    return (head + _pack(options, [DEFAULT_MAX_BYTES])[0] + bytes([_END])).ljust(
        _MIN_MESSAGE_BYTES, b"\0"
    )


@dataclass(frozen=True)
class Dhcp4Reply:
    """A reply before encoding. If the options do not all fit, the last ones are left out."""

    options: Mapping[int, bytes]
    server: bytes = NO_ADDRESS
    broadcast: bool = False
    client_address: bytes = NO_ADDRESS
    your_address: bytes = NO_ADDRESS
    next_server: bytes = NO_ADDRESS
    server_name: bytes = b""
    boot_file: bytes = b""


def encode(reply: Dhcp4Reply, request: Dhcp4Request, max_bytes: int) -> bytes:
    max_bytes -= _HEAD.size + 1
    name, file = reply.server_name[:63], reply.boot_file[:127]
    sizes = list(map(len, reply.options.values()))
    if request.kind == BOOTP:
        body = _pack(reply.options, [_MIN_MESSAGE_BYTES - _HEAD.size - 1])[0]
    elif max(sizes) <= 255 and sum(sizes) + 2 * len(sizes) <= max_bytes:
        body = b"".join([b"%c%c%b" % (c, len(value), value) for c, value in reply.options.items()])
    elif len(body := _pack(reply.options, [2**16])[0]) > max_bytes:
        capacities = [max_bytes - 3, 0 if file else 127, 0 if name else 63]
        body, in_file, in_name = _pack(reply.options, capacities)
        if overload := bool(in_file) + 2 * bool(in_name):
            body += bytes([OVERLOAD, 1, overload])
        file = in_file + bytes([_END]) if in_file else file
        name = in_name + bytes([_END]) if in_name else name
    head = _HEAD.pack(
        *(2, 1, 6, 0, request.transaction, 0, _BROADCAST_FLAG * reply.broadcast),
        *(reply.client_address, reply.your_address, reply.next_server, NO_ADDRESS),
        *(request.hardware, name, file, _COOKIE),
    )
    return (head + body + bytes([_END])).ljust(_MIN_MESSAGE_BYTES, b"\0")


def _pack(options: Mapping[int, bytes], capacities: list[int]) -> list[bytes]:
    """Pack the options into areas of the given sizes.

    An option is split only if it fits nowhere whole, because not every client joins the parts.
    """
    areas = [b""] * len(capacities)
    for code, value in options.items():
        free = [max_bytes - len(area) for max_bytes, area in zip(capacities, areas, strict=True)]
        whole = next((n for n, left in enumerate(free) if len(value) + 2 <= min(left, 257)), None)
        if whole is not None:
            areas[whole] += bytes([code, len(value)]) + value
            continue
        trial, rest = list(areas), value
        for n, max_bytes in enumerate(capacities):
            while rest and (size := min(255, len(rest), max_bytes - len(trial[n]) - 2)) > 0:
                trial[n] += bytes([code, size]) + rest[:size]
                rest = rest[size:]
        if not rest:
            areas = trial
    return areas
