"""Gather what a query's answer depends on: the network's ports, or a forwarder's reply."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import Future

from dns import rdataclass

from metadata_proxy.model.guest import Guest
from metadata_proxy.model.inventory import Inventory
from metadata_proxy.monitoring import metrics
from metadata_proxy.protocols.dns import answers, forwarding, packet, zones
from metadata_proxy.protocols.dns.answer_cache import AnswerCache
from metadata_proxy.protocols.dns.answers import DnsAnswer
from metadata_proxy.protocols.dns.forwarder_pool import ForwarderPool
from metadata_proxy.protocols.dns.forwarding import DeferredAnswer
from metadata_proxy.protocols.dns.limits import Quota
from metadata_proxy.protocols.dns.packet import DnsQuery
from metadata_proxy.protocols.dns.zone_cache import FRESH_SECONDS, CachedZone, ZoneCache, ZoneFetch
from metadata_proxy.protocols.dns.zones import HOST, OUTSIDE, VACANT, Zone, ZoneMatch

# How long after a fetch has started a query still waits for it: if the query cannot be answered
# without the fetch, and if it can.
_NEEDED_SECONDS, _OPTIONAL_SECONDS = 2, 0.75
_EMPTY = Zone()


def _wait_seconds(fetch: ZoneFetch, now: float, *, needed: bool) -> float:
    if fetch.last_failure is not None and (not needed or now < fetch.last_failure + FRESH_SECONDS):
        return 0
    return fetch.started + (_NEEDED_SECONDS if needed else _OPTIONAL_SECONDS) - now


class QueryHandler:
    """Implements Answerer, from the ports on this host, the two caches or the forwarders."""

    def __init__(
        self,
        inventory: Callable[[], Inventory],
        zone_cache: ZoneCache,
        answer_cache: AnswerCache,
        forwarders: ForwarderPool,
        open_queries: Quota,
        *,
        routed_only: bool,
    ) -> None:
        self._inventory, self._zone_cache, self._forwarders = inventory, zone_cache, forwarders
        self._answer_cache = answer_cache
        self._open_queries, self._routed_only = open_queries, routed_only
        self._indexed_inventory, self._local_zones = Inventory(), dict[str, Zone]()
        self._networks: dict[str, set[str]] = {}  # By instance.
        self._fetches: dict[Future[None], asyncio.Future[None]] = {}

    def answer(
        self, query: DnsQuery, guest: Guest, *, over_tcp: bool
    ) -> DnsAnswer | DeferredAnswer:
        if query.error or query.rdclass != packet.IN or query.rdtype not in answers.PORT_TYPES:
            if code := answers.rejection(query):
                return answers.refusal(query, code)
            if query.rdclass not in (rdataclass.IN, rdataclass.ANY):
                return self._decide(query, guest, ZoneMatch(OUTSIDE), CachedZone(), over_tcp)
        match, cached = self._look_up(query, guest)
        needed = match.kind is VACANT and query.rdtype in answers.PORT_TYPES
        is_fetch_due = not cached.is_fresh if match.kind is HOST else needed or cached.is_old
        if not is_fetch_due:
            return self._decide(query, guest, match, cached, over_tcp)
        fetch, seconds = self._refresh(guest, match, cached, needed=needed)
        if not fetch or seconds <= 0:
            has_fetch_ended = self._zone_cache.cached(guest.network.id).zone is not cached.zone
            if has_fetch_ended:
                match, cached = self._look_up(query, guest)
            return self._decide(query, guest, match, cached, over_tcp)
        return self._after_fetch(query, guest, fetch, seconds, over_tcp)

    def _after_fetch(
        self, query: DnsQuery, guest: Guest, fetch: ZoneFetch, seconds: float, over_tcp: bool
    ) -> DeferredAnswer:
        async def after_fetch() -> DnsAnswer:
            await asyncio.wait([self._awaitable(fetch.done)], timeout=seconds)
            answer = self._decide(query, guest, *self._look_up(query, guest), over_tcp)
            return answer if isinstance(answer, DnsAnswer) else await answer()

        return lambda: asyncio.create_task(after_fetch())

    def _awaitable(self, done: Future[None]) -> asyncio.Future[None]:
        """Wrap each fetch only once, since a concurrent Future never drops its callbacks."""
        if done not in self._fetches:
            self._fetches[done] = asyncio.wrap_future(done)
            self._fetches[done].add_done_callback(lambda _: self._fetches.pop(done))
        return self._fetches[done]

    def _look_up(self, query: DnsQuery, guest: Guest) -> tuple[ZoneMatch, CachedZone]:
        network = guest.network
        if self._inventory() is not self._indexed_inventory:
            self.follow_inventory()
        local = self._local_zones.get(network.id) or self._build_zone(network.id)
        cached = self._zone_cache.cached(network.id)
        return zones.look_up(query.name, network.subnets, local, cached.zone or _EMPTY), cached

    def tend(self) -> None:
        self.follow_inventory()
        metrics.DNS_CACHE_BYTES.set(self._answer_cache.size())

    def follow_inventory(self) -> None:
        """Forget the networks that have left the host. Each query does that too."""
        if (inventory := self._inventory()) is self._indexed_inventory:
            return
        self._indexed_inventory, self._local_zones, self._networks = inventory, {}, {}
        for port in inventory.ports.values():
            self._networks.setdefault(port.device_id, set()).add(port.network_id)
        self._networks.pop("", None)
        self._answer_cache.keep_only({port.network_id for port in inventory.ports.values()})

    def _build_zone(self, network_id: str) -> Zone:
        ports = [p for p in self._indexed_inventory.ports.values() if p.network_id == network_id]
        zone = self._local_zones[network_id] = zones.build(ports, self._zone_cache.domain)
        return zone

    def _refresh(
        self, guest: Guest, match: ZoneMatch, cached: CachedZone, *, needed: bool
    ) -> tuple[ZoneFetch | None, float]:
        """Start a fetch if its rate limit allows. Return the fetch and how long to wait for it."""
        if not (fetch := self._zone_cache.refresh(guest.network.id)):
            return None, 0
        could_change = needed or not cached.zone or match.kind is HOST
        if match.on_this_host or not could_change:
            return fetch, 0
        # Waiting could fill a busy guest's quota of open queries, and get its next ones refused.
        if not needed and self._open_queries.is_half_used(guest.port.id):
            return fetch, 0
        return fetch, _wait_seconds(fetch, time.monotonic(), needed=needed)

    def _may_forward(self, query: DnsQuery, guest: Guest) -> bool:
        if self._routed_only:
            routed = self._inventory().routed_subnets
            if not any(each.subnet_id in routed for each in guest.port.fixed_ips):
                return False
        return bool(self._forwarders.chosen_for(query.name))

    def _has_other_resolver(self, guest: Guest) -> bool:
        """Whether the instance is on another network too, whose resolver may know the name."""
        return len(self._networks.get(guest.port.device_id, ())) > 1

    def _decide(
        self,
        query: DnsQuery,
        guest: Guest,
        match: ZoneMatch,
        cached: CachedZone,
        over_tcp: bool,
    ) -> DnsAnswer | DeferredAnswer:
        if answer := answers.from_port(query, match):
            return answer
        has_zone, may_forward = cached.zone is not None, self._may_forward(query, guest)
        if answer := answers.before_forwarding(
            query,
            match,
            has_zone=has_zone,
            may_forward=may_forward,
            has_other_resolver=not may_forward and self._has_other_resolver(guest),
        ):
            return answer
        cache, forwarders = self._answer_cache, self._forwarders
        return forwarding.answer(query, guest, match, has_zone, over_tcp, cache, forwarders)
