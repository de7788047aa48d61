"""The guests that are here now. Readers take no lock: each table is replaced whole."""

import threading
from collections.abc import Callable, Mapping

from metadata_proxy.dhcp.host.claims import Claim, claim_of, confirm, match
from metadata_proxy.dhcp.host.guests import Guest
from metadata_proxy.dhcp.host.inventory import Inventory
from metadata_proxy.dhcp.host.respond import Desk
from metadata_proxy.dhcp.host.seats import Attachment, Seat, SeatBuilder
from metadata_proxy.dhcp.host.settings import HostSettings
from metadata_proxy.dhcp.host.taps import Tap
from metadata_proxy.privileged import capture


class Roster:
    """`changed` is called, with the lock held, after every change."""

    def __init__(
        self, settings: HostSettings, changed: Callable[[], None], *, local_metadata: bool
    ) -> None:
        self._changed = changed
        self.builder = SeatBuilder(settings, local_metadata=local_metadata)
        self._lock = threading.Lock()
        self.inventory = Inventory()
        self.taps: frozenset[Tap] = frozenset()
        self.claims: Mapping[Tap, Claim] = {}
        self.seats: Mapping[Tap, Seat] = {}
        self.desks: Mapping[bytes, Desk] = {}
        self._by_slot: Mapping[int, Seat] = {}

    def seat_at(self, peer: str) -> Seat | None:
        return self._by_slot.get(capture.slot_of(peer))

    def guest_at(self, peer: str) -> Guest | None:
        return seat.desk.guest if (seat := self.seat_at(peer)) else None

    def is_complete(self) -> bool:
        taps = self.taps
        return taps <= self.seats.keys() and taps <= self.claims.keys()

    def restore(
        self, taps: frozenset[Tap], inventory: Inventory, claims: Mapping[Tap, Claim]
    ) -> None:
        with self._lock:
            self._update(taps, inventory, claims)

    def taps_changed(self, taps: frozenset[Tap]) -> None:
        with self._lock:
            self._update(taps, self.inventory, self.claims)

    def fetched(self, inventory: Inventory, there_before: frozenset[Tap]) -> None:
        with self._lock:
            self._update(self.taps, inventory, confirm(self.claims, there_before, inventory))

    def _update(
        self, taps: frozenset[Tap], inventory: Inventory, claims: Mapping[Tap, Claim]
    ) -> None:
        attachments = {
            tap: Attachment(port, claims[tap].instance_id, claims[tap] != claim_of(port))
            if tap in claims
            else Attachment(port)
            for tap, port in match(taps, inventory).items()
        }
        seats = self.builder.build(attachments, inventory)
        self.taps, self.inventory, self.seats = taps, inventory, seats
        self.desks = {capture.mark(seat.diversion.slot): seat.desk for seat in seats.values()}
        self._by_slot = {slot: seat for seat in seats.values() for slot in seat.slots()}
        # Last, so that a reader who takes claims first never meets a seat older than they are.
        self.claims = {tap: claim for tap, claim in claims.items() if tap in taps}
        self._changed()
