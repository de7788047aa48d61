"""Many deadlines on one timer of the event loop.

Nearly every deadline is cleared long before it is due. Here that costs two operations on a dict,
where a timer of its own would stay in the loop's heap even after it was cancelled.
"""

import asyncio
import math
import time
from typing import Protocol

# The deadlines are scanned at most this often, so a deadline may be noticed this late.
_GRAIN_SECONDS = 0.02


class Timed(Protocol):
    def on_deadline(self) -> None: ...


class Deadlines:
    """One deadline for each item, as a time.monotonic(). Use it only on a running event loop."""

    def __init__(self) -> None:
        self._due: dict[Timed, float] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._scan_at, self._scanned_at = math.inf, -math.inf

    def set(self, item: Timed, when: float) -> None:
        self._due[item] = when
        if when < self._scan_at:
            self._schedule(when)

    def clear(self, item: Timed) -> None:
        self._due.pop(item, None)

    def _schedule(self, when: float) -> None:
        if (when := max(when, self._scanned_at + _GRAIN_SECONDS)) < self._scan_at:
            if self._timer:
                self._timer.cancel()
            self._scan_at = when
            self._timer = asyncio.get_running_loop().call_later(when - time.monotonic(), self._scan)

    def _scan(self) -> None:
        now = self._scanned_at = time.monotonic()
        self._timer, self._scan_at = None, math.inf
        try:
            for item in [item for item, when in self._due.items() if when <= now]:
                if self._due.get(item, math.inf) <= now:  # An earlier item may have changed it.
                    del self._due[item]
                    item.on_deadline()
        finally:
            if self._due:
                self._schedule(min(self._due.values()))
