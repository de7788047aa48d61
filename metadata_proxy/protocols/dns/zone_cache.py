"""A bounded cache of each network's DNS names, fetched when one of its guests first asks."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

from metadata_proxy.model.port import Port
from metadata_proxy.protocols.dns import zones
from metadata_proxy.protocols.dns.zones import Zone
from metadata_proxy.runtime.upstream_health import Unavailable

LOG = logging.getLogger(__name__)

MAX_ADDRESSES = 200_000
# Encoding more for the next worker would delay the queries that this worker is answering.
MAX_EXPORTED_ADDRESSES = 20_000
FRESH_SECONDS = 60
UNUSED_SECONDS = 3600
# The minimum interval between fetches of one network, whatever is asked or changed.
REFETCH_SECONDS = 5
_SECONDS_PER_PORT = 0.01
# Only a fetch reveals a port in a new domain. So a query for any name triggers a fetch once the
# zone is this many intervals old.
_INTERVALS_IF_CHANGED, _INTERVALS_IF_UNCHANGED = 12, 120
_FETCHES_AT_ONCE = 4


class CachedZone(NamedTuple):
    """A network's zone, if it is cached, and its age.

    `is_fresh` means recent and unchanged. `is_old` means that any query should trigger a fetch,
    even one for a name that the zone is not expected to hold.
    """

    zone: Zone | None = None
    is_fresh: bool = False
    is_old: bool = True


_NO_ZONE = CachedZone()
_NO_VIEW = _NO_ZONE, -math.inf


class ZoneFetch(NamedTuple):
    """A running fetch, whose `done` never raises.

    `last_failure` is the time at which the previous fetch failed, if it did.
    """

    done: Future[None]
    started: float
    last_failure: float | None


class ZoneExport(NamedTuple):
    network_id: str
    zone: Zone
    fetched_at: float
    interval: float
    has_changed: bool


@dataclass
class _ZoneEntry:
    """One network's state. It outlives its zone, so that eviction does not reset the rate limit."""

    used_at: float
    zone: Zone | None = None
    fetch: ZoneFetch | None = None
    fetched_at: float = -math.inf
    failed_at: float | None = None
    interval: float = REFETCH_SECONDS
    next_fetch: float = -math.inf
    changes: int = 0
    changes_fetched: int = 0
    # What `cached` last returned, and until when that holds. It is read without the lock.
    view: tuple[CachedZone, float] = _NO_VIEW

    def size(self) -> int:
        return max(len(self.zone.by_address), len(self.zone.port_ids)) if self.zone else 0


class ZoneCache:
    """Thread-safe zones by network id. `fetch` lists a network's ports, and runs in a pool."""

    def __init__(
        self,
        fetch: Callable[[str], list[Port]],
        domain: str,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._fetch, self.domain, self._clock = fetch, domain, clock
        self._entries: dict[str, _ZoneEntry] = {}
        self._lock = threading.Lock()
        self._threads = ThreadPoolExecutor(_FETCHES_AT_ONCE, "zone-fetch")

    def cached(self, network_id: str) -> CachedZone:
        if not (entry := self._entries.get(network_id)):
            return _NO_ZONE
        now = entry.used_at = self._clock()
        cached, until = entry.view
        if now < until:
            return cached
        with self._lock:
            if not entry.zone:
                return _NO_ZONE
            changed = entry.changes != entry.changes_fetched
            intervals = _INTERVALS_IF_CHANGED if changed else _INTERVALS_IF_UNCHANGED
            stale_at = -math.inf if changed else entry.fetched_at + FRESH_SECONDS
            old_at = entry.fetched_at + intervals * entry.interval
            cached = CachedZone(entry.zone, now < stale_at, now > old_at)
            entry.view = cached, min((t for t in (stale_at, old_at) if t >= now), default=math.inf)
            return cached

    def refresh(self, network_id: str) -> ZoneFetch | None:
        """Return the network's running fetch, starting one if the rate limit allows."""
        with self._lock:
            now = self._clock()
            entry = self._entries.setdefault(network_id, _ZoneEntry(now))
            if not entry.fetch and now >= entry.next_fetch:
                done = self._threads.submit(self._fetch_zone, network_id, entry)
                entry.fetch = ZoneFetch(done, now, entry.failed_at)
            return entry.fetch

    def export(self) -> list[ZoneExport]:
        """List the cached zones for the next worker, the smallest first, up to a limit."""
        with self._lock:
            found, room = [], MAX_EXPORTED_ADDRESSES
            for key, each in sorted(self._entries.items(), key=lambda pair: pair[1].size()):
                if each.zone and (room := room - each.size()) >= 0:
                    changed = each.changes != each.changes_fetched
                    found.append(
                        ZoneExport(key, each.zone, each.fetched_at, each.interval, changed)
                    )
            return found

    def adopt(self, exported: Iterable[ZoneExport]) -> None:
        """Cache the previous worker's zones, at the age that they have reached."""
        with self._lock:
            for each in exported:
                entry = self._entries[each.network_id] = _ZoneEntry(self._clock(), each.zone)
                entry.fetched_at, entry.interval = each.fetched_at, each.interval
                entry.changes = int(each.has_changed)

    def _fetch_zone(self, network_id: str, entry: _ZoneEntry) -> None:
        changes, started, zone = entry.changes, self._clock(), None
        try:
            ports = [port for port in self._fetch(network_id) if port.network_id == network_id]
            zone = zones.build(_within_limit(ports), self.domain)
        except Unavailable:
            pass  # The client has logged the outage.
        except Exception as error:
            if entry.failed_at is None:
                LOG.error("The names of network %s cannot be read: %r", network_id, error)
        with self._lock:
            now = self._clock()
            entry.fetch, entry.failed_at = None, None if zone else now
            if zone:
                entry.zone, entry.fetched_at, entry.changes_fetched = zone, now, changes
                entry.interval = max(REFETCH_SECONDS, len(ports) * _SECONDS_PER_PORT)
                entry.view = _NO_VIEW
                self._trim(entry, now)
            # Wait as long as a failed call took, since it may still have loaded Neutron.
            entry.next_fetch = now + max(entry.interval, 0 if zone else now - started)

    def _trim(self, newest: _ZoneEntry, now: float) -> None:
        """Evict unused entries, then the largest zones, which protects small networks."""
        self._entries = {
            key: each
            for key, each in self._entries.items()
            if each is newest
            or each.fetch
            or now < max(each.used_at + UNUSED_SECONDS, each.next_fetch)
        }
        excess = sum(each.size() for each in self._entries.values()) - MAX_ADDRESSES
        for entry in sorted(self._entries.values(), key=_ZoneEntry.size, reverse=True):
            if excess > 0:
                excess -= entry.size()
                entry.zone, entry.view = None, _NO_VIEW

    def expire(self, network_id: str | None, port_id: str) -> None:
        """Mark a network's zone as changed. With no network id, mark those that have the port."""
        with self._lock:
            if network_id:
                affected = [entry] if (entry := self._entries.get(network_id)) else []
            else:
                # A running fetch may return the port, even if the cached zone lacks it.
                affected = [
                    each
                    for each in self._entries.values()
                    if each.fetch or (each.zone and port_id in each.zone.port_ids)
                ]
            for entry in affected:
                entry.changes += 1
                entry.view = _NO_VIEW


def _within_limit(ports: list[Port]) -> list[Port]:
    """Cut the list of ports so that one network fills at most half of the cache."""
    capacity = MAX_ADDRESSES // 2
    for count, port in enumerate(ports):
        if (capacity := capacity - max(1, len(port.fixed_ips))) < 0:
            return ports[:count]
    return ports
