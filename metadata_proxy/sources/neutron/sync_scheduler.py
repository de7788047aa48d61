"""Decide when a host syncs. One sync runs at a time, and thousands of hosts do not sync at once."""

import logging
import math
import random
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass

from metadata_proxy.model.inventory import Inventory
from metadata_proxy.model.port_source import PATIENCE_SECONDS
from metadata_proxy.monitoring import metrics
from metadata_proxy.runtime import backoff, futures
from metadata_proxy.runtime.upstream_health import Unavailable

LOG = logging.getLogger(__name__)

# All guests together may cause one sync in this time. So may each project, after its burst.
TOKEN_SECONDS = 5
PROJECT_BURST = 10

_GUESTS = "guests"
_LONGEST_RETRY = 120
_FAILURES_UNTIL_UNREADY = 3
# A sync makes at most five calls, so one that lasts as long as six is stuck.
_OVERDUE_CALLS = 6
# Missing heartbeats may only mean that the reporter is down, so postponing has a limit.
_MOST_INTERVALS = 4
# A call stays in Neutron's queue until its timeout. So that an outage leaves few there, a periodic
# sync first tries with this timeout, or with four times the length of the last sync.
BRIEF_SECONDS = 5


# Runs one sync with a timeout. Returns its result, and the seconds until an early next sync.
Fetch = Callable[[float], tuple[Inventory, float | None]]


@dataclass(frozen=True)
class SyncTiming:
    """The options that time syncs, in seconds. `spread` is the range of a random delay."""

    call: float
    longest_call: float
    retry: float
    interval: float
    spread: float
    heartbeat: float


def should_postpone(timing: SyncTiming, since_heartbeat: float, since_sync: float) -> bool:
    """Return whether a periodic sync should wait, because heartbeats show that Neutron is down.

    Calls that are made during an outage stay queued, and would all reach Neutron when it returns.
    """
    is_away = 1.1 * timing.heartbeat + 1 < since_heartbeat < math.inf
    return is_away and since_sync < _MOST_INTERVALS * timing.interval


class TokenBuckets:
    """A token bucket for each cause of syncs, which gains a token every TOKEN_SECONDS."""

    def __init__(self, burst: int) -> None:
        self._depth = burst * TOKEN_SECONDS
        self._full_at: dict[str, float] = {}

    def available_at(self, cause: str) -> float:
        return self._full_at.get(cause, -math.inf) - self._depth + TOKEN_SECONDS

    def take(self, causes: Iterable[str], now: float) -> None:
        """Take a token for each cause. An empty bucket stays empty; it does not go into debt."""
        self._full_at = {cause: at for cause, at in self._full_at.items() if at > now}
        for cause in causes:
            full_at = self._full_at.get(cause, now) + TOKEN_SECONDS
            self._full_at[cause] = min(full_at, now + self._depth)


