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
class Flight(Generic[Ask]):
    asks: tuple[Ask, ...]


class Schedule(Generic[Ask]):
    """`room` says how many of the given asks, from the front, fit in one call; at least one."""

    def __init__(self, room: Callable[[Sequence[Ask]], int] = len) -> None:
        self._room = room
        self._due: dict[Ask, float] = {}  # When each open ask should next be sent.
        self._flights: set[Flight[Ask]] = set()
        self._last_start = self._paused_until = float("-inf")
        self._failures = 0

    def add(self, ask: Ask, now: float) -> None:
        self._due[ask] = now

    def remove(self, ask: Ask) -> None:
        self._due.pop(ask, None)

    def next_start(self) -> float | None:
        """When `start` will have work, unless something changes first."""
        if not self._due or len(self._flights) >= MAX_IN_FLIGHT:
            return None
        overlap = self._last_start + _gap(len(self._flights)) if self._flights else float("-inf")
        return max(min(self._due.values()), overlap, self._paused_until)

    def start(self, now: float) -> Flight[Ask] | None:
        when = self.next_start()
        if when is None or when > now:
            return None
        ready = sorted((a for a, due in self._due.items() if due <= now), key=self._due.__getitem__)
        asks = ready[: self._room(ready[:MAX_BATCH])]
        self._due.update(dict.fromkeys(asks, now + ASK_AGAIN_SECONDS))
        flight = Flight(tuple(asks))
        self._flights.add(flight)
        self._last_start = now
        return flight

    def landed(self, flight: Flight[Ask]) -> None:
        self._flights.remove(flight)
        self._failures, self._paused_until = 0, float("-inf")
        for ask in flight.asks:
            self.remove(ask)

    def failed(self, flight: Flight[Ask], now: float) -> None:
        self._flights.remove(flight)
        self._failures += 1
        self._paused_until = now + _gap(self._failures)
        self._due.update({ask: min(self._due[ask], now) for ask in flight.asks if ask in self._due})


def _gap(count: int) -> float:
    return min(_LONGEST_GAP_SECONDS, _FIRST_OVERLAP_SECONDS * 2.0 ** min(count - 1, 10))
