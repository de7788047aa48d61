"""The DNS names of this host's networks, fetched when a guest first asks, in a bounded cache."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

from metadata_proxy.dhcp import policy
from metadata_proxy.dhcp.model import Port

MAX_NETWORKS = 256
MAX_PORTS = 50_000
FRESH_SECONDS = 60
# No guest, and no stream of changes, makes us fetch a network more often than this.
REFETCH_SECONDS = 5
_SECONDS_PER_PORT = 0.01
_FETCHES_AT_ONCE = 2


@dataclass(frozen=True)
class Zone:
    """Names are in lower case, and end in a dot."""

    addresses: dict[str, list[str]]
    names: dict[str, str]
    port_ids: frozenset[str]


def absolute(name: str) -> str:
    return f"{name.removesuffix('.').lower()}."


def zone(ports: Iterable[Port], domain: str) -> Zone:
    addresses: dict[str, list[str]] = {}
    names, port_ids = {}, set()
    for port in ports:
        port_ids.add(port.id)
        for name in policy.names(port, domain):
            names[name.address] = absolute(name.fqdn)
            for each in {absolute(name.fqdn), absolute(name.hostname)}:
                addresses.setdefault(each, []).append(name.address)
    return Zone(addresses, names, frozenset(port_ids))


@dataclass
class _Entry:
    zone: Zone | None = None
    good_until: float = 0
    next_fetch: float = 0
    changes: int = 0
    fetch: Future[None] = field(default_factory=Future)


class Names:
    def __init__(self, fetch: Callable[[str], list[Port]], domain: str) -> None:
        self._fetch, self._domain = fetch, domain
        self._entries: OrderedDict[str, _Entry] = OrderedDict()
        self._lock = threading.Lock()
        self._threads = ThreadPoolExecutor(_FETCHES_AT_ONCE, "names")

    def held(self, network_id: str) -> tuple[Zone | None, bool]:
        """What we have, and whether it is fresh."""
        with self._lock:
            if not (entry := self._entries.get(network_id)):
                return None, False
            self._entries.move_to_end(network_id)
            return entry.zone, time.monotonic() < entry.good_until

    def refresh(self, network_id: str) -> Future[None]:
        """The fetch to wait for. It is an earlier one if another is not yet allowed."""
        with self._lock:
            is_new = network_id not in self._entries
            entry = self._entries.setdefault(network_id, _Entry())
            if is_new or (entry.fetch.done() and time.monotonic() >= entry.next_fetch):
                entry.fetch = self._threads.submit(self._fill, network_id, entry)
            self._trim()
            return entry.fetch

    def _fill(self, network_id: str, entry: _Entry) -> None:
        changes = entry.changes
        try:
            ports = [port for port in self._fetch(network_id) if port.network_id == network_id]
            entry.zone = zone(ports[:MAX_PORTS], self._domain)
            entry.good_until = time.monotonic() + FRESH_SECONDS * (changes == entry.changes)
        finally:
            size = len(entry.zone.port_ids) if entry.zone else 0
            entry.next_fetch = time.monotonic() + max(REFETCH_SECONDS, size * _SECONDS_PER_PORT)
            with self._lock:
                self._trim()

    def _trim(self) -> None:
        def ports() -> int:
            return sum(len(e.zone.port_ids) for e in self._entries.values() if e.zone)

        while len(self._entries) > MAX_NETWORKS or (len(self._entries) > 1 and ports() > MAX_PORTS):
            self._entries.popitem(last=False)

    def expire(self, network_id: str | None, port_id: str) -> None:
        with self._lock:
            if network_id:
                hit = [entry] if (entry := self._entries.get(network_id)) else []
            else:
                hit = [e for e in self._entries.values() if e.zone and port_id in e.zone.port_ids]
            for entry in hit:
                entry.good_until, entry.changes = 0, entry.changes + 1
