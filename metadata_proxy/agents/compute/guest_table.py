"""The table of the guests on this host. Readers take no lock: a change replaces whole dicts."""

import functools
import logging
import threading
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

from metadata_proxy.agents.compute import tap_state
from metadata_proxy.agents.compute.guest_entry import (
    Attachment,
    GuestEntry,
    GuestEntryBuilder,
    TapServices,
)
from metadata_proxy.agents.compute.tap_links import TapLink
from metadata_proxy.agents.compute.tap_state import PinStatus, TapState
from metadata_proxy.agents.compute.taps import Tap
from metadata_proxy.agents.frame_handler import FrameHandler
from metadata_proxy.model.inventory import Inventory
from metadata_proxy.privileged import nft_rules
from metadata_proxy.protocols.dhcp.dhcp_guest import DhcpGuest

LOG = logging.getLogger(__name__)

_NEW = TapState()


class TableExport(NamedTuple):
    """What the next worker needs to build the same table. Each redirect has its port's id."""

    inventory: Inventory
    states: Mapping[Tap, TapState]
    redirects: Mapping[Tap, tuple[str, nft_rules.TapRedirect]]
    last_redirect_id: int


class GuestTable:
    """Joins taps with their ports. `changed` is called after every change, with the lock held.

    `unserved` gives the reason for each tap whose port has a record that allows no DHCP offer.
    """

    def __init__(self, services: TapServices, changed: Callable[[], None]) -> None:
        self._changed = changed
        self._new_builder = functools.partial(GuestEntryBuilder, services)
        self.builder = self._new_builder()
        self._lock = threading.Lock()
        self.inventory = Inventory()
        self.taps: frozenset[Tap] = frozenset()
        self.states: Mapping[Tap, TapState] = {}
        self.links: Mapping[Tap, TapLink] = {}
        self.unmatched: frozenset[Tap] = frozenset()
        self.unserved: Mapping[Tap, str] = {}
        self.entries: Mapping[Tap, GuestEntry] = {}
        self.handlers: Mapping[bytes, FrameHandler] = {}
        self._by_redirect_id: Mapping[int, tuple[GuestEntry, PinStatus]] = {}

    def pin_status_at(self, peer: str) -> tuple[GuestEntry, PinStatus] | None:
        """Look up a private address. Entry and status are read together, so they always match."""
        return self._by_redirect_id.get(nft_rules.redirect_id_of(peer))

    def entry_at(self, peer: str) -> GuestEntry | None:
        return found[0] if (found := self.pin_status_at(peer)) else None

    def guest_at(self, peer: str) -> DhcpGuest | None:
        return entry.handler.guest if (entry := self.entry_at(peer)) else None

    def snapshot(self) -> tuple[Inventory, Mapping[Tap, TapState]]:
        with self._lock:
            return self.inventory, self.states

    def export(self) -> TableExport:
        with self._lock:
            redirects = {
                tap: (entry.handler.guest.port.id, entry.redirect)
                for tap, entry in self.entries.items()
            }
            last_id = self.builder.last_redirect_id
            return TableExport(self.inventory, self.states, redirects, last_id)

    def inherit(self, taps: frozenset[Tap], exported: TableExport) -> None:
        self.builder.inherit(exported.redirects, exported.last_redirect_id)
        self.restore(taps, exported.inventory, exported.states)

    def awaiting_port(self) -> list[TapState]:
        """Return the states of the taps that have no port yet, but may still get one."""
        with self._lock:
            return [state for tap in self.unmatched if not (state := self.states[tap]).foreign]

    def may_be_outdated(self) -> bool:
        """Return whether a guest is refused because its saved port disagrees with its pin."""
        inventory, states = self.snapshot()
        ports = tap_state.match([tap for tap in states if not states[tap].looked_up], inventory)
        return any(tap_state.has_moved(states[tap.device], port) for tap, port in ports.items())

    def is_complete(self) -> bool:
        known = (state.looked_up or state.foreign for state in self.states.values())
        return all(known) and not self.awaiting_port()

    def restore(
        self, taps: frozenset[Tap], inventory: Inventory, states: Mapping[Tap, TapState]
    ) -> None:
        with self._lock:
            self._update(inventory, {tap: states.get(tap, _NEW) for tap in taps})

    def taps_changed(self, taps: frozenset[Tap]) -> None:
        with self._lock:
            self._update(self.inventory, {tap: self.states.get(tap, _NEW) for tap in taps})

    def links_read(self, links: Mapping[Tap, TapLink]) -> None:
        """Take the routed taps' links. Call this before the table is told of a new tap."""
        with self._lock:
            old = self.links
            self.links = {tap: old[tap] for tap in self.taps & old.keys()} | {**links}
            if any(old.get(tap) != self.links.get(tap) for tap in self.taps):
                self._update(self.inventory, self.states)

    def fetched(self, inventory: Inventory, there_before: frozenset[Tap]) -> None:
        with self._lock:
            now = time.monotonic()
            self._update(
                inventory, tap_state.after_lookup(self.states, there_before, inventory, now)
            )

    def devices_read(
        self, pins: Mapping[Tap, str], ovs_instances: Mapping[Tap, frozenset[str]]
    ) -> None:
        with self._lock:
            states = {
                tap: tap_state.after_reading(state, pins.get(tap, ""), ovs_instances.get(tap))
                for tap, state in self.states.items()
            }
            if states != self.states:
                self._update(self.inventory, states)

    def _update(self, inventory: Inventory, states: Mapping[Tap, TapState]) -> None:
        ports = tap_state.match(states, inventory)
        statuses = {tap: tap_state.verdict(states[tap.device], port) for tap, port in ports.items()}
        attachments = {
            tap: Attachment(
                port,
                port.device_id if statuses[tap] is PinStatus.CONFIRMED else "",
                tap_state.may_be_another_instances(states[tap.device], port),
                self.links.get(tap),
            )
            for tap, port in ports.items()
        }
        entries = self._build(attachments, inventory)
        self.taps, self.inventory, self.states = frozenset(states), inventory, states
        self.entries, self.unmatched = entries, frozenset(tap_state.unmatched(states, inventory))
        self.handlers = {
            nft_rules.redirect_mac(entry.redirect.redirect_id): entry.handler
            for entry in entries.values()
        }
        self._by_redirect_id = {
            redirect_id: (entry, statuses[tap])
            for tap, entry in entries.items()
            for redirect_id in entry.redirect_ids()
        }
        self._changed()

    def _build(
        self, attachments: dict[Tap, Attachment], inventory: Inventory
    ) -> dict[Tap, GuestEntry]:
        """Build the entries. If one port makes that raise, find it and leave out only its tap."""
        unserved = {}
        try:
            entries = self.builder.build(attachments, inventory)
        except Exception:
            for tap, attachment in attachments.items():
                try:
                    self._new_builder().build({tap: attachment}, inventory)
                except Exception as error:
                    unserved[tap] = f"cannot make an offer for port {attachment.port.id}: {error!r}"
                    if tap not in self.unserved:
                        LOG.exception("Cannot make an offer for port %s", attachment.port.id)
            rest = {tap: each for tap, each in attachments.items() if tap not in unserved}
            entries = self.builder.build(rest, inventory)
        self.unserved = unserved
        return entries
