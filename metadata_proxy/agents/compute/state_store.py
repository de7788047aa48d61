"""Where a compute worker's table comes from at its start, and where it goes for the next one."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from metadata_proxy.agents.compute import handover_state, taps
from metadata_proxy.agents.compute.guest_table import GuestTable
from metadata_proxy.agents.compute.handover_state import HandoverState
from metadata_proxy.agents.compute.rule_sync import RuleSync
from metadata_proxy.agents.compute.state_file import StateFile
from metadata_proxy.agents.compute.state_saver import StateSaver
from metadata_proxy.agents.compute.succession import Succession
from metadata_proxy.agents.compute.tap_pinner import TapDevices
from metadata_proxy.agents.compute.taps import Tap
from metadata_proxy.model.inventory import Inventory
from metadata_proxy.privileged import nft_rules, pins
from metadata_proxy.protocols.dhcp.dhcp_guest import DhcpGuest
from metadata_proxy.protocols.dns.zone_cache import ZoneCache


class StateStore:
    """Joins the state that a worker hands over, guests.json and the pins on the taps.

    `saver` and `devices` write only while this worker owns the service namespace. `has_inventory`
    is false until a list of ports has come from the previous worker, the disk or Neutron.
    """

    def __init__(
        self,
        host: str,
        folder: Path | None,
        succession: Succession,
        table: GuestTable,
        rules: RuleSync,
        zones: ZoneCache | None,
        devices: TapDevices,
    ) -> None:
        self._host, self._file = host, StateFile(folder, host, taps.epoch())
        self._succession, self._table, self._rules, self._zones = succession, table, rules, zones
        self.saver, self.devices = StateSaver(self._save), replace(devices, pin=self._pin)
        self.has_inventory = self._is_worth_saving = False
        self._last_exported_id: int | None = None

    def load(self, present: Callable[[], frozenset[Tap]]) -> bool:
        """Fill the table. Returns true if the previous worker's state was used, not the file."""
        if state := self._succession.inherit(lambda: self.devices.pins(present())):
            is_ours = state.host == self._host
            # The previous worker may have been unable to save its table.
            self.has_inventory = self._is_worth_saving = is_ours and state.has_inventory
            inventory = state.table.inventory if is_ours else Inventory()
            self._rules.adopt(state.rules)
            self._table.inherit(present(), state.table._replace(inventory=inventory))
            if self._zones and state.dns_domain == self._zones.domain:
                self._zones.adopt(state.zones)
            return True
        found = present()
        saved, states = self._file.load(self.devices.pins(found))
        self.has_inventory = saved is not None
        self._table.restore(found, saved or Inventory(), states)
        return False

    def export(self) -> bytes:
        """Encode the state for the next worker. Call `Succession.pause` first."""
        state = HandoverState(
            epoch=taps.epoch(),
            host=self._host,
            sockets=self._succession.inodes(),
            devices=self._succession.devices,
            rules=self._rules.export(),
            has_inventory=self.has_inventory,
            table=self._table.export(),
            dns_domain=self._zones.domain if self._zones else "",
            zones=self._zones.export() if self._zones else (),
        )
        self._last_exported_id = state.table.last_redirect_id
        return handover_state.encode(state)

    def thaw(self) -> None:
        """Note that no other worker continues the numbering of the redirect IDs."""
        self._last_exported_id = None
        self.changed()

    def guest_at(self, peer: str) -> DhcpGuest | None:
        """Look up a DNS query's sender, which may be read after the next worker has added rules.

        That worker gives the IDs after the exported ones to taps in an order of its own.
        """
        last_id = self._last_exported_id
        if last_id is not None and nft_rules.redirect_id_of(peer) > last_id:
            return None
        return self._table.guest_at(peer)

    def synced(self) -> None:
        self.has_inventory = self._is_worth_saving = True
        self.changed()

    def changed(self) -> None:
        if self._is_worth_saving:  # A table from the file holds nothing new until a sync.
            self.saver.request()

    def _save(self) -> None:
        if self._succession.is_owner.is_set():
            self._file.save(*self._table.snapshot())

    def _pin(self, wanted: Sequence[tuple[str, int, int | None, str]]) -> None:
        if self._succession.is_owner.is_set():
            pins.pin_taps(wanted)
