"""Host mode's resolver: a DNS server with one set of forwarders, and names fetched on demand."""

import asyncio
import resource
import socket
from collections.abc import Callable, Sequence

from metadata_proxy.model.guest import Guest
from metadata_proxy.model.inventory import Inventory
from metadata_proxy.protocols.dns.answer_cache import AnswerCache
from metadata_proxy.protocols.dns.forwarder_check import CHECK_SECONDS
from metadata_proxy.protocols.dns.forwarder_pool import ForwarderPool
from metadata_proxy.protocols.dns.limits import DnsLimits
from metadata_proxy.protocols.dns.query_handler import QueryHandler
from metadata_proxy.protocols.dns.server import DnsServer
from metadata_proxy.protocols.dns.settings import DnsSettings
from metadata_proxy.protocols.dns.zone_cache import ZoneCache


class Resolver(DnsServer):
    """`guest_at` gets the private address which the tap's nftables rules have put in a query."""

    def __init__(
        self,
        guest_at: Callable[[str], Guest | None],
        inventory: Callable[[], Inventory],
        zone_cache: ZoneCache,
        settings: DnsSettings,
    ) -> None:
        limits = DnsLimits(settings, resource.getrlimit(resource.RLIMIT_NOFILE)[0])
        forwarders = ForwarderPool(settings.forwarders, limits.upstream_connections)
        self._check = forwarders.check
        query_handler = QueryHandler(
            inventory,
            zone_cache,
            AnswerCache(settings.cache_bytes),
            forwarders,
            limits.open_queries,
            routed_only=settings.routed_only,
        )
        super().__init__(guest_at, query_handler, limits)

    def run(self, datagrams: Sequence[socket.socket], streams: Sequence[socket.socket]) -> None:
        asyncio.run(self.serve(datagrams, streams))

    async def serve(
        self, datagrams: Sequence[socket.socket], streams: Sequence[socket.socket]
    ) -> None:
        """Runs until it is cancelled."""
        for sockets, given in (self.datagrams, datagrams), (self.streams, streams):
            for each in given:
                sockets.add(each, "")
        await self.serve_sets({})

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