class SyncScheduler:
    """Runs syncs periodically and on request, with back-off, jitter and a limit for each cause.

    `is_outdated` is true from a shared change until the start of the sync that will read it.
    """

    def __init__(self, fetch: Fetch, timing: SyncTiming) -> None:
        self._fetch, self._timing = fetch, timing
        self._changed = threading.Condition()
        self._due = time.monotonic() + random.uniform(0, timing.spread)
        self._not_before = self._back_off_until = self._debounce = 0.0
        self._failures = 0
        self._requested_at = self._running_requested_at = self._overdue_at = math.inf
        self._is_routine = self._awaits_port = False
        self._delay: float | None = None
        self._brief_timeout = self._running_timeout = math.inf
        self._projects, self._guests = TokenBuckets(PROJECT_BURST), TokenBuckets(1)
        self._asking_projects: set[str] = set()
        self._guest_asks = self.is_outdated = False
        self.fetched_at = self.heartbeat_at = -math.inf
        self.error = ""
        self._next_result: Future[Inventory] = futures.uncancellable()

    def request_urgent(self) -> Future[Inventory]:
        """Request a sync for a new tap or for `resync`, skipping the failure back-off."""
        with self._changed:
            self._request_at(time.monotonic(), back_off=False)
            return self._next_result

    def request(self, project: str = "") -> None:
        """Request a sync for a change to one of this host's ports, within its project's limit."""
        with self._changed:
            self._asking_projects.add(project)
            self._request_at(self._projects.available_at(project))

    def request_for_guest(self) -> None:
        """Request a sync for a guest's request, within the limit that all guests share."""
        with self._changed:
            if not self.is_pending():
                self.request_for_found_change()

    def request_for_found_change(self) -> None:
        """Like `request_for_guest`, but a running sync does not count: it may miss the change."""
        with self._changed:
            self._guest_asks = True
            self._request_at(self._guests.available_at(_GUESTS))

    def request_jittered(self) -> None:
        """Request a sync after a random delay, for an event that every host sees at once."""
        with self._changed:
            self._spread(time.monotonic())

    def request_for_shared_change(self, project: str = "") -> None:
        """Like `request_jittered`, for a change to a network or subnet that many hosts use."""
        with self._changed:
            self._asking_projects.add(project)
            self.is_outdated = True
            self._spread(max(time.monotonic(), self._projects.available_at(project)))

    def _spread(self, earliest: float) -> None:
        # One delay is drawn per sync: the shortest of many would be near zero on every host.
        if self._delay is None:
            self._delay = random.uniform(0, self._timing.spread)
        self._due = min(self._due, max(earliest + self._delay, self._back_off_until))
        self._is_routine = False
        self._changed.notify()

    def _request_at(self, earliest: float, *, back_off: bool = True) -> None:
        self._requested_at = min(self._requested_at, max(time.monotonic(), earliest))
        self._due = min(self._due, max(earliest, self._back_off_until if back_off else 0))
        self._is_routine = False
        self._changed.notify()

    def is_pending(self) -> bool:
        return min(self._requested_at, self._running_requested_at) < math.inf

    def is_about_to_finish(self) -> bool:
        """Return whether a requested sync is running or due, and has not already taken long."""
        now, times = time.monotonic(), (self._requested_at, self._running_requested_at)
        return not self._failures and any(at <= now < at + PATIENCE_SECONDS for at in times)

    def outage(self) -> str | None:
        """Return why changes do not reach this host, if syncs keep failing or one is stuck."""
        if self._failures >= _FAILURES_UNTIL_UNREADY:
            return f"the last {self._failures} syncs failed: {self.error}"
        return "a sync is overdue: it never ended" if time.monotonic() > self._overdue_at else None

    def run(self) -> None:
        while True:
            with self._changed:
                while (wait := self._seconds_to_wait()) > 0:
                    self._changed.wait(wait)
                began = self._begin()
                result, self._next_result = self._next_result, futures.uncancellable()
            pause = self._attempt(began, result)
            with self._changed:
                now = time.monotonic()
                self._debounce = backoff.debounce(self._debounce, began - self._not_before)
                self._not_before = now + (
                    self._timing.retry / 2 if self._failures else self._debounce
                )
                self._back_off_until = now + pause if self._failures else 0
                has_cause = self._due < math.inf or self._failures or self._awaits_port
                self._is_routine = not has_cause
                self._due = max(min(self._due, now + pause), self._back_off_until)
                self._running_requested_at = self._overdue_at = math.inf

    def _begin(self) -> float:
        now = time.monotonic()
        self._projects.take(self._asking_projects, now)
        self._guests.take([_GUESTS] * self._guest_asks, now)
        self._asking_projects.clear()
        self._guest_asks = self.is_outdated = False
        self._delay = None
        self._running_requested_at = self._requested_at
        self._running_timeout = self._brief_timeout if self._is_routine else math.inf
        self._due = self._requested_at = math.inf
        return now

    def _seconds_to_wait(self) -> float:
        now = time.monotonic()
        ages = now - self.heartbeat_at, now - self.fetched_at
        if self._is_routine and self._due <= now and should_postpone(self._timing, *ages):
            self._due = now + self._timing.interval * random.uniform(0.5, 1)
        return max(self._due, self._not_before) - now

    def _attempt(self, began: float, result: Future[Inventory]) -> float:
        """Run one sync, and return the seconds until the next."""
        timing = self._timing
        patient = backoff.call_timeout(self._failures, timing.call, timing.longest_call)
        seconds = min(patient, self._running_timeout)
        self._overdue_at = began + _OVERDUE_CALLS * seconds
        try:
            inventory, look_again = self._fetch(seconds)
        except Unavailable as error:
            metrics.SYNCS.add("failed")
            if seconds < patient and time.monotonic() >= began + seconds:
                LOG.info("Neutron is slow or down, so the periodic sync is put off: %s", error)
                self._brief_timeout = math.inf
                result.set_exception(Unavailable(error.peer, error.reason))
                return random.uniform(0, timing.spread)
            if not self._failures:
                LOG.warning("The sync failed, so guests get what was last known: %s", error)
            else:
                LOG.info("The sync failed again, after %.2f s: %s", time.monotonic() - began, error)
            self._failures, self.error = self._failures + 1, str(error)
            result.set_exception(Unavailable(error.peer, error.reason))
            return backoff.back_off(self._failures, timing.retry, _LONGEST_RETRY)
        metrics.SYNCS.add("done")
        metrics.LAST_SYNC.set(ended := time.monotonic())
        LOG.info(
            "Synced in %.2f s: ports=%d networks=%d unusable=%d",
            *(ended - began, len(inventory.ports), len(inventory.networks)),
            len(inventory.unusable),
        )
        self._failures, self.error, self.fetched_at = 0, "", began
        self._brief_timeout = max(BRIEF_SECONDS, 4 * (ended - began))
        self._awaits_port = look_again is not None
        result.set_result(inventory)
        usual = timing.interval * random.uniform(0.75, 1.25)
        return usual if look_again is None else min(usual, look_again)
