"""The store behind `identity_cache_seconds`. No I/O or clocks.

An entry is valid for `lifetime` seconds from the start of its lookup. It becomes invalid when any
object that it depends on changes after that start, even if the lookup was still running then.
"""

import math
import threading
from collections import OrderedDict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

from metadata_proxy.sources.neutron.parsing import FanoutEvent

Value = TypeVar("Value")

MAX_ENTRIES = 20_000


@dataclass(frozen=True, slots=True)
class _CacheEntry(Generic[Value]):
    value: Value
    began: float
    depends_on: tuple[str, ...]


class IdentityCache(Generic[Value]):
    """Returns nothing before the first `flush`, which is called once changes are being heard."""

    def __init__(self, lifetime: float) -> None:
        self._lifetime = lifetime
        self._entries: OrderedDict[Hashable, _CacheEntry[Value]] = OrderedDict()
        self._changes: OrderedDict[str, float] = OrderedDict()
        self._flushed = math.inf
        self._lock = threading.Lock()

    def get(self, key: Hashable, now: float) -> Value | None:
        entry = self._entries.get(key)
        if not entry or not self._flushed < entry.began <= now < entry.began + self._lifetime:
            return None
        if any(self._changes.get(each, -math.inf) >= entry.began for each in entry.depends_on):
            return None
        return entry.value

    def put(self, key: Hashable, value: Value, began: float, depends_on: Iterable[str]) -> None:
        with self._lock:
            self._entries[key] = _CacheEntry(value, began, tuple(depends_on))
            self._entries.move_to_end(key)
            if len(self._entries) > MAX_ENTRIES:
                self._entries.popitem(last=False)

    def changed(self, things: Iterable[str], now: float) -> None:
        with self._lock:
            for each in things:
                self._changes[each] = now
                self._changes.move_to_end(each)
            while self._changes:
                oldest, when = next(iter(self._changes.items()))
                if when > now - self._lifetime:
                    if len(self._changes) <= MAX_ENTRIES:
                        break
                    self._flushed = max(self._flushed, when)
                del self._changes[oldest]

    def flush(self, now: float) -> None:
        self._flushed = now


def touched_by(event: FanoutEvent) -> list[str]:
    """Return the ids, addresses and MAC whose cached identities the event makes invalid."""
    return [each for each in (event.id, event.device_id, event.mac, *event.addresses) if each]
