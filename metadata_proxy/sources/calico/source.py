"""The PortSource for Calico: it reads one host's endpoints, and watches for changes to them.

The inventory always comes from one whole, linearizable read. A watch's event only triggers such a
read. One thread does both in turn, so an event is judged against the read that came before it.
"""

import functools
import logging
import math
import random
import threading
import time
from collections.abc import Iterable
from concurrent.futures import Future

from metadata_proxy.model.inventory import Inventory, UnusableRecord
from metadata_proxy.model.port_source import PATIENCE_SECONDS, InventoryObserver, SourceStatus
from metadata_proxy.monitoring import metrics
from metadata_proxy.runtime import backoff, futures
from metadata_proxy.runtime.thread_group import ThreadGroup
from metadata_proxy.runtime.upstream_health import Unavailable
from metadata_proxy.sources.calico import parsing
from metadata_proxy.sources.calico.client import EtcdClient
from metadata_proxy.sources.calico.keys import Keys
from metadata_proxy.sources.calico.port_finder import CalicoPortFinder
from metadata_proxy.sources.calico.snapshot import Snapshot
from metadata_proxy.sources.calico.watch import Change, Watch

LOG = logging.getLogger(__name__)

COMPARE_SECONDS = 30
_FIRST_TIMEOUT, _FIRST_RETRY, _LONGEST_RETRY = 10, 1, 20
_FAILURES_UNTIL_UNREADY = 3
_SPREAD_PER_KEY, _LONGEST_SPREAD = 0.05, 60
# All guests together may cause one read in this time.
_GUEST_SECONDS = 5


