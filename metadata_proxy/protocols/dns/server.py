"""The event loop that serves guests' DNS over UDP and TCP, in any mode."""

import asyncio
import logging
import math
import socket
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

from metadata_proxy.http.tcp import reset_on_close
from metadata_proxy.model.guest import Guest
from metadata_proxy.protocols.dns import recording, tcp_server
from metadata_proxy.protocols.dns.answers import DnsAnswer
from metadata_proxy.protocols.dns.forwarding import Answerer, DeferredAnswer
from metadata_proxy.protocols.dns.limits import DnsLimits
from metadata_proxy.protocols.dns.packet import DnsQuery
from metadata_proxy.protocols.dns.udp_server import UdpServer
from metadata_proxy.runtime.socket_set import Listen, SocketSet

LOG = logging.getLogger("metadata_proxy.protocols.dns.resolver")

_ACCEPT_RETRY_SECONDS = 0.1
_DRAIN_POLL_SECONDS = 0.005
_TEND_SECONDS = 1
_LOG_SECONDS = 60


class DnsServer:
    """`guest_at` maps a query's source address to its guest.

    If the query's socket has a tag in `datagrams` or `streams`, it gets "TAG ADDRESS" instead.
    """

    def __init__(
        self, guest_at: Callable[[str], Guest | None], answerer: Answerer, limits: DnsLimits
    ) -> None:
        self._guest_at, self._answerer, self._limits = guest_at, answerer, limits
        self.recorder = recording.AnswerRecorder()
        self.datagrams, self.streams = SocketSet(), SocketSet()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._udp = UdpServer(guest_at, answerer, limits, self.recorder)
        self._connections: dict[tcp_server.DnsConnection, asyncio.Task[None]] = {}
        self._readers: dict[SocketSet, Listen] = {}
        self._stopping, self._drained = threading.Event(), threading.Event()
        self._stopped_reading = asyncio.Event()
        self._logged_at, self.last_turn_at = -math.inf, time.monotonic()

    async def serve_sets(self, others: Mapping[SocketSet, Listen]) -> None:
        """Runs until it is cancelled. The loop reads the sockets of `others` as long as its own."""
        loop = self._loop = asyncio.get_running_loop()
        loop.set_exception_handler(self._log_error)
        if not self._stopping.is_set():
            self._readers = {self.datagrams: self._udp.listen, self.streams: self._listen, **others}
            for sockets, listen in self._readers.items():
                sockets.attach(listen)
            self._tend()
            await self._stopped_reading.wait()
        while self._connections or self._udp.is_busy():
            await asyncio.sleep(_DRAIN_POLL_SECONDS)
        self.recorder.flush()
        self._drained.set()
        await loop.create_future()

    def _tend(self) -> None:
        if not self._stopping.is_set():
            asyncio.get_running_loop().call_later(_TEND_SECONDS, self._tend)
            self.last_turn_at = time.monotonic()
            self._answerer.tend()

    def stop_reading(self) -> None:
        """Leave new datagrams and connections in their sockets, for the next worker.

        Call it from another thread. It does not wait, and the sockets stay open. Every query that
        has been read is still answered, and so are further queries on accepted connections.
        """
        self._stopping.set()
        if self._loop:
            self._loop.call_soon_threadsafe(self._stop_reading)

    def drain(self, seconds: float) -> bool:
        """Stop reading, and wait up to `seconds` for open queries and connections to end.

        Call it from another thread. Return whether they have all ended.
        """
        self.stop_reading()
        return not self._loop or self._drained.wait(seconds)

    def _stop_reading(self) -> None:
        for sockets in self._readers:
            sockets.detach()
        for connection in self._connections:
            connection.close_soon()
        self._stopped_reading.set()

    def _log_error(self, _: object, context: dict[str, Any]) -> None:
        """Log at most one error a minute, so that repeating a query cannot fill the log."""
        if (now := time.monotonic()) > self._logged_at + _LOG_SECONDS:
            self._logged_at = now
            LOG.error("A DNS query failed unexpectedly", exc_info=context.get("exception"))

    def _listen(self, listener: socket.socket, tag: str) -> None:
        tcp_server.configure(listener)
        prefix = tag and f"{tag} "
        asyncio.get_running_loop().add_reader(listener.fileno(), self._accept, listener, prefix)

    def _accept(self, listener: socket.socket, prefix: str) -> None:
        try:
            accepted, peer = listener.accept()
        except BlockingIOError:  # Another worker has taken the connection.
            return
        except OSError:  # With no descriptor free, connections wait in the kernel.
            loop = asyncio.get_running_loop()
            loop.remove_reader(listener.fileno())
            loop.call_later(_ACCEPT_RETRY_SECONDS, self.streams.resume, listener)
            return
        guest = self._guest_at(prefix + peer[0])
        if guest and self._limits.connections.take(guest.port.id, 1, guest.network.id):
            self._start_connection(accepted, prefix + peer[0], guest)
            return
        if guest:
            recording.refused(guest, "dns_connections")
        reset_on_close(accepted)
        accepted.close()

    def _start_connection(self, accepted: socket.socket, peer: str, opener: Guest) -> None:
        def answer(query: DnsQuery) -> DnsAnswer | DeferredAnswer | None:
            guest = self._guest_at(peer)
            return self._answerer.answer(query, guest, over_tcp=True) if guest else None

        def close(_: object) -> None:
            accepted.close()
            self._limits.connections.release(opener.port.id)
            del self._connections[connection]

        accepted.setblocking(False)
        connection = tcp_server.DnsConnection(accepted, opener, self._limits, self.recorder, answer)
        self._connections[connection] = asyncio.create_task(connection.serve())
        self._connections[connection].add_done_callback(close)
