"""The resolver's event loop, which serves guests' UDP and TCP sockets."""

import asyncio
import logging
import math
import resource
import socket
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from metadata_proxy.http.tcp import reset_on_close
from metadata_proxy.model.guest import Guest
from metadata_proxy.model.inventory import Inventory
from metadata_proxy.monitoring import metrics
from metadata_proxy.protocols.dns import recording, tcp_server
from metadata_proxy.protocols.dns.answer_cache import AnswerCache
from metadata_proxy.protocols.dns.answers import DnsAnswer
from metadata_proxy.protocols.dns.forwarder_check import CHECK_SECONDS
from metadata_proxy.protocols.dns.forwarder_pool import ForwarderPool
from metadata_proxy.protocols.dns.limits import DnsLimits
from metadata_proxy.protocols.dns.packet import DnsQuery
from metadata_proxy.protocols.dns.query_handler import DeferredAnswer, QueryHandler
from metadata_proxy.protocols.dns.settings import DnsSettings
from metadata_proxy.protocols.dns.udp_server import UdpServer
from metadata_proxy.protocols.dns.zone_cache import ZoneCache

LOG = logging.getLogger(__name__)

_ACCEPT_RETRY_SECONDS = 0.1
_DRAIN_POLL_SECONDS = 0.005
_CACHE_SECONDS = 5
_LOG_SECONDS = 60


class Resolver:
    """Serves DNS to all guests. `guest_at` maps a query's source address to its guest.

    In host mode that is the private address which the tap's nftables rules have put in.
    """

    def __init__(
        self,
        guest_at: Callable[[str], Guest | None],
        inventory: Callable[[], Inventory],
        zone_cache: ZoneCache,
        settings: DnsSettings,
    ) -> None:
        self._guest_at, self.recorder = guest_at, recording.AnswerRecorder()
        self._limits = DnsLimits(settings, resource.getrlimit(resource.RLIMIT_NOFILE)[0])
        forwarders = ForwarderPool(settings.forwarders, self._limits.upstream_connections)
        self._check, self._answer_cache = forwarders.check, AnswerCache(settings.cache_bytes)
        self._loop: asyncio.AbstractEventLoop | None = None
        self._query_handler = QueryHandler(
            inventory,
            zone_cache,
            self._answer_cache,
            forwarders,
            self._limits.open_queries,
            routed_only=settings.routed_only,
        )
        self._udp = UdpServer(guest_at, self._query_handler, self._limits, self.recorder)
        self._connections: dict[tcp_server.DnsConnection, asyncio.Task[None]] = {}
        self._listeners: list[socket.socket] = []
        self._stopping, self._drained = threading.Event(), threading.Event()
        self._stopped_reading = asyncio.Event()
        self._logged_at = -math.inf

    def run(self, datagrams: Sequence[socket.socket], streams: Sequence[socket.socket]) -> None:
        asyncio.run(self.serve(datagrams, streams))

    async def serve(
        self, datagrams: Sequence[socket.socket], streams: Sequence[socket.socket]
    ) -> None:
        """Runs until it is cancelled."""
        loop = self._loop = asyncio.get_running_loop()
        loop.set_exception_handler(self._log_error)
        if not self._stopping.is_set():
            self._listeners = [*datagrams, *streams]
            for each in datagrams:
                self._udp.listen(each)
            for each in streams:
                tcp_server.configure(each)
                self._listen(each)
            self._tend_cache()
            await self._stopped_reading.wait()
        while self._connections or self._udp.is_busy():
            await asyncio.sleep(_DRAIN_POLL_SECONDS)
        self.recorder.flush()
        self._drained.set()
        await loop.create_future()

    def _tend_cache(self) -> None:
        """Publish the cache's size, and free the answers of networks that have left the host."""
        if not self._stopping.is_set():
            asyncio.get_running_loop().call_later(_CACHE_SECONDS, self._tend_cache)
            self._query_handler.follow_inventory()
            metrics.DNS_CACHE_BYTES.set(self._answer_cache.size())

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
        while self._listeners:
            asyncio.get_running_loop().remove_reader(self._listeners.pop().fileno())
        for connection in self._connections:
            connection.close_soon()
        self._stopped_reading.set()

    def problems(self) -> dict[str, str]:
        """Say why guests cannot resolve outside names, if so. Call it from another thread."""
        if not self._loop:
            return {}
        checking = asyncio.run_coroutine_threadsafe(self._check.problem(), self._loop)
        try:
            problem = checking.result(2 * CHECK_SECONDS + 1)
        except TimeoutError:
            checking.cancel()
            problem = "the resolver's thread does not respond"
        return {"dns": problem} if problem else {}

    def _log_error(self, _: object, context: dict[str, Any]) -> None:
        """Log at most one error a minute, so that repeating a query cannot fill the log."""
        if (now := time.monotonic()) > self._logged_at + _LOG_SECONDS:
            self._logged_at = now
            LOG.error("A DNS query failed unexpectedly", exc_info=context.get("exception"))

    def _listen(self, listener: socket.socket) -> None:
        if listener in self._listeners:
            asyncio.get_running_loop().add_reader(listener.fileno(), self._accept, listener)

    def _accept(self, listener: socket.socket) -> None:
        try:
            accepted, peer = listener.accept()
        except BlockingIOError:  # Another worker has taken the connection.
            return
        except OSError:  # With no descriptor free, connections wait in the kernel.
            loop = asyncio.get_running_loop()
            loop.remove_reader(listener.fileno())
            loop.call_later(_ACCEPT_RETRY_SECONDS, self._listen, listener)
            return
        guest = self._guest_at(peer[0])
        if guest and self._limits.connections.take(guest.port.id):
            self._start_connection(accepted, peer[0], guest)
            return
        if guest:
            recording.refused(guest, "dns_connections")
        reset_on_close(accepted)
        accepted.close()

    def _start_connection(self, accepted: socket.socket, peer: str, opener: Guest) -> None:
        def answer(query: DnsQuery) -> DnsAnswer | DeferredAnswer | None:
            guest = self._guest_at(peer)
            return self._query_handler.answer(query, guest, over_tcp=True) if guest else None

        def close(_: object) -> None:
            accepted.close()
            self._limits.connections.release(opener.port.id)
            del self._connections[connection]

        accepted.setblocking(False)
        connection = tcp_server.DnsConnection(accepted, opener, self._limits, self.recorder, answer)
        self._connections[connection] = asyncio.create_task(connection.serve())
        self._connections[connection].add_done_callback(close)
