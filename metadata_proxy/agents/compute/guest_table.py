"""The guests that are here now. Readers take no lock: each table is replaced whole."""

import functools
import logging
import threading
import time
from collections.abc import Callable, Mapping

from metadata_proxy.agents.compute import tap_state
from metadata_proxy.agents.compute.guest_entry import Attachment, Seat, SeatBuilder
from metadata_proxy.agents.compute.settings import HostSettings
from metadata_proxy.agents.compute.tap_state import TapState, Verdict
from metadata_proxy.agents.compute.taps import Tap
from metadata_proxy.agents.frame_handler import Desk
from metadata_proxy.model.inventory import Inventory
from metadata_proxy.privileged import nft_rules
from metadata_proxy.protocols.dhcp.dhcp_guest import Guest

LOG = logging.getLogger(__name__)

_NEW = TapState()


class Roster:
    """`changed` is called, with the lock held, after every change.

    `unserved` holds, by tap, why its port could not be given an offer.
    """

    def __init__(
        self, settings: HostSettings, changed: Callable[[], None], *, local_metadata: bool
    ) -> None:
        self._changed = changed
        self._new_builder = functools.partial(SeatBuilder, settings, local_metadata=local_metadata)
        self.builder = self._new_builder()
        self._lock = threading.Lock()
        self.inventory = Inventory()
        self.taps: frozenset[Tap] = frozenset()
        self.states: Mapping[Tap, TapState] = {}
        self.unmatched: frozenset[Tap] = frozenset()
        self.unserved: Mapping[Tap, str] = {}
        self.seats: Mapping[Tap, Seat] = {}
        self.desks: Mapping[bytes, Desk] = {}
        self._by_slot: Mapping[int, tuple[Seat, Verdict]] = {}

    def verdict_at(self, peer: str) -> tuple[Seat, Verdict] | None:
        """Both come from one table, so a verdict is never paired with an older seat."""
        return self._by_slot.get(nft_rules.slot_of(peer))

    def seat_at(self, peer: str) -> Seat | None:
        return found[0] if (found := self.verdict_at(peer)) else None

    def guest_at(self, peer: str) -> Guest | None:
        return seat.desk.guest if (seat := self.seat_at(peer)) else None

    def snapshot(self) -> tuple[Inventory, Mapping[Tap, TapState]]:
        with self._lock:
            return self.inventory, self.states

    def awaited(self) -> list[TapState]:
        """The states of the taps whose port may yet come."""
        with self._lock:
            return [state for tap in self.unmatched if not (state := self.states[tap]).foreign]

    def may_be_outdated(self) -> bool:
        """Whether a guest is refused on the word of a record that may be older than its pin."""
        inventory, states = self.snapshot()
        ports = tap_state.match([tap for tap in states if not states[tap].looked_up], inventory)
        return any(tap_state.has_moved(states[tap], port) for tap, port in ports.items())

    def is_complete(self) -> bool:
        known = (state.looked_up or state.foreign for state in self.states.values())
        return all(known) and not self.awaited()

    def restore(
        self, taps: frozenset[Tap], inventory: Inventory, states: Mapping[Tap, TapState]
    ) -> None:
        with self._lock:
            self._update(inventory, {tap: states.get(tap, _NEW) for tap in taps})

    def taps_changed(self, taps: frozenset[Tap]) -> None:
        with self._lock:
            self._update(self.inventory, {tap: self.states.get(tap, _NEW) for tap in taps})

    def fetched(self, inventory: Inventory, there_before: frozenset[Tap]) -> None:
        with self._lock:
            now = time.monotonic()
            self._update(
                inventory, tap_state.after_lookup(self.states, there_before, inventory, now)
            )

    def devices_read(
        self, pins: Mapping[Tap, str], witnesses: Mapping[Tap, frozenset[str]]
    ) -> None:
        with self._lock:
            states = {
                tap: tap_state.after_reading(state, pins.get(tap, ""), witnesses.get(tap))
                for tap, state in self.states.items()
            }
            if states != self.states:
                self._update(self.inventory, states)

    def _update(self, inventory: Inventory, states: Mapping[Tap, TapState]) -> None:
        ports = tap_state.match(states, inventory)
        verdicts = {tap: tap_state.verdict(states[tap], port) for tap, port in ports.items()}
        attachments = {
            tap: Attachment(
                port,
                port.device_id if verdicts[tap] is Verdict.CONFIRMED else "",
                tap_state.is_withheld(states[tap], port),
            )
            for tap, port in ports.items()
        }
        seats = self._build(attachments, inventory)
        self.taps, self.inventory, self.states = frozenset(states), inventory, states
        self.seats, self.unmatched = seats, frozenset(tap_state.unmatched(states, inventory))
        self.desks = {nft_rules.mark(seat.diversion.slot): seat.desk for seat in seats.values()}
        self._by_slot = {
            slot: (seat, verdicts[tap]) for tap, seat in seats.items() for slot in seat.slots()
        }
        self._changed()

    def _build(self, attachments: dict[Tap, Attachment], inventory: Inventory) -> dict[Tap, Seat]:
        """A record can parse and still make no sense. That must cost only its own guest."""
        unserved = {}
        try:
            seats = self.builder.build(attachments, inventory)
        except Exception:
            for tap, attachment in attachments.items():
                try:
                    self._new_builder().build({tap: attachment}, inventory)
                except Exception as error:
                    unserved[tap] = f"cannot make an offer for port {attachment.port.id}: {error!r}"
                    if tap not in self.unserved:
                        LOG.exception("Cannot make an offer for port %s", attachment.port.id)
            rest = {tap: each for tap, each in attachments.items() if tap not in unserved}
            seats = self.builder.build(rest, inventory)
        self.unserved = unserved
        return seats
