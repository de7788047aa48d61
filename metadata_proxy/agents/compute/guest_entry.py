"""Build each served tap's entry in the guest table: its frame handler and its redirect. No I/O."""

import itertools
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from metadata_proxy.agents.compute import allowed_sources
from metadata_proxy.agents.compute.tap_links import TapLink
from metadata_proxy.agents.compute.taps import Tap
from metadata_proxy.agents.frame_handler import FrameHandler
from metadata_proxy.model.constants import SERVER_MAC, SERVER_V4, SERVER_V6
from metadata_proxy.model.inventory import Inventory
from metadata_proxy.model.port import Port
from metadata_proxy.privileged import nft_rules
from metadata_proxy.privileged.nft_rules import AllowedSource, ServerAddress, TapRedirect
from metadata_proxy.protocols.dhcp import dhcp_guest
from metadata_proxy.protocols.dhcp.dhcp_guest import DhcpGuest
from metadata_proxy.protocols.dhcp.policy import DhcpSettings, PortOffer
from metadata_proxy.protocols.dhcp.server4 import Dhcp4Server
from metadata_proxy.protocols.dhcp.server_addresses import SharedServerAddresses
from metadata_proxy.protocols.link.router_advertisement import RouterAdvertisement

SERVER_ADDRESSES = SharedServerAddresses(SERVER_MAC, SERVER_V4, SERVER_V6)


@dataclass(frozen=True)
class Attachment:
    """The port that a tap belongs to. `instance_id` is set once the tap's pin is confirmed.

    A port is `withheld` if its name and options may be another instance's. It gets no DHCP or DNS.
    Only a routed tap has a `link`.
    """

    port: Port
    instance_id: str = ""
    withheld: bool = False
    link: TapLink | None = None

    def dhcp_guest(
        self,
        inventory: Inventory,
        settings: DhcpSettings,
        *,
        local_metadata: bool,
        routes_via_own_address: bool,
    ) -> DhcpGuest:
        guest = dhcp_guest.make(
            self.port,
            inventory,
            settings,
            SERVER_ADDRESSES,
            local_metadata=local_metadata,
            routes_via_own_address=routes_via_own_address,
        )
        if self.withheld:
            return replace(guest, offer=PortOffer(), subnets={}, is_withheld=True)
        return guest


@dataclass(frozen=True)
class Routing:
    """What differs on a routed tap: the kernel answers ARP for `gateways`, and we advertise."""

    gateways: tuple[str, ...] = ()
    advertisement: RouterAdvertisement | None = None


@dataclass(frozen=True)
class GuestEntry:
    """One served tap, with its frame handler and the description of its nftables rules.

    Redirect IDs are never reused, so a new guest cannot receive an earlier guest's traffic.
    """

    tap: Tap
    handler: FrameHandler
    redirect: TapRedirect

    def redirect_ids(self) -> list[int]:
        return [
            self.redirect.redirect_id,
            *(source.redirect_id for source in self.redirect.sources),
        ]

    def address_at(self, peer: str) -> str:
        """Return the fixed IP that the private address `peer` stands for, or the port's first."""
        redirect_id, fixed = (
            nft_rules.redirect_id_of(peer),
            [ip.address for ip in self.handler.guest.port.fixed_ips],
        )
        used = (each.address for each in self.redirect.sources if each.redirect_id == redirect_id)
        return next((address for address in (*used, *fixed) if address in fixed), "::")


class TapServices(Protocol):
    """What a mode gives the guests behind the taps."""

    @property
    def metadata(self) -> bool: ...

    @property
    def queries_per_second(self) -> int:
        """Each tap's limit on DNS queries."""

    def guest(self, attachment: Attachment, inventory: Inventory) -> DhcpGuest:
        """Make the guest. One that has no subnets gets neither DHCP nor DNS."""

    def server_macs(self, served: Sequence[DhcpGuest], inventory: Inventory) -> Mapping[str, str]:
        """Map the addresses at which a tap is answered to their MACs, most important first."""

    def routing(self, guest: DhcpGuest) -> Routing: ...


def numbered_servers(
    macs: Mapping[str, str], old: Sequence[ServerAddress] = ()
) -> tuple[ServerAddress, ...]:
    """An address that is also in `old` keeps its number, so its open connections survive."""
    macs = dict(itertools.islice(macs.items(), nft_rules.MAX_SERVERS))
    kept = {each.address: each.number for each in old if each.address in macs}
    free = (number for number in itertools.count() if number not in kept.values())
    return tuple(
        ServerAddress(address, mac, kept[address] if address in kept else next(free))
        for address, mac in macs.items()
    )


