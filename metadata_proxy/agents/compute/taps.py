"""Watch the host's tap devices, which Nova names after their ports."""

import contextlib
import errno
import itertools
import os
import select
import socket
import struct
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from metadata_proxy.model.constants import LOCALPORT_DEVICE, TAP_NAME
from metadata_proxy.privileged import links

_RTMGRP_LINK, _RTMGRP_IPV6_IFADDR, _RTM_DELLINK, _SO_NETNS_COOKIE = 1, 0x100, 17, 71
_LINK_MESSAGE = struct.Struct("=IH10xB3xi")


@dataclass(frozen=True, slots=True)
class Tap:
    """A tap device, for as long as one guest uses it.

    `incarnation` distinguishes a device that left this namespace and came back with its old index.
    A persistent tap outlives its guest, and has a higher `carrier_up_count` for the next guest.

    Under OVN, a localport's device counts as a tap too. It is shared, so each port behind it gets a
    copy of this record that has its `port_id`.
    """

    name: str
    index: int
    incarnation: int = 0
    carrier_up_count: int | None = None
    port_id: str = ""

    @property
    def device(self) -> "Tap":
        """The record under which the device's state is kept."""
        return replace(self, port_id="") if self.port_id else self

    @property
    def is_shared(self) -> bool:
        return bool(LOCALPORT_DEVICE.fullmatch(self.name))


def name_for(port_id: str) -> str:
    return f"tap{port_id[:11]}"


def epoch() -> str:
    """Identify this boot and network namespace, within which interface indexes are unique."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    try:
        with socket.socket(socket.AF_UNIX) as any_socket:
            return f"{boot}/{any_socket.getsockopt(socket.SOL_SOCKET, _SO_NETNS_COOKIE, 8).hex()}"
    except OSError:
        # Before Linux 5.14 there is only the inode, which a later namespace can get again.
        return f"{boot}/{os.stat('/proc/self/ns/net').st_ino}"


class TapMonitor:
    """Lists the taps, and waits for netlink to report a change of a device.

    With `addresses`, a change of an IPv6 address ends the wait too.
    """

    def __init__(self, *, addresses: bool = False) -> None:
        self._events = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE)
        self._events.bind((0, _RTMGRP_LINK | _RTMGRP_IPV6_IFADDR * addresses))
        self._events.setblocking(False)
        self._incarnations = itertools.count()
        self._by_index: dict[int, Tap] = {}

    def wait(self) -> None:
        poll = select.poll()
        poll.register(self._events, select.POLLIN)
        poll.poll()

    def present(self) -> frozenset[Tap]:
        """List the current taps. Events only reveal devices deleted since the last call."""
        for index in self._removed():
            self._by_index.pop(index, None)
        old, self._by_index = self._by_index, {}
        for index, name in socket.if_nameindex():
            is_ours = TAP_NAME.fullmatch(name) or LOCALPORT_DEVICE.fullmatch(name)
            if is_ours and (link := links.read(index)) and link.name == name:
                tap, count = old.get(index), link.carrier_up_count
                if not tap or (tap.name, tap.carrier_up_count) != (name, count):
                    tap = Tap(name, index, next(self._incarnations), count)
                self._by_index[index] = tap
        return frozenset(self._by_index.values())

    def _removed(self) -> Iterator[int]:
        with contextlib.suppress(BlockingIOError):
            while True:
                try:
                    data = self._events.recv(2**16)
                except OSError as error:
                    if error.errno != errno.ENOBUFS:
                        raise
                    continue
                _, kind, family, index = _LINK_MESSAGE.unpack_from(data)
                # A bridge uses the same message, with its own family, for a port that leaves it.
                if kind == _RTM_DELLINK and family == socket.AF_UNSPEC:
                    yield index
