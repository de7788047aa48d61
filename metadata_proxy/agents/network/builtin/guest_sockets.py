"""Every network's open sockets: which loop reads each, and their copies in the master."""

import contextlib
import socket
import threading
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from metadata_proxy.runtime import handover
from metadata_proxy.runtime.socket_set import SocketSet


class SocketKeeper(Protocol):
    """The master, which keeps sockets open from one worker to the next."""

    def keep(self, sockets: Iterable[socket.socket]) -> None: ...

    def discard(self, sockets: Iterable[socket.socket]) -> None: ...


@dataclass
class DeviceSockets:
    """One segment's sockets, by kind. `place` is the namespace's inode and the device's index."""

    place: tuple[int, int]
    by_kind: dict[str, socket.socket] = field(default_factory=dict)


def parse_tag(tag: str) -> tuple[str, int]:
    network_id, _, number = tag.partition("/")
    return network_id, int(number)


class GuestSockets:
    """`readers` has the SocketSet for each kind of socket that is read.

    Only one thread at a time may change one network's sockets.
    """

    def __init__(self, readers: Mapping[str, SocketSet], keeper: SocketKeeper) -> None:
        self._readers, self._keeper = readers, keeper
        self.open: dict[tuple[str, int], DeviceSockets] = {}
        self._unkept: dict[socket.socket, None] = {}
        self._lock = threading.Lock()

    def add(
        self,
        key: tuple[str, int],
        place: tuple[int, int],
        sockets: Mapping[str, socket.socket],
        *,
        are_kept: bool = False,
    ) -> None:
        if not sockets:
            return
        for sock in sockets.values():
            sock.setblocking(False)
        with self._lock:
            self.open.setdefault(key, DeviceSockets(place)).by_kind.update(sockets)
            self._unkept |= {} if are_kept else dict.fromkeys(sockets.values())
        for kind in sockets.keys() & self._readers.keys():
            is_dhcp = kind in ("frames", "dhcp4")
            self._readers[kind].add(sockets[kind], "{}/{}".format(*key) if is_dhcp else key[0])

    def take(self, key: tuple[str, int], spared: Collection[str] = ()) -> dict[str, socket.socket]:
        """Remove a segment's sockets from the table, except the `spared` kinds, for `close`."""
        with self._lock:
            held = self.open[key].by_kind if key in self.open else {}
            taken = {kind: held.pop(kind) for kind in held.keys() - {*spared}}
            for each in taken.values():
                self._unkept.pop(each, None)
            if not held:
                self.open.pop(key, None)
        return taken

    def close(self, taken: Mapping[str, socket.socket]) -> None:
        readers = self._readers
        unread = [s for kind, s in taken.items() if kind not in readers or readers[kind].remove(s)]
        self._keeper.discard(taken.values())
        for each in taken.values():
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)  # Free the port before the master has closed it.
        for each in unread:
            each.close()

    def send_frame(self, network_id: str, number: int, frame: bytes) -> None:
        with contextlib.suppress(KeyError, OSError):  # The guest asks again.
            self.open[network_id, number].by_kind["frames"].send(frame)

    def flush(self) -> None:
        """Give the master the new sockets, in few messages."""
        with self._lock:
            self._keeper.keep(self._unkept)
            self._unkept = {}

    def export(self) -> list[tuple[str, int, tuple[int, int], dict[str, int]]]:
        """List each segment with its place and its sockets' inodes, which the master now keeps."""
        self.flush()
        with self._lock:
            return [
                (*key, each.place, {k: handover.inode(s.fileno()) for k, s in each.by_kind.items()})
                for key, each in self.open.items()
            ]

    def take_all(self) -> list[socket.socket]:
        """Give up every socket at the end, once no loop reads any more."""
        with self._lock:
            sockets = [each for device in self.open.values() for each in device.by_kind.values()]
            self.open, self._unkept = {}, {}
        return sockets