class GuestEntryBuilder:
    """Builds the entries. An unchanged tap keeps its last entry, redirect IDs and rules."""

    def __init__(self, services: TapServices) -> None:
        self._services = services
        self._entries: Mapping[Tap, GuestEntry] = {}
        self._groups: Mapping[Tap, Mapping[Tap, Attachment]] = {}
        self._inventory = Inventory()
        self._inherited: Mapping[Tap, tuple[str, TapRedirect]] = {}
        # Start at random: if a firewall restores an earlier worker's rules, their redirect IDs must
        # match no guest.
        self.last_redirect_id = secrets.randbelow(nft_rules.MAX_REDIRECT_ID // 4 * 3)

    def inherit(self, redirects: Mapping[Tap, tuple[str, TapRedirect]], last_id: int) -> None:
        """Continue the previous worker's numbering. Each redirect comes with its port's id."""
        self._inherited, self.last_redirect_id = redirects, last_id

    def build(
        self, attachments: Mapping[Tap, Attachment], inventory: Inventory
    ) -> dict[Tap, GuestEntry]:
        """Build an entry for each enabled port. The switch drops a disabled port's frames."""
        same_gateways = inventory.gateways == self._inventory.gateways
        same = {k for k, n in inventory.networks.items() if self._inventory.networks.get(k) == n}
        groups, entries = _groups(attachments), dict[Tap, GuestEntry]()
        for tap, group in groups.items():
            unchanged = same_gateways and group[tap].port.network_id in same
            if unchanged and _is_built_alike(self._groups.get(tap, {}), group):
                entries[tap] = self._entries[tap]
            elif tap not in entries:
                entries |= self._build_group(group, inventory)
        self._entries, self._groups, self._inventory = entries, groups, inventory
        self._inherited = {}
        return entries

    def _build_group(
        self, group: Mapping[Tap, Attachment], inventory: Inventory
    ) -> dict[Tap, GuestEntry]:
        guests = {tap: self._services.guest(each, inventory) for tap, each in group.items()}
        routings = {tap: self._services.routing(guest) for tap, guest in guests.items()}
        redirects = {tap: self._redirect(tap, guests, routings[tap], inventory) for tap in guests}
        servers4 = {tap: Dhcp4Server(guest) for tap, guest in guests.items()}
        on_taps = [(servers4[tap], each.redirect_id) for tap, each in redirects.items()]
        handlers = {
            tap: FrameHandler(
                servers4[tap], each.redirect_id, each.servers, on_taps, routings[tap].advertisement
            )
            for tap, each in redirects.items()
        }
        return {tap: GuestEntry(tap, handlers[tap], each) for tap, each in redirects.items()}

    def _redirect(
        self, tap: Tap, group: Mapping[Tap, DhcpGuest], routing: Routing, inventory: Inventory
    ) -> TapRedirect:
        guest, siblings = group[tap], [each for key, each in group.items() if key != tap]
        port_id, old = self._inherited.get(tap, ("", None))
        if entry := self._entries.get(tap):
            port_id, old = entry.handler.guest.port.id, entry.redirect
        old = old if port_id == guest.port.id else None
        kept = {(each.mac, each.address): each.redirect_id for each in old.sources} if old else {}
        others = [each.port for each in siblings]
        bonded = allowed_sources.bonded(guest.port, others)
        served = [guest, *(each for each in siblings if each.port in bonded)]
        return TapRedirect(
            redirect_id=old.redirect_id if old else self._new_redirect_id(),
            tap=tap.name,
            index=tap.index,
            dhcp_macs=tuple(each.port.mac for each in served),
            sources=tuple(
                AllowedSource(*each, kept.get(each) or self._new_redirect_id())
                for each in allowed_sources.of(guest.port, others)
            ),
            servers=numbered_servers(
                self._services.server_macs([guest, *siblings], inventory),
                old.servers if old else (),
            ),
            dhcp4=any(each.has_dhcp(4) for each in served),
            dhcp6=any(each.has_dhcp(6) for each in served),
            dns6=any(each.resolves_over_ipv6() for each in served),
            metadata=self._services.metadata,
            queries_per_second=self._services.queries_per_second,
            gateways=routing.gateways,
            router_solicitations=bool(routing.advertisement),
        )

    def _new_redirect_id(self) -> int:
        self.last_redirect_id += 1
        return self.last_redirect_id


def _is_built_alike(old: Mapping[Tap, Attachment], new: Mapping[Tap, Attachment]) -> bool:
    """Whether two groups yield the same entries. An instance's id only decides the grouping."""
    return old.keys() == new.keys() and all(
        (old[tap].port, old[tap].withheld, old[tap].link) == (each.port, each.withheld, each.link)
        for tap, each in new.items()
    )


def _groups(attachments: Mapping[Tap, Attachment]) -> dict[Tap, dict[Tap, Attachment]]:
    """Map each enabled tap to all taps of the same instance on the same network, as in a bond.

    A tenant can write any instance's id into a port of its own, so the project must match too.
    """
    by_key: dict[object, dict[Tap, Attachment]] = {}
    for tap, each in sorted(attachments.items(), key=lambda pair: pair[0].name):
        if each.port.admin_state_up:
            is_known = each.instance_id and not each.withheld and not tap.port_id
            key = (
                (each.instance_id, each.port.project_id, each.port.network_id) if is_known else tap
            )
            by_key.setdefault(key, {})[tap] = each
    return {tap: group for group in by_key.values() for tap in group}
