"""Without hints, check that a guest's records are current before its DHCP request is answered."""

import logging
import math
import threading
import time
from collections.abc import Callable, Collection

from metadata_proxy.model.port_source import PATIENCE_SECONDS
from metadata_proxy.monitoring import metrics
from metadata_proxy.runtime.upstream_health import Unavailable
from metadata_proxy.sources.neutron.sync_scheduler import (
    TOKEN_SECONDS,
    SyncScheduler,
    TokenBuckets,
)

LOG = logging.getLogger(__name__)

# A DHCP reply may rest on a sync or a check that began this long ago.
FRESH_SECONDS = TOKEN_SECONDS
CHECK_BURST = 10

_HOST = "host"

# Returns whether the records of these ports have changed. None stands for all of the host's ports.
HasChanged = Callable[[Collection[str] | None], bool]


class GuestChecker:
    """Runs one check at a time, for all guests that wait, and requests a sync if it finds a change.

    A guest causes one check in FRESH_SECONDS. Once the host's token bucket is empty, a check covers
    all guests, so no further check is needed until the bucket has gained a token.
    """

    def __init__(self, has_changed: HasChanged, scheduler: SyncScheduler) -> None:
        self._has_changed, self._scheduler = has_changed, scheduler
        self._changed = threading.Condition()
        self._tokens = TokenBuckets(CHECK_BURST)
        self._waiting: set[str] = set()
        self._checked_at: dict[str, float] = {}
        self._all_checked_at = -math.inf
        self._waiting_since = self._running_since = math.inf

    def request(self, port_id: str) -> bool:
        """Start a check unless the port's records are fresh. Returns whether to wait for one."""
        scheduler, now = self._scheduler, time.monotonic()
        if now <= scheduler.fetched_at + FRESH_SECONDS:
            return False
        if scheduler.error or scheduler.is_pending() or scheduler.fetched_at == -math.inf:
            # A sync is needed anyway, and it backs off while Neutron is down.
            scheduler.request_for_guest()
            return scheduler.is_about_to_finish()
        with self._changed:
            if self._is_old(port_id, now):
                self._waiting.add(port_id)
                self._waiting_since = min(self._waiting_since, now)
                self._changed.notify()
            return self.is_about_to_finish()

    def is_about_to_finish(self) -> bool:
        """Return whether a check is waiting or running, and has not already taken long."""
        since = min(self._waiting_since, self._running_since)
        return since < math.inf and time.monotonic() < since + PATIENCE_SECONDS

    def run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting)
                port_ids = self._begin(time.monotonic())
            self._check(port_ids)
            self._running_since = math.inf

    def _is_old(self, port_id: str, now: float) -> bool:
        checked_at = max(self._all_checked_at, self._checked_at.get(port_id, -math.inf))
        return now > checked_at + FRESH_SECONDS

    def _begin(self, now: float) -> set[str] | None:
        port_ids, self._waiting = self._waiting, set()
        self._running_since = self._waiting_since
        self._waiting_since = math.inf
        if self._tokens.available_at(_HOST) > now:
            self._all_checked_at = now
            return None
        self._tokens.take([_HOST], now)
        recent = {key: at for key, at in self._checked_at.items() if not self._is_old(key, now)}
        self._checked_at = recent | dict.fromkeys(port_ids, now)
        return port_ids

    def _check(self, port_ids: set[str] | None) -> None:
        if self._scheduler.error or self._scheduler.is_pending():
            self._scheduler.request_for_guest()
            return
        try:
            changed = self._has_changed(port_ids)
        except Unavailable as error:
            metrics.GUEST_CHECKS.add("failed")
            LOG.info("Cannot check a guest's records, so syncing instead: %s", error)
            self._scheduler.request_for_guest()
            return
        metrics.GUEST_CHECKS.add("changed" if changed else "unchanged")
        if changed:
            self._scheduler.request_for_found_change()
