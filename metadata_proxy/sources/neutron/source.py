"""The PortSource for Neutron: it syncs one host's ports, and listens for changes to them."""

import functools
import time
from collections.abc import Collection
from concurrent.futures import Future

from metadata_proxy.model.inventory import Inventory
from metadata_proxy.model.port_source import InventoryObserver, SourceStatus
from metadata_proxy.runtime.thread_group import ThreadGroup
from metadata_proxy.sources.neutron import inventory
from metadata_proxy.sources.neutron.change_filter import ChangeFilter
from metadata_proxy.sources.neutron.client import RpcClient
from metadata_proxy.sources.neutron.guest_checker import FRESH_SECONDS, GuestChecker
from metadata_proxy.sources.neutron.inventory import InventoryScope
from metadata_proxy.sources.neutron.port_finder import NeutronPortFinder
from metadata_proxy.sources.neutron.sync_scheduler import SyncScheduler, SyncTiming


class NeutronSource(NeutronPortFinder):
    """Implements PortSource.

    With `hints`, Neutron's fanout notifications trigger syncs. Without them, a guest's DHCP request
    causes a check of that guest's records.
    """

    _observer: InventoryObserver

    def __init__(
        self,
        client: RpcClient,
        scope: InventoryScope,
        timing: SyncTiming,
        threads: ThreadGroup,
        *,
        hints: bool,
    ) -> None:
        super().__init__(client)
        self._scope, self._timing, self._threads, self._hints = scope, timing, threads, hints
        self._scheduler = SyncScheduler(self._sync, timing)
        self._changes = ChangeFilter(client, scope, lambda: self._observer, self._scheduler)
        self._checker = GuestChecker(self._has_changed, self._scheduler)

    def watch(self, observer: InventoryObserver) -> None:
        self._observer = observer
        # A state that was saved under other settings cannot tell which guests may resolve names.
        if self._scope.routed_only and not observer.inventory().routed_subnets:
            self.refresh()
        self._threads.start("sync", self._scheduler.run)
        if self._hints:
            self._threads.start("hints", functools.partial(self._changes.run, self._timing.call))
        else:
            self._threads.start("checks", self._checker.run)

    def _sync(self, timeout: float) -> tuple[Inventory, float | None]:
        observer = self._observer
        observer.on_sync_start()
        with self._changes.during_sync():
            found = inventory.fetch(self._client, self._scope, timeout, observer.inventory())
            return found, observer.on_change(found)

    def _has_changed(self, port_ids: Collection[str] | None) -> bool:
        known = self._observer.inventory()
        ids = known.ports if port_ids is None else port_ids
        return inventory.has_changed(self._client, self._scope, self._timing.call, known, ids)

    def refresh(self) -> Future[Inventory]:
        return self._scheduler.request_urgent()

    def refresh_for_guest(self) -> None:
        self._scheduler.request_for_guest()

    def check_port(self, port_id: str) -> bool:
        return not self._hints and self._checker.request(port_id)

    def sync_pending(self) -> bool:
        scheduler = self._scheduler
        is_old = time.monotonic() > scheduler.fetched_at + FRESH_SECONDS
        if scheduler.is_outdated or (is_old and self._hints and not self._changes.is_listening()):
            scheduler.request_for_guest()
        # The checker is asked first, because it requests its sync before it counts as finished.
        return self._checker.is_about_to_finish() or scheduler.is_about_to_finish()

    def on_heartbeat(self, reply: str) -> None:
        self._scheduler.heartbeat_at = time.monotonic()
        if reply == "revived":
            self._scheduler.request_jittered()

    def status(self) -> SourceStatus:
        scheduler = self._scheduler
        return SourceStatus(scheduler.fetched_at, scheduler.error, scheduler.outage())

    def close(self) -> None:
        self._changes.fanout_listener.close()
