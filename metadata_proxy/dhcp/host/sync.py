"""When to ask Neutron. One fetch is out at a time, and thousands of hosts do not ask together."""

import logging
import math
import random
import threading
import time
from collections.abc import Callable

from metadata_proxy import metrics, pacing
from metadata_proxy.dhcp.host.settings import Timing
from metadata_proxy.peers import Unavailable

LOG = logging.getLogger(__name__)

# How long an answer waits for a fetch that is due, before it goes out from what we have.
PATIENCE_SECONDS = 1

_LONGEST_RETRY = 120
_FIRST_LOOK_AGAIN = 0.5
# Heartbeats can also be missing because the reporter is, so syncs must not wait for ever.
_MOST_INTERVALS = 4


def should_put_off(timing: Timing, since_heartbeat: float, since_sync: float) -> bool:
    """For a sync that nothing asked for. Those made in an outage would all arrive at its end."""
    is_away = 1.1 * timing.heartbeat + 1 < since_heartbeat < math.inf
    return is_away and since_sync < _MOST_INTERVALS * timing.interval


class Sync:
    """`fetch(timeout)` applies what it gets, and returns whether every tap now has its port."""

    def __init__(self, fetch: Callable[[float], bool], timing: Timing) -> None:
        self._fetch, self._timing = fetch, timing
        self._changed = threading.Condition()
        self._due = time.monotonic() + random.uniform(0, timing.spread)
        self._rested = self._backed_off = self._rest = 0.0
        self._failures = self._misses = 0
        self._asked_at = self._asked_in_flight = -math.inf
        self._is_routine = False
        self.fetched_at = self.heartbeat_at = -math.inf
        self.error = ""

    def soon(self) -> None:
        """Something has changed. In an outage this waits its turn."""
        self._want(max(self._rested, self._backed_off))

    def now(self) -> None:
        """A guest is new, or an operator asks. In an outage this shortens the wait."""
        self._misses = 0
        self._want(self._rested)

    def eventually(self) -> None:
        """Something happened that all other hosts have seen too."""
        with self._changed:
            self._is_routine = False
            self._due = min(self._due, time.monotonic() + random.uniform(0, self._timing.spread))
            self._changed.notify()

    def _want(self, when: float) -> None:
        with self._changed:
            if self._asked_at == -math.inf:
                self._asked_at = time.monotonic()
            self._due, self._is_routine = min(self._due, when), False
            self._changed.notify()

    def is_pending(self) -> bool:
        return max(self._asked_at, self._asked_in_flight) > -math.inf

    def worth_waiting(self) -> bool:
        """Whether news is on its way, and is not late."""
        asked = max(self._asked_at, self._asked_in_flight)
        return not self._failures and time.monotonic() < asked + PATIENCE_SECONDS

    def run(self) -> None:
        while True:
            with self._changed:
                while (wait := self._seconds_to_wait()) > 0:
                    self._changed.wait(wait)
                self._asked_in_flight = self._asked_at
                self._due, self._asked_at = math.inf, -math.inf
            began = time.monotonic()
            pause = self._attempt(began)
            with self._changed:
                now, self._rest = time.monotonic(), pacing.rest(self._rest, began - self._rested)
                self._rested = now + (self._timing.retry / 2 if self._failures else self._rest)
                self._backed_off = now + pause if self._failures else 0
                self._is_routine = self._due == math.inf and not (self._failures or self._misses)
                self._due = max(min(self._due, now + pause), self._backed_off)
                self._asked_in_flight = -math.inf

    def _seconds_to_wait(self) -> float:
        now = time.monotonic()
        ages = now - self.heartbeat_at, now - self.fetched_at
        if self._is_routine and self._due <= now and should_put_off(self._timing, *ages):
            self._due = now + self._timing.interval * random.uniform(0.5, 1)
        return max(self._due, self._rested) - now

    def _attempt(self, began: float) -> float:
        """Returns the seconds until the next."""
        timing = self._timing
        seconds = pacing.call_timeout(self._failures, timing.call, timing.longest_call)
        try:
            complete = self._fetch(seconds)
        except Unavailable as error:
            metrics.SYNCS.add("failed")
            if not self._failures:
                LOG.warning("The sync failed, so guests get what was last known: %s", error)
            self._failures, self.error = self._failures + 1, str(error)
            return pacing.back_off(self._failures, timing.retry, _LONGEST_RETRY)
        metrics.SYNCS.add("done")
        self._failures, self.error, self.fetched_at = 0, "", began
        self._misses = 0 if complete else self._misses + 1
        if complete:
            return timing.interval * random.uniform(0.75, 1.25)
        return pacing.back_off(self._misses, _FIRST_LOOK_AGAIN, timing.interval)
