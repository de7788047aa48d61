"""Decide when to call Neutron, and for which waiting queries. No I/O, threads or clocks.

A query joins only calls that start after it arrived, so its answer is never older than the query.
Queries that arrive while a call is running go together in the next, so load makes batches larger.

A booting guest asks again as soon as it has its answer. So after a call, the next waits a moment
for that call's guests. Otherwise the first to return would get a call of its own, and a call costs
Neutron as much as thirty more ports in one.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

Item = TypeVar("Item")

MAX_BATCH = 64
MAX_IN_FLIGHT = 12
# A second call may start while the first is running, so that a slow call blocks no other query.
# The gap doubles with each running call, so that a slow Neutron does not get ever more calls.
_FIRST_OVERLAP_SECONDS = 0.1
_LONGEST_GAP_SECONDS = 1.0
RESEND_SECONDS = 2.0
# How long a call waits for returning guests: this long for each guest expected, up to a limit.
_GATHER_SECONDS_EACH, _LONGEST_GATHER_SECONDS = 0.001, 0.025


@dataclass(frozen=True, eq=False)
class Batch(Generic[Item]):
    items: tuple[Item, ...]
    began: float
    is_full: bool  # Whether ready items were left for a later call.


class BatchScheduler(Generic[Item]):
    """Groups items into batches. `batch_size` says how many leading items fit in one call."""

    def __init__(self, batch_size: Callable[[Sequence[Item]], int] = len) -> None:
        self._batch_size = batch_size
        self._due: dict[Item, float] = {}  # When each waiting item should next be sent.
        self._retries: dict[Item, int] = {}  # Failed items, with their batch size limit.
        self._batches: set[Batch[Item]] = set()
        self._last_start = self._next_retry = float("-inf")
        self._failures = 0
        self._usual_seconds = 0.0  # The longest of the recent calls.
        self._expected, self._completed_at = 0, float("-inf")

    def add(self, item: Item, now: float) -> None:
        self._due[item] = now

    def remove(self, item: Item) -> None:
        self._due.pop(item, None)
        self._retries.pop(item, None)

    def next_start(self) -> float | None:
        """Return when `start` will next return a batch, or None if that needs a change first."""
        if not self._due or len(self._batches) >= MAX_IN_FLIGHT:
            return None
        first = min(map(self._when, self._due) if self._retries else self._due.values())
        awaited = sum(any(item in self._due for item in batch.items) for batch in self._batches)
        if not awaited:
            return first if self._retries else self._after_gathering(first)
        # A call is not late while it takes about as long as recent ones did.
        gap = max(_gap(awaited), min(_LONGEST_GAP_SECONDS, 2 * self._usual_seconds))
        return max(first, self._last_start + gap)

    def _after_gathering(self, first: float) -> float:
        if len(self._due) >= self._expected:
            return first
        seconds = min(_LONGEST_GATHER_SECONDS, _GATHER_SECONDS_EACH * self._expected)
        return max(first, self._completed_at) + seconds

    def start(self, now: float) -> Batch[Item] | None:
        when = self.next_start()
        if when is None or when > now:
            return None
        ready = sorted((a for a in self._due if self._when(a) <= now), key=self._due.__getitem__)
        # Retries are not batched with new items, in case one of them made the call fail.
        limit = self._retries.get(ready[0])
        alike = [item for item in ready if self._retries.get(item) == limit][: limit or MAX_BATCH]
        size = self._batch_size(alike)
        batch = Batch(tuple(alike[:size]), now, is_full=size < len(ready))
        self._due.update(dict.fromkeys(batch.items, now + RESEND_SECONDS))
        self._batches.add(batch)
        self._last_start = now
        return batch

    def completed(self, batch: Batch[Item], now: float) -> None:
        self._batches.remove(batch)
        self._usual_seconds = max(now - batch.began, 0.9 * self._usual_seconds)
        self._failures, self._next_retry = 0, float("-inf")
        self._expected = 0 if batch.is_full else min(len(self._due), MAX_BATCH)
        self._completed_at = now
        for item in batch.items:
            self.remove(item)

    def failed(self, batch: Batch[Item], now: float, *, split: bool = False) -> None:
        """Schedule retries. With `split` they go in two halves, to isolate an item that fails."""
        self._batches.remove(batch)
        self._failures += 1
        self._next_retry = now + _gap(self._failures)
        for item in batch.items:
            if item in self._due:
                self._due[item] = now + _FIRST_OVERLAP_SECONDS
                self._retries[item] = (len(batch.items) + 1) // 2 if split else MAX_BATCH

    def _when(self, item: Item) -> float:
        return max(self._due[item], self._next_retry) if item in self._retries else self._due[item]


def _gap(count: int) -> float:
    return min(_LONGEST_GAP_SECONDS, _FIRST_OVERLAP_SECONDS * 2.0 ** min(count - 1, 10))
