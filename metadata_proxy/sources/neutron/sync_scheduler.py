"""When to ask Neutron. One fetch is out at a time, and thousands of hosts do not ask together."""

import logging
import math
import random
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from metadata_proxy.monitoring import metrics
from metadata_proxy.runtime import backoff
from metadata_proxy.runtime.upstream_health import Unavailable

LOG = logging.getLogger(__name__)

# How long an answer waits for a fetch that is due, before it goes out from what we have.
PATIENCE_SECONDS = 1
# The guests together, and each project after its burst, cause one sync in this time.
CAUSE_SECONDS = 5
PROJECT_BURST = 10

_GUESTS = "guests"
_LONGEST_RETRY = 120
_FAILURES_UNTIL_UNREADY = 3
# A sync makes at most five calls, so one that lasts as long as six is stuck.
_OVERDUE_CALLS = 6
# Heartbeats can also be missing because the reporter is, so syncs must not wait for ever.
_MOST_INTERVALS = 4


@dataclass(frozen=True)
class SyncTiming:
    call: float
    longest_call: float
    retry: float
    interval: float
    spread: float
    heartbeat: float


def should_put_off(timing: SyncTiming, since_heartbeat: float, since_sync: float) -> bool:
    """For a sync that nothing asked for. Those made in an outage would all arrive at its end."""
    is_away = 1.1 * timing.heartbeat + 1 < since_heartbeat < math.inf
    return is_away and since_sync < _MOST_INTERVALS * timing.interval


class TokenBuckets:
    """One bucket for each cause, which gains a token every CAUSE_SECONDS. No clocks."""

    def __init__(self, burst: int) -> None:
        self._depth = burst * CAUSE_SECONDS
        self._full_at: dict[str, float] = {}

    def available_at(self, cause: str) -> float:
        return self._full_at.get(cause, -math.inf) - self._depth + CAUSE_SECONDS

    def take(self, causes: Iterable[str], now: float) -> None:
        """A sync that came early for another cause leaves no debt."""
        self._full_at = {cause: at for cause, at in self._full_at.items() if at > now}
        for cause in causes:
            full_at = self._full_at.get(cause, now) + CAUSE_SECONDS
            self._full_at[cause] = min(full_at, now + self._depth)


