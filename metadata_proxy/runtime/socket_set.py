"""Sockets that any thread may add or remove while an event loop reads them."""

import asyncio
import socket
import threading
from collections.abc import Callable, Iterable

_REMOVE_SECONDS = 5

# Starts to read a socket, on the loop. It gets the socket and the tag that came with it.
Listen = Callable[[socket.socket, str], None]


class SocketSet:
    def __init__(self, sockets: Iterable[socket.socket] = ()) -> None:
        self._tags = dict.fromkeys(sockets, "")
        self._reader: tuple[asyncio.AbstractEventLoop, Listen] | None = None
        self._lock = threading.Lock()

    def attach(self, listen: Listen) -> None:
        """Start reading. Call this, `resume` and `detach` on the loop."""
        with self._lock:
            self._reader = asyncio.get_running_loop(), listen
            for each, tag in self._tags.items():
                listen(each, tag)

    def resume(self, sock: socket.socket) -> None:
        """Read a socket again, unless it has been removed or the set has been detached."""
        with self._lock:
            if self._reader and sock in self._tags:
                self._reader[1](sock, self._tags[sock])

    def detach(self) -> None:
        """Stop reading. The sockets stay open, and requests wait in them."""
        with self._lock:
            reader, self._reader = self._reader, None
            for each in self._tags if reader else ():
                asyncio.get_running_loop().remove_reader(each.fileno())

    def add(self, sock: socket.socket, tag: str) -> None:
        with self._lock:
            self._tags[sock] = tag
            if self._reader:
                self._reader[0].call_soon_threadsafe(self.resume, sock)

    def remove(self, sock: socket.socket) -> bool:
        """Wait until the loop has let go of the socket. Only then may the caller close it.

        False means that the loop is stuck. The socket is then closed with its last reference.
        """
        with self._lock:
            if self._tags.pop(sock, None) is None or not self._reader:
                return True
            loop, done = self._reader[0], threading.Event()

            def let_go() -> None:
                loop.remove_reader(sock.fileno())
                done.set()

            loop.call_soon_threadsafe(let_go)
        return done.wait(_REMOVE_SECONDS)
