"""Read a network device, and set its alias, over rtnetlink. Only setting needs privileges.

`ip` does not show carrier_up_count, and /sys may describe a different network namespace.
"""

import errno
import os
import socket
import struct
import threading
from collections.abc import Iterator
from dataclasses import dataclass

MAX_ALIAS_BYTES = 255

_HEADER = struct.Struct("=IHHII")
_INFO = struct.Struct("=BxHiII")
_ATTRIBUTE = struct.Struct("=HH")
_NLMSG_ERROR, _RTM_GETLINK, _RTM_SETLINK = 2, 18, 19
_NLM_F_REQUEST, _NLM_F_ACK, _NLA_TYPE_MASK = 1, 4, 0x3FFF
_IFLA_IFNAME, _IFLA_LINKINFO, _IFLA_IFALIAS, _IFLA_CARRIER_UP_COUNT = 3, 18, 20, 47
_IFLA_ADDRESS, _IFLA_MTU, _IFLA_MASTER, _IFLA_INFO_KIND = 1, 4, 10, 1
_IFLA_EXT_MASK, _RTEXT_FILTER_SKIP_STATS = 29, 8
_IFF_LOWER_UP = 0x10000
_FEWER_STATISTICS = _ATTRIBUTE.pack(8, _IFLA_EXT_MASK) + struct.pack("=I", _RTEXT_FILTER_SKIP_STATS)
_MAX_REMEMBERED = 1024


@dataclass(frozen=True, slots=True)
class Link:
    """A network device.

    `carrier_up_count` rises when a process opens a tap that was not open. It is None for other
    kinds of device, such as a veth, whose carrier the guest itself can turn off and on.
    """

    name: str
    alias: bytes
    carrier_up_count: int | None


def read(index: int) -> Link | None:
    """None if there is no such device."""
    try:
        reply = _request(_RTM_GETLINK, 0, index)
    except OSError as error:
        if error.errno == errno.ENODEV:
            return None
        raise
    return _parse(reply)


class LinkReader:
    """Does what `read` does in a fraction of the time, for the check on each metadata request.

    It keeps its socket, and parses a reply only if its start differs from the device's last reply.
    Linux puts the name, the alias and the count there, ahead of statistics and timers.
    """

    def __init__(self) -> None:
        self._kernel: socket.socket | None = None
        self._lock = threading.Lock()
        self._last: dict[int, tuple[bytes, Link]] = {}  # By index, with the start of the reply.

    def read(self, index: int) -> Link | None:
        with self._lock:
            kernel = self._kernel = self._kernel or _open()
            try:
                reply = _exchange(kernel, _RTM_GETLINK, 0, index, _FEWER_STATISTICS)
            except OSError as error:
                kernel.close()  # It may still hold a reply, which the next request must not get.
                self._kernel = None
                if error.errno == errno.ENODEV:
                    return None
                raise
            if (last := self._last.get(index)) and reply.startswith(last[0]):
                return last[1]
            if len(self._last) >= _MAX_REMEMBERED:
                self._last.clear()
            self._last[index] = _start_of(reply), (link := _parse(reply))
            return link


def _start_of(reply: bytes) -> bytes:
    """The reply as far as the device's name and its carrier_up_count."""
    size, awaited = _INFO.size, {_IFLA_IFNAME, _IFLA_CARRIER_UP_COUNT}
    for kind, value in attributes(reply[_INFO.size :]):
        size += _ATTRIBUTE.size + len(value) + -len(value) % 4
        if not (awaited := awaited - {kind}):
            break
    return reply[:size]


def _parse(reply: bytes) -> Link:
    found = dict(attributes(reply[_INFO.size :]))
    kind = dict(attributes(found.get(_IFLA_LINKINFO, b""))).get(_IFLA_INFO_KIND)
    return Link(
        name=os.fsdecode(found[_IFLA_IFNAME].rstrip(b"\0")),
        alias=found.get(_IFLA_IFALIAS, b"").rstrip(b"\0"),
        carrier_up_count=(
            struct.unpack("=I", found[_IFLA_CARRIER_UP_COUNT])[0] if kind == b"tun\0" else None
        ),
    )


def has_carrier(index: int) -> bool:
    """Whether the device is up with carrier. Unlike the operational state, this never lags."""
    return bool(_INFO.unpack_from(_request(_RTM_GETLINK, 0, index))[3] & _IFF_LOWER_UP)


def has_master(index: int) -> bool:
    """Whether the device is a port of a bridge."""
    return _IFLA_MASTER in dict(attributes(_request(_RTM_GETLINK, 0, index)[_INFO.size :]))


def mac(index: int) -> str:
    return mac_and_mtu(index)[0]


def mac_and_mtu(index: int) -> tuple[str, int]:
    found = dict(attributes(_request(_RTM_GETLINK, 0, index)[_INFO.size :]))
    return found.get(_IFLA_ADDRESS, bytes(6)).hex(":"), struct.unpack("=I", found[_IFLA_MTU])[0]


def set_alias(index: int, alias: bytes) -> None:
    attribute = _ATTRIBUTE.pack(_ATTRIBUTE.size + len(alias), _IFLA_IFALIAS) + alias
    _request(_RTM_SETLINK, _NLM_F_ACK, index, attribute + bytes(-len(alias) % 4))


def _open() -> socket.socket:
    return socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE)


def _request(kind: int, flags: int, index: int, extra: bytes = b"") -> bytes:
    with _open() as kernel:
        return _exchange(kernel, kind, flags, index, extra)


def _exchange(kernel: socket.socket, kind: int, flags: int, index: int, extra: bytes) -> bytes:
    body = _INFO.pack(0, 0, index, 0, 0) + extra
    kernel.send(_HEADER.pack(_HEADER.size + len(body), kind, _NLM_F_REQUEST | flags, 1, 0) + body)
    reply = kernel.recv(2**16)
    length, reply_kind, *_ = _HEADER.unpack_from(reply)
    if reply_kind == _NLMSG_ERROR and (code := -struct.unpack_from("=i", reply, _HEADER.size)[0]):
        raise OSError(code, os.strerror(code))
    return reply[_HEADER.size : length]


def attributes(data: bytes) -> Iterator[tuple[int, bytes]]:
    at = 0
    while at + _ATTRIBUTE.size <= len(data):
        length, kind = _ATTRIBUTE.unpack_from(data, at)
        yield kind & _NLA_TYPE_MASK, data[at + _ATTRIBUTE.size : at + length]
        at += max(_ATTRIBUTE.size, length + -length % 4)