class SyncScheduler:
    """`fetch(timeout)` applies what it gets. While a tap still waits for its port, it returns the
    seconds after which to look again.

    `is_outdated` says that Neutron has told of a change which has not been fetched yet.
    """

    def __init__(self, fetch: Callable[[float], float | None], timing: SyncTiming) -> None:
        self._fetch, self._timing = fetch, timing
        self._changed = threading.Condition()
        self._due = time.monotonic() + random.uniform(0, timing.spread)
        self._rested = self._backed_off = self._rest = 0.0
        self._failures = 0
        self._asked_at = self._asked_in_flight = self._overdue_at = math.inf
        self._is_routine = self._looks_again = False
        self._delay: float | None = None
        self._projects, self._guests = TokenBuckets(PROJECT_BURST), TokenBuckets(1)
        self._asking_projects: set[str] = set()
        self._guest_asks = self.is_outdated = False
        self.fetched_at = self.heartbeat_at = -math.inf
        self.error = ""

    def request_urgent(self) -> None:
        """A tap is new, or an operator asks. In an outage this shortens the wait."""
        with self._changed:
            self._want(time.monotonic(), back_off=False)

    def request(self, project: str = "") -> None:
        """One of our own ports has changed. In an outage this waits its turn."""
        with self._changed:
            self._asking_projects.add(project)
            self._want(self._projects.available_at(project))

    def for_guest(self) -> None:
        """A guest's request could use fresher data."""
        with self._changed:
            if not self.is_pending():
                self._guest_asks = True
                self._want(self._guests.available_at(_GUESTS))

    def request_jittered(self) -> None:
        """Something happened that all other hosts have seen too."""
        with self._changed:
            self._spread(time.monotonic())

    def shared_change(self, project: str = "") -> None:
        """Something has changed that other hosts' guests depend on too."""
        with self._changed:
            self._asking_projects.add(project)
            self.is_outdated = True
            self._spread(max(time.monotonic(), self._projects.available_at(project)))

    def _spread(self, earliest: float) -> None:
        # The earliest of many draws would be at once, on every host.
        if self._delay is None:
            self._delay = random.uniform(0, self._timing.spread)
        self._due = min(self._due, max(earliest + self._delay, self._backed_off))
        self._is_routine = False
        self._changed.notify()

    def _want(self, earliest: float, *, back_off: bool = True) -> None:
        self._asked_at = min(self._asked_at, max(time.monotonic(), earliest))
        self._due = min(self._due, max(earliest, self._backed_off if back_off else 0))
        self._is_routine = False
        self._changed.notify()

    def is_pending(self) -> bool:
        return min(self._asked_at, self._asked_in_flight) < math.inf

    def worth_waiting(self) -> bool:
        """Whether news is on its way, and is neither late nor held back by a limit."""
        now, times = time.monotonic(), (self._asked_at, self._asked_in_flight)
        return not self._failures and any(at <= now < at + PATIENCE_SECONDS for at in times)

    def problem(self) -> str | None:
        """Why new guests and changes do not reach this host, once that is more than a blip."""
        if self._failures >= _FAILURES_UNTIL_UNREADY:
            return f"the last {self._failures} syncs failed: {self.error}"
        return "a sync is overdue: it never ended" if time.monotonic() > self._overdue_at else None

    def run(self) -> None:
        while True:
            with self._changed:
                while (wait := self._seconds_to_wait()) > 0:
                    self._changed.wait(wait)
                began = self._begin()
            pause = self._attempt(began)
            with self._changed:
                now, self._rest = (
                    time.monotonic(),
                    backoff.debounce(self._rest, began - self._rested),
                )
                self._rested = now + (self._timing.retry / 2 if self._failures else self._rest)
                self._backed_off = now + pause if self._failures else 0
                has_cause = self._due < math.inf or self._failures or self._looks_again
                self._is_routine = not has_cause
                self._due = max(min(self._due, now + pause), self._backed_off)
                self._asked_in_flight = self._overdue_at = math.inf

    def _begin(self) -> float:
        now = time.monotonic()
        self._projects.take(self._asking_projects, now)
        self._guests.take([_GUESTS] * self._guest_asks, now)
        self._asking_projects.clear()
        self._guest_asks = self.is_outdated = False
        self._delay = None
        self._asked_in_flight = self._asked_at
        self._due = self._asked_at = math.inf
        return now

    def _seconds_to_wait(self) -> float:
        now = time.monotonic()
        ages = now - self.heartbeat_at, now - self.fetched_at
        if self._is_routine and self._due <= now and should_put_off(self._timing, *ages):
            self._due = now + self._timing.interval * random.uniform(0.5, 1)
        return max(self._due, self._rested) - now

    def _attempt(self, began: float) -> float:
        """Returns the seconds until the next."""
        timing = self._timing
        seconds = backoff.call_timeout(self._failures, timing.call, timing.longest_call)
        self._overdue_at = began + _OVERDUE_CALLS * seconds
        try:
            look_again = self._fetch(seconds)
        except Unavailable as error:
            metrics.SYNCS.add("failed")
            if not self._failures:
                LOG.warning("The sync failed, so guests get what was last known: %s", error)
            self._failures, self.error = self._failures + 1, str(error)
            return backoff.back_off(self._failures, timing.retry, _LONGEST_RETRY)
        metrics.SYNCS.add("done")
        self._failures, self.error, self.fetched_at = 0, "", began
        self._looks_again = look_again is not None
        usual = timing.interval * random.uniform(0.75, 1.25)
        return usual if look_again is None else min(usual, look_again)
