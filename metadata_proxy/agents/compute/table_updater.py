"""Apply a source's syncs to the guest table, and ask for a sync when a tap lacks its port."""

import random
import time
from collections.abc import Callable

from metadata_proxy.agents.compute import tap_state
from metadata_proxy.agents.compute.guest_table import GuestTable
from metadata_proxy.agents.compute.taps import Tap
from metadata_proxy.model.inventory import Inventory
from metadata_proxy.model.port_source import PortSource

_FIRST_RETRY_SECONDS = 0.5


class TableUpdater:
    """Implements InventoryObserver. `on_synced` is called after each sync has been applied."""

    def __init__(
        self,
        source: PortSource,
        table: GuestTable,
        on_synced: Callable[[], None],
        on_port_event: Callable[[str | None, str], None],
    ) -> None:
        self._source, self._table = source, table
        self._on_synced, self._on_port_event = on_synced, on_port_event
        self._taps_before_sync: frozenset[Tap] = frozenset()

    def start(self) -> None:
        # If the saved state covers every tap, the first sync is left to the source's random delay,
        # so that hosts do not all sync at once after a power cut.
        if self._table.awaiting_port() or self._table.may_be_outdated():
            self._source.refresh()
        self._source.watch(self)

    def taps_changed(self, taps: frozenset[Tap]) -> None:
        if taps != (before := self._table.taps):
            self._table.taps_changed(taps)
            if taps - before:
                self._source.refresh()

    def inventory(self) -> Inventory:
        return self._table.inventory

    def on_sync_start(self) -> None:
        self._taps_before_sync = self._table.taps

    def on_change(self, inventory: Inventory) -> float | None:
        self._table.fetched(inventory, self._taps_before_sync)
        self._on_synced()
        times = [state.unmatched_since for state in self._table.awaiting_port()]
        if not (known := [since for since in times if since is not None]):
            return None
        # Pausing for as long as the newest unmatched tap has waited doubles each pause.
        waited = time.monotonic() - max(known)
        pause = min(waited, tap_state.FOREIGN_SECONDS - waited)
        return max(_FIRST_RETRY_SECONDS, pause) * random.uniform(1, 1.1)

    def on_update(self, inventory: Inventory) -> None:
        self._table.fetched(inventory, frozenset())

    def on_port_event(self, network_id: str | None, port_id: str) -> None:
        self._on_port_event(network_id, port_id)
