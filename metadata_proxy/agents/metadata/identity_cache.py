"""Identities that may be a few seconds old, for operators who choose that. No I/O or clocks.

An entry is good for `lifetime` from when its lookup began, and only while nothing that it rests on
has been heard to change since then. So a reply that a change overtook is never used.
"""

import math
import threading
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from metadata_proxy.sources.neutron.fanout import DATA

Value = TypeVar("Value")

MAX_ENTRIES = 20_000


@dataclass(frozen=True, slots=True)
class _CacheEntry(Generic[Value]):
    value: Value
    began: float
    depends_on: tuple[str, ...]


class IdentityCache(Generic[Value]):
    """It holds nothing until the first `flush`, which marks the start of listening for changes."""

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


def touched_by(kind: str, data: Mapping[str, Any]) -> list[str]:
    """The ids, addresses and MACs that a pushed object concerns. A deleted one has only its id."""
    if kind != "Port":
        return [data["id"]]
    addresses = [each[DATA]["ip_address"] for each in data.get("fixed_ips") or ()]
    named = data["id"], data.get("device_id"), (data.get("mac_address") or "").lower()
    return [each for each in (*named, *addresses) if each]
