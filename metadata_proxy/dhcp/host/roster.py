"""The guests that are here now. Readers take no lock: each table is replaced whole."""

import secrets
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from metadata_proxy.dhcp.host import guests
from metadata_proxy.dhcp.host.guests import Claim, Guest
from metadata_proxy.dhcp.host.inventory import Inventory
from metadata_proxy.dhcp.host.respond import Desk
from metadata_proxy.dhcp.host.taps import Tap
from metadata_proxy.dhcp.policy import PortOffer, Rules
from metadata_proxy.privileged import capture
from metadata_proxy.privileged.capture import Diversion


@dataclass(frozen=True)
class Seat:
    """Slots are never given out twice, so no guest inherits another's connections."""

    tap: Tap
    desk: Desk
    diversion: Diversion


class Roster:
    """`changed` is called, with the lock held, after every change."""

    def __init__(self, rules: Rules, changed: Callable[[], None], *, local_metadata: bool) -> None:
        self._rules, self._changed, self._local_metadata = rules, changed, local_metadata
        self._lock = threading.Lock()
        self.inventory = Inventory()
        self.taps: frozenset[Tap] = frozenset()
        self.claims: Mapping[Tap, Claim] = {}
        self.seats: Mapping[Tap, Seat] = {}
        self.desks: Mapping[bytes, Desk] = {}
        self._by_slot: Mapping[int, Seat] = {}
        # Should a firewall restore an earlier worker's rules, their slots must mean nobody.
        self.last_slot = secrets.randbelow(capture.MAX_SLOT // 4 * 3)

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
            self._update(self.taps, inventory, guests.confirm(self.claims, there_before, inventory))

    def _update(
        self, taps: frozenset[Tap], inventory: Inventory, claims: Mapping[Tap, Claim]
    ) -> None:
        same_gateways = inventory.gateways == self.inventory.gateways
        same = {k for k, n in inventory.networks.items() if self.inventory.networks.get(k) == n}
        seats = {}
        for tap, port in guests.match(taps, inventory).items():
            old = self.seats.get(tap)
            if old and same_gateways and port.network_id in same and old.desk.guest.port == port:
                seats[tap] = old
                continue
            guest = guests.make(port, inventory, self._rules, local_metadata=self._local_metadata)
            if tap in claims and claims[tap] != guests.claim_of(port):
                # The port's name and options are now another instance's.
                guest = replace(guest, offer=PortOffer(), subnets={}, options={})
            seats[tap] = self._seat(
                tap, guest, old if old and old.desk.guest.port.id == port.id else None
            )
        self.taps, self.inventory, self.seats = taps, inventory, seats
        self.desks = {capture.mark(seat.diversion.slot): seat.desk for seat in seats.values()}
        self._by_slot = {
            slot: seat
            for seat in seats.values()
            for slot in (seat.diversion.slot, *(each for _, each in seat.diversion.addresses))
        }
        # Last, so that a reader who takes claims first never meets a seat older than they are.
        self.claims = {tap: claim for tap, claim in claims.items() if tap in taps}
        self._changed()

    def _seat(self, tap: Tap, guest: Guest, old: Seat | None) -> Seat:
        kept = dict(old.diversion.addresses) if old else {}
        in_v4 = [ip.address for ip in guest.port.fixed_ips if ":" not in ip.address]
        diversion = Diversion(
            slot=old.diversion.slot if old else self._new_slot(),
            tap=tap.name,
            index=tap.index,
            mac=guest.port.mac,
            addresses=tuple((each, kept.get(each) or self._new_slot()) for each in in_v4),
            dhcp4=guest.speaks(4),
            dhcp6=guest.speaks(6),
            metadata=self._local_metadata,
        )
        return Seat(tap, Desk(guest, capture.mark(diversion.slot)), diversion)

    def _new_slot(self) -> int:
        self.last_slot += 1
        return self.last_slot
