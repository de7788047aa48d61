"""Turn the taps that may be served into their offers and their rules. No I/O."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass, replace

from metadata_proxy.dhcp.host import guests
from metadata_proxy.dhcp.host.guests import Guest
from metadata_proxy.dhcp.host.inventory import Inventory
from metadata_proxy.dhcp.host.respond import Desk
from metadata_proxy.dhcp.host.settings import HostSettings
from metadata_proxy.dhcp.host.taps import Tap
from metadata_proxy.dhcp.model import Port
from metadata_proxy.dhcp.policy import PortOffer
from metadata_proxy.privileged import capture
from metadata_proxy.privileged.capture import Diversion


@dataclass(frozen=True)
class Attachment:
    """A tap's port. `instance_id` is the instance that the tap is pinned to, once that is known.

    A port is `withheld` if its name and options may be another instance's. It gets no DHCP or DNS.
    """

    port: Port
    instance_id: str = ""
    withheld: bool = False


@dataclass(frozen=True)
class Seat:
    """Slots are never given out twice, so no guest inherits another's connections."""

    tap: Tap
    desk: Desk
    diversion: Diversion

    def slots(self) -> list[int]:
        return [self.diversion.slot, *(slot for _, slot in self.diversion.addresses)]

    def address_at(self, peer: str) -> str:
        """The guest's own address that a private address stands for."""
        slot, fixed = capture.slot_of(peer), self.desk.guest.port.fixed_ips
        used = (address for address, each in self.diversion.addresses if each == slot)
        return next(used, fixed[0].address if fixed else "::")


class SeatBuilder:
    """Remembers its last result, so that what has not changed keeps its slots and its rules."""

    def __init__(self, settings: HostSettings, *, local_metadata: bool) -> None:
        self._rules, self._local_metadata = settings.rules, local_metadata
        self._seats: Mapping[Tap, Seat] = {}
        self._attachments: Mapping[Tap, Attachment] = {}
        self._inventory = Inventory()
        # Should a firewall restore an earlier worker's rules, their slots must mean nobody.
        self.last_slot = secrets.randbelow(capture.MAX_SLOT // 4 * 3)

    def build(self, attachments: Mapping[Tap, Attachment], inventory: Inventory) -> dict[Tap, Seat]:
        """A disabled port gets no seat, so its frames go to the switch, which drops them."""
        same_gateways = inventory.gateways == self._inventory.gateways
        same = {k for k, n in inventory.networks.items() if self._inventory.networks.get(k) == n}
        seats = {}
        for tap, attachment in attachments.items():
            port, old = attachment.port, self._seats.get(tap)
            if not port.admin_state_up:
                continue
            unchanged = same_gateways and port.network_id in same
            if old and unchanged and self._attachments[tap] == attachment:
                seats[tap] = old
                continue
            guest = guests.make(port, inventory, self._rules, local_metadata=self._local_metadata)
            if attachment.withheld:
                guest = replace(guest, offer=PortOffer(), subnets={}, options={})
            seats[tap] = self._seat(
                tap, guest, old if old and old.desk.guest.port.id == port.id else None
            )
        self._seats, self._attachments, self._inventory = seats, attachments, inventory
        return seats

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