class CalicoSource(CalicoPortFinder):
    """Implements PortSource."""

    _observer: InventoryObserver
    _last: Snapshot

    def __init__(
        self,
        etcd: EtcdClient,
        keys: Keys,
        threads: ThreadGroup,
        compare_seconds: float = COMPARE_SECONDS,
    ) -> None:
        super().__init__(etcd, keys)
        self._threads, self._compare_seconds = threads, compare_seconds
        self._wake, self._lock = threading.Event(), threading.Lock()
        self._next_result: Future[Inventory] = futures.uncancellable()
        self._watches: list[Watch] = []
        self._revisions: dict[str, int] = {}  # What a comparison should find.
        self._unusable: set[UnusableRecord] = set()
        # A read is `requested` if something waits for it, and otherwise `due`.
        self._requested_at = self._running_requested_at = self._compare_at = math.inf
        self._due = self._not_before = self._debounce = 0.0
        self._read_at = self._guest_asked_at = -math.inf
        self._failures = self._restarts = 0
        self._error, self._is_closed = "", False
        self.has_no_subnets = False  # In the whole region, at the last read.

    def watch(self, observer: InventoryObserver) -> None:
        self._observer = observer
        self._threads.start("sync", self._run)

    def refresh(self) -> Future[Inventory]:
        with self._lock:
            self._requested_at = min(self._requested_at, time.monotonic())
            self._wake.set()
            return self._next_result

    def refresh_for_guest(self) -> None:
        if not self._failures and time.monotonic() > self._guest_asked_at + _GUEST_SECONDS:
            self._guest_asked_at = time.monotonic()
            self.refresh()

    def check_port(self, port_id: str) -> bool:
        return False

    def sync_pending(self) -> bool:
        now, times = time.monotonic(), (self._requested_at, self._running_requested_at)
        return not self._failures and any(at <= now < at + PATIENCE_SECONDS for at in times)

    def on_heartbeat(self, reply: str) -> None:
        """Under Calico there are none."""

    def status(self) -> SourceStatus:
        failures, error = self._failures, self._error
        is_out = failures >= _FAILURES_UNTIL_UNREADY
        outage = f"the last {failures} reads failed: {error}" if is_out else None
        return SourceStatus(self._read_at, error, outage)

    def close(self) -> None:
        """Stop watching. From now on etcd is read only on request."""
        self._is_closed = True
        self._wake.set()

    def _run(self) -> None:
        while True:
            self._wake.clear()
            try:
                seconds = self._step()
            except Unavailable as error:
                self._start_over(error)
            else:
                self._wake.wait(seconds if seconds < math.inf else None)

    def _step(self) -> float:
        """Do what is due, and return the seconds until the next step."""
        if self._is_closed:
            self._close_watches()
            self._due = math.inf
        for each in self._watches:
            self._note(each.take())
        now, sync_at = time.monotonic(), max(min(self._requested_at, self._due), self._not_before)
        if sync_at <= now:
            self._sync()
        elif self._compare_at <= now:
            self._compare()
        return max(0, min(sync_at, self._compare_at) - now)

    def _note(self, changes: Iterable[Change]) -> None:
        for entry, is_deleted in changes:
            if entry.revision <= self._last.revision:
                continue
            self._revisions[entry.key] = entry.revision
            if is_deleted:
                del self._revisions[entry.key]
            if not entry.key.startswith(self._keys.subnets):
                self.refresh()
            elif parsing.concerns(self._keys, entry, self._observer.inventory()):
                # Every host on the subnet's network has had this event, and reads all subnets.
                spread = min(len(self._revisions) * _SPREAD_PER_KEY, _LONGEST_SPREAD)
                self._due = min(self._due, time.monotonic() + random.uniform(0, spread))

    def _timeout(self) -> float:
        most = self._etcd.settings.timeout
        return backoff.call_timeout(self._failures, min(_FIRST_TIMEOUT, most), most)

    def _read(self, *, keys_only: bool) -> Snapshot:
        read = functools.partial(Snapshot.read, self._keys, keys_only=keys_only)
        try:
            return self._etcd.read(read, self._timeout())
        except Unavailable as error:
            metrics.SYNCS.add("failed")
            self._failures, self._error = self._failures + 1, str(error)
            raise

    def _note_current(self, began: float) -> None:
        self._failures, self._error, self._read_at = 0, "", began
        metrics.LAST_SYNC.set(time.monotonic())

    def _schedule_comparison(self) -> None:
        """A sync does not put this off, since it tells nothing about the watches."""
        self._compare_at = time.monotonic() + self._compare_seconds * random.uniform(0.9, 1)

    def _sync(self) -> None:
        with self._lock:
            result, self._next_result = self._next_result, futures.uncancellable()
            self._running_requested_at, self._requested_at = self._requested_at, math.inf
        began, observer = time.monotonic(), self._observer
        observer.on_sync_start()
        try:
            found = self._read(keys_only=False)
            last, self.has_no_subnets = observer.inventory(), not found.subnets
            inventory = parsing.inventory(self._keys, found.endpoints, found.subnets, last)
            look_again = observer.on_change(inventory)
        except Unavailable as error:
            result.set_exception(Unavailable(error.peer, error.reason))
            raise
        finally:
            self._running_requested_at = math.inf
        self._note_current(began)
        self._log(inventory, (now := time.monotonic()) - began)
        result.set_result(inventory)
        self._due = math.inf if look_again is None else now + look_again
        self._debounce = backoff.debounce(self._debounce, began - self._not_before)
        self._not_before = now + self._debounce
        self._watch_after(found)

    def _log(self, inventory: Inventory, seconds: float) -> None:
        metrics.SYNCS.add("done")
        counts = len(inventory.ports), len(inventory.networks), len(inventory.unusable)
        LOG.info("Synced in %.2f s: ports=%d networks=%d unusable=%d", seconds, *counts)
        for record in {*inventory.unusable} - self._unusable:
            LOG.warning("Left out a value in etcd: %s", record)
        self._unusable = {*inventory.unusable}

    def _watch_after(self, found: Snapshot) -> None:
        if self._watches and not found.continues(self._last):
            self._close_watches()
        self._last, self._revisions = found.without_entries(), found.revisions()
        if self._watches or self._is_closed:
            return
        for prefix in self._keys.endpoints, self._keys.subnets:
            place = self._etcd, found.server, prefix, found.revision
            self._watches.append(Watch(*place, self._timeout(), self._wake.set))
        self._schedule_comparison()

    def _compare(self) -> None:
        began, found = time.monotonic(), self._read(keys_only=True)
        for each in self._watches:
            self._note(each.take())
        if not found.continues(self._last) or found.revisions() != self._revisions:
            raise Unavailable("etcd", "the watches may have missed a change")
        self._restarts = 0
        self._note_current(began)
        self._schedule_comparison()

    def _start_over(self, error: Unavailable) -> None:
        """Read everything again after a pause, which grows until a watch has proved to work."""
        LOG.info("Reading etcd afresh, since %s", error.reason)
        self._close_watches()
        self._restarts += 1
        now = time.monotonic()
        self._due = now + backoff.back_off(self._restarts, _FIRST_RETRY, _LONGEST_RETRY)
        self._not_before = now + _FIRST_RETRY / 2 * bool(self._failures)

    def _close_watches(self) -> None:
        self._compare_at = math.inf
        while self._watches:
            self._watches.pop().close()
