"""The sockets with which one network's DNS queries are forwarded from inside its namespace.

Only the privileged helper can open them, and the event loop must not wait for it. So a few UDP
sockets are fetched once and then reused, each time with a new random port.
"""

import asyncio
import contextlib
import functools
import logging
import socket
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from metadata_proxy.monitoring.logs.guest_log import GuestLog
from metadata_proxy.privileged import dhcp_sockets, socket_passing
from metadata_proxy.runtime import kernel

_LOG = GuestLog(logging.getLogger(__name__))

# TCP has its own threads, since guests can cause a call for every query.
_FOR_UDP, _FOR_TCP = (ThreadPoolExecutor(2, f"upstream-{each}") for each in ("udp", "tcp"))
_AF_UNSPEC_ADDRESS = bytes(16)


class UpstreamSockets:
    """Implements SocketSource. Use it only on the DNS server's event loop."""

    def __init__(self, namespace: str) -> None:
        self._namespace, self._is_closed = namespace, False
        self._free: list[socket.socket] = []

    def _open(self, families: Sequence[int], *, is_tcp: bool) -> list[socket.socket]:
        call = functools.partial(
            dhcp_sockets.open_upstream, self._namespace, [*map(int, families)], is_tcp
        )
        try:
            if not (opened := socket_passing.receive(call)):
                raise OSError("the worker is out of file descriptors")
        except Exception as error:
            text = "Cannot open a socket to forward DNS from %s: %s"
            _LOG.log(logging.WARNING, self._namespace, text, self._namespace, error)
            raise
        for each in opened:
            each.setblocking(False)
        return opened

    async def fill(self, families: Sequence[int]) -> bool:
        """Fetch the UDP sockets, and return whether that worked."""
        with contextlib.suppress(Exception):  # oslo.privsep has errors of its own.
            fetch = functools.partial(self._open, families, is_tcp=False)
            self._free += await asyncio.get_running_loop().run_in_executor(_FOR_UDP, fetch)
        if self._is_closed:
            self.close()
        return bool(self._free)

    def datagram(self, family: int) -> socket.socket:
        if not (found := next((each for each in self._free if each.family == family), None)):
            raise OSError(f"no socket is open in {self._namespace}")
        self._free.remove(found)
        return found

    def release(self, datagram: socket.socket) -> None:
        if self._is_closed:
            datagram.close()
            return
        # Connecting to AF_UNSPEC gives up the port (connect(2)), which Python cannot express.
        kernel.libc.connect(datagram.fileno(), _AF_UNSPEC_ADDRESS, len(_AF_UNSPEC_ADDRESS))
        datagram.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        # Datagrams for the old port must not count as replies on the next.
        with contextlib.suppress(BlockingIOError):
            while True:
                datagram.recv(1)
        self._free.append(datagram)

    async def stream(self, family: int) -> socket.socket:
        fetch = functools.partial(self._open, [family], is_tcp=True)
        return (await asyncio.get_running_loop().run_in_executor(_FOR_TCP, fetch))[0]

    def close(self) -> None:
        """Sockets that are in use are closed when they are released."""
        self._is_closed = True
        while self._free:
            self._free.pop().close()
