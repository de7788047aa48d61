"""When to call Neutron, and for which waiting requests. No I/O, threads or clocks.

A request joins only calls that start after it arrived, so what it learns is never older than
itself. While one call is out, arrivals gather for the next: the busier, the more is shared.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

Ask = TypeVar("Ask")

MAX_BATCH = 64
MAX_IN_FLIGHT = 12
# One slow or lost call must not hold up everyone, but a slow Neutron must not be piled on either.
_FIRST_OVERLAP_SECONDS = 0.1
_LONGEST_GAP_SECONDS = 1.0
ASK_AGAIN_SECONDS = 2.0


@dataclass(frozen=True, eq=False)
class Batch(Generic[Ask]):
    asks: tuple[Ask, ...]
    began: float


class BatchScheduler(Generic[Ask]):
    """`room` says how many of the given asks, from the front, fit in one call; at least one."""

    def __init__(self, room: Callable[[Sequence[Ask]], int] = len) -> None:
        self._room = room
        self._due: dict[Ask, float] = {}  # When each open ask should next be sent.
        self._retries: dict[Ask, int] = {}  # Asks whose call failed, with their largest batch.
        self._batches: set[Batch[Ask]] = set()
        self._last_start = self._next_retry = float("-inf")
        self._failures = 0
        self._usual_seconds = 0.0  # The longest of the recent calls.

    def add(self, ask: Ask, now: float) -> None:
        self._due[ask] = now

    def remove(self, ask: Ask) -> None:
        self._due.pop(ask, None)
        self._retries.pop(ask, None)

    def next_start(self) -> float | None:
        """When `start` will have work, unless something changes first."""
        if not self._due or len(self._batches) >= MAX_IN_FLIGHT:
            return None
        first = min(map(self._when, self._due) if self._retries else self._due.values())
        awaited = sum(any(ask in self._due for ask in batch.asks) for batch in self._batches)
        # A call is not late while it takes about as long as recent ones did.
        gap = max(_gap(awaited), min(_LONGEST_GAP_SECONDS, 2 * self._usual_seconds))
        return max(first, self._last_start + gap) if awaited else first

    def start(self, now: float) -> Batch[Ask] | None:
        when = self.next_start()
        if when is None or when > now:
            return None
        ready = sorted((a for a in self._due if self._when(a) <= now), key=self._due.__getitem__)
        # Retries travel apart from new asks, in case one of them is what made the call fail.
        limit = self._retries.get(ready[0])
        alike = [ask for ask in ready if self._retries.get(ask) == limit][: limit or MAX_BATCH]
        batch = Batch(tuple(alike[: self._room(alike)]), now)
        self._due.update(dict.fromkeys(batch.asks, now + ASK_AGAIN_SECONDS))
        self._batches.add(batch)
        self._last_start = now
        return batch

    def completed(self, batch: Batch[Ask], now: float) -> None:
        self._batches.remove(batch)
        self._usual_seconds = max(now - batch.began, 0.9 * self._usual_seconds)
        self._failures, self._next_retry = 0, float("-inf")
        for ask in batch.asks:
            self.remove(ask)

    def failed(self, batch: Batch[Ask], now: float, *, split: bool = False) -> None:
        """`split` is for a failure that the questions may have caused: halves go separately."""
        self._batches.remove(batch)
        self._failures += 1
        self._next_retry = now + _gap(self._failures)
        for ask in batch.asks:
            if ask in self._due:
                self._due[ask] = now + _FIRST_OVERLAP_SECONDS
                self._retries[ask] = (len(batch.asks) + 1) // 2 if split else MAX_BATCH

    def _when(self, ask: Ask) -> float:
        return max(self._due[ask], self._next_retry) if ask in self._retries else self._due[ask]


def _gap(count: int) -> float:
    return min(_LONGEST_GAP_SECONDS, _FIRST_OVERLAP_SECONDS * 2.0 ** min(count - 1, 10))
