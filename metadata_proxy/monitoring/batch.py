"""Collect events on a hot path, and record them together a moment later.

Recording one request in shared memory takes a quarter as long as answering it. Appending it to a
list takes almost no time, and a batch needs only one record for each of its guests.
"""

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

Event = TypeVar("Event")

# The thread that appends events must flush them within this time.
FLUSH_SECONDS = 0.1


class EventBatch(Generic[Event]):
    """One thread appends to `events`. Any thread may flush them, in order, to `record`."""

    def __init__(self, record: Callable[[list[Event]], None]) -> None:
        self.events: list[Event] = []
        self._record, self._lock = record, threading.Lock()

    def flush(self) -> None:
        with self._lock:
            if taken := self.events[:]:
                del self.events[: len(taken)]
                self._record(taken)
