"""A priority queue of keys, whose jobs run in parallel but never twice at once for one key."""

import enum
import heapq
import itertools
import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from metadata_proxy.runtime import backoff
from metadata_proxy.runtime.thread_group import ThreadGroup
from metadata_proxy.runtime.upstream_health import Unavailable

LOG = logging.getLogger(__name__)

_FIRST_RETRY, _LONGEST_RETRY = 0.5, 60


class Priority(enum.IntEnum):
    CRASH = -1
    NEW_PORT = 0
    EVENT = 1
    SYNC = 2
    RETRY = 3


@dataclass
class _JobState:
    priority: Priority | None = None  # None unless a run is wanted.
    sequence: int = -1
    running_since: float | None = None
    debounce: float = 0
    not_before: float = 0
    failures: int = 0
    error: str = ""
    cause: Exception | None = None


class WorkQueue:
    """Runs `job` for each added key. A failed job is retried after a back-off.

    Retries use at most half of the threads. If the queue `debounces`, a key's runs in a burst are
    up to half a second apart. Otherwise each is followed by a pause as long as itself.
    """

    def __init__(
        self,
        name: str,
        job: Callable[[str], None],
        threads: int,
        thread_group: ThreadGroup,
        *,
        debounces: bool = True,
    ) -> None:
        self._debounces = debounces
        self._name, self._job, self._threads = name, job, threads
        self._records: dict[str, _JobState] = {}
        self._delayed: list[tuple[float, int, str]] = []
        self._due: list[tuple[Priority, int, str]] = []
        self._sequences = itertools.count()
        self._running: dict[str, Priority] = {}
        self._changed = threading.Condition()
        for _ in range(threads):
            thread_group.start(name, self._work)

    def add(self, key: str, priority: Priority) -> None:
        with self._changed:
            record = self._records.setdefault(key, _JobState())
            if record.priority is None or priority < record.priority:
                record.priority = priority
                if record.running_since is None:
                    self._enqueue(key, record, record.not_before)

    def forget(self, key: str) -> None:
        with self._changed:
            if key not in self._running and not self.is_busy(key):
                self._records.pop(key, None)

    def is_busy(self, key: str) -> bool:
        record = self._records.get(key)
        return bool(record and (record.priority is not None or record.running_since is not None))

    def error(self, key: str) -> str:
        return record.error if (record := self._records.get(key)) else ""

    def failures(self) -> dict[str, tuple[Exception, int]]:
        """Map each key whose last run failed to its error and its number of failures in a row."""
        with self._changed:
            records = self._records.items()
            return {key: (r.cause, r.failures) for key, r in records if r.failures and r.cause}

    def depth(self) -> int:
        with self._changed:
            return sum(record.priority is not None for record in self._records.values())

    def longest_run(self) -> float:
        now = time.monotonic()
        with self._changed:
            return max(
                (now - (self._records[k].running_since or now) for k in self._running), default=0
            )

    def _enqueue(self, key: str, record: _JobState, when: float) -> None:
        record.sequence = next(self._sequences)
        heapq.heappush(self._delayed, (when, record.sequence, key))
        self._changed.notify()

    def _take(self) -> str:
        while True:
            now = time.monotonic()
            while self._delayed and self._delayed[0][0] <= now:
                _, sequence, key = heapq.heappop(self._delayed)
                if (record := self._records.get(key)) and record.priority is not None:
                    is_retry = record.failures and record.priority is not Priority.CRASH
                    priority = Priority.RETRY if is_retry else record.priority
                    heapq.heappush(self._due, (priority, sequence, key))
            while self._due and self._has_capacity(self._due[0][0]):
                priority, sequence, key = heapq.heappop(self._due)
                record = self._records.get(key)
                if record and record.sequence == sequence:
                    record.priority, record.running_since = None, now
                    self._running[key] = priority
                    if self._due or self._delayed:
                        self._changed.notify()
                    return key
            self._changed.wait(self._delayed[0][0] - now if self._delayed else None)

    def _has_capacity(self, priority: Priority) -> bool:
        """Limit syncs and retries, so that threads stay free for guests that are booting."""
        background = sum(each >= Priority.SYNC for each in self._running.values())
        retrying = sum(each is Priority.RETRY for each in self._running.values())
        if priority is Priority.RETRY and retrying >= max(1, self._threads // 2):
            return False
        return priority < Priority.SYNC or background < max(1, self._threads * 3 // 4)

    def _work(self) -> None:
        while True:
            with self._changed:
                key = self._take()
            error = self._attempt(key)
            with self._changed:
                self._finish(key, error)

    def _attempt(self, key: str) -> str:
        try:
            self._job(key)
        except Exception as error:
            text = str(error) or type(error).__name__
            # An outage of Neutron or the broker has already been logged once, for all keys.
            if text != self.error(key) and type(error) is not Unavailable:
                foreseen = isinstance(error, OSError | Unavailable)
                LOG.error("Network %s: %s", key, text, exc_info=not foreseen)
            self._records[key].cause = error.with_traceback(None)
            return text
        if self.error(key):
            LOG.info("Network %s has recovered", key)
        return ""

    def _finish(self, key: str, error: str) -> None:
        record, now = self._records[key], time.monotonic()
        began = record.running_since or now
        record.debounce = backoff.debounce(record.debounce, began - record.not_before)
        if not self._debounces:
            record.debounce = min(record.debounce, now - began)
        record.not_before, record.running_since = now + record.debounce, None
        record.error, record.failures = error, record.failures + 1 if error else 0
        del self._running[key]
        if error and record.priority in (None, Priority.RETRY):
            record.priority = Priority.RETRY
            wait = backoff.back_off(record.failures, _FIRST_RETRY, _LONGEST_RETRY)
            self._enqueue(key, record, now + wait)
        elif record.priority is not None:
            self._enqueue(key, record, record.not_before)
