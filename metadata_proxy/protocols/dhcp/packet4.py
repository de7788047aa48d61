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
# A message's first bytes: its direction, and that its hardware address is Ethernet's six bytes.
_FROM_CLIENT, _FROM_SERVER = b"\1\1\6", b"\2\1\6"
# The header, without the fields that are always zero in a reply or ignored in a request.
_REQUEST_HEAD = struct.Struct("!3sx4s2xH4s8x4s6s202x4s")
_REPLY_HEAD = struct.Struct("!3sx4s2xH4s4s4s4x16s64s128s4s")
_NAME_FIELD, _FILE_FIELD = slice(44, 108), slice(108, 236)
_HEAD_BYTES, _MAX_PART_BYTES = 240, 255
_MIN_MESSAGE_BYTES = 300


# Requests and replies are not frozen, since that would make each three times as slow to create.
@dataclass(slots=True)
class Dhcp4Request:
    kind: int
    transaction: bytes
    broadcast: bool
    address: bytes
    hardware: bytes
    options: Mapping[int, bytes]


def parse(data: bytes) -> Dhcp4Request:
    """Parse a client's message. Raises MalformedPacket, also if it is relayed or not Ethernet."""
    if len(data) < _HEAD_BYTES:
        raise MalformedPacket("too short")
    kind_and_medium, xid, flags, address, relay, hardware, cookie = _REQUEST_HEAD.unpack_from(data)
    # A BOOTP client that wants no options leaves the whole area empty (RFC 951).
    is_known = cookie == _COOKIE or not any(data[_HEAD_BYTES - len(_COOKIE) :])
    if kind_and_medium != _FROM_CLIENT or relay != NO_ADDRESS or not is_known:
        raise MalformedPacket("not a direct DHCP request")
    options = _read_options(data[_HEAD_BYTES:], {})
    if overload := options.get(OVERLOAD):
        for field, marks in (_FILE_FIELD, (b"\1", b"\3")), (_NAME_FIELD, (b"\2", b"\3")):
            if overload in marks:
                _read_options(data[field], options)
    if (kind := options.get(TYPE)) is not None and len(kind) != 1:
        raise MalformedPacket("the message type is not one byte")
    broadcast = flags >= _BROADCAST_FLAG
    return Dhcp4Request(kind[0] if kind else BOOTP, xid, broadcast, address, hardware, options)


def _read_options(area: bytes, options: dict[int, bytes]) -> dict[int, bytes]:
    """Add an area's options to `options`, joining the parts of a split option, and return it."""
    at, size = 0, len(area)
    while at < size and (code := area[at]) != _END:
        if code == _PAD:
            at += 1
            continue
        start = at + 2
        if start > size or (at := start + area[at + 1]) > size:
            raise MalformedPacket("an option is cut short")
        options[code] = options[code] + area[start:at] if code in options else area[start:at]
    return options


def option(code: int, value: bytes) -> bytes:
    """Encode an option, in several parts if it is too long for one."""
    if len(value) > _MAX_PART_BYTES:
        return option(code, value[:_MAX_PART_BYTES]) + option(code, value[_MAX_PART_BYTES:])
    return b"%c%c%b" % (code, len(value), value)


def request(hardware: bytes, address: bytes, options: Mapping[int, bytes]) -> bytes:
    """Build a client's message, for probing a server."""
    head = _REQUEST_HEAD.pack(
        _FROM_CLIENT, os.urandom(4), 0, address, NO_ADDRESS, hardware, _COOKIE
    )
    return (head + _pack(options, [DEFAULT_MAX_BYTES])[0] + bytes([_END])).ljust(
        _MIN_MESSAGE_BYTES, b"\0"
    )


@dataclass(slots=True)
class Dhcp4Reply:
    """A reply before encoding. `options` are encoded already, each by `option`.

    If the options do not all fit into a message of `max_bytes`, the last ones are left out.
    """

    kind: int
    options: bytes
    max_bytes: int = DEFAULT_MAX_BYTES
    server: bytes = NO_ADDRESS
    broadcast: bool = False
    client_address: bytes = NO_ADDRESS
    your_address: bytes = NO_ADDRESS
    next_server: bytes = NO_ADDRESS
    server_name: bytes = b""
    boot_file: bytes = b""


def encode(reply: Dhcp4Reply, request: Dhcp4Request) -> bytes:
    body, name, file = reply.options, reply.server_name[:63], reply.boot_file[:127]
    if reply.kind == BOOTP:
        body = _pack(_read_options(body, {}), [_MIN_MESSAGE_BYTES - _HEAD_BYTES - 1])[0]
    elif len(body) > (room := reply.max_bytes - _HEAD_BYTES - 1):
        capacities = [room - 3, 0 if file else 127, 0 if name else 63]
        body, in_file, in_name = _pack(_read_options(body, {}), capacities)
        if overload := bool(in_file) + 2 * bool(in_name):
            body += bytes([OVERLOAD, 1, overload])
        file = in_file + bytes([_END]) if in_file else file
        name = in_name + bytes([_END]) if in_name else name
    head = _REPLY_HEAD.pack(
        _FROM_SERVER,
        request.transaction,
        _BROADCAST_FLAG if reply.broadcast else 0,
        reply.client_address,
        reply.your_address,
        reply.next_server,
        request.hardware,
        name,
        file,
        _COOKIE,
    )
    return (head + body + b"\xff").ljust(_MIN_MESSAGE_BYTES, b"\0")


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
