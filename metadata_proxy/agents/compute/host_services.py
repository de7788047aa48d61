"""What host mode gives a tap's guest: DHCP, DNS and, unless routers do that, metadata. No I/O."""

from collections.abc import Sequence
from dataclasses import dataclass

from metadata_proxy.agents.compute.guest_entry import Attachment, Routing
from metadata_proxy.agents.compute.settings import HostSettings
from metadata_proxy.model.constants import METADATA_V6, SERVER_MAC, SERVER_V4, SERVER_V6
from metadata_proxy.model.inventory import Inventory
from metadata_proxy.protocols.dhcp.dhcp_guest import DhcpGuest


def server_macs(served: Sequence[DhcpGuest]) -> dict[str, str]:
    dhcp_ports = {each.address: each.mac for guest in served for each in guest.dhcp_addresses}
    # A network node's agent has the metadata addresses on its DHCP port. Using that port's MAC
    # keeps a guest's neighbour cache valid if such an agent takes over.
    metadata_mac = next(iter(dhcp_ports.values()), SERVER_MAC)
    macs = dict.fromkeys([SERVER_V4, METADATA_V6], metadata_mac)
    for address in SERVER_V6, *(guest.link_local for guest in served):
        macs.setdefault(address, SERVER_MAC)
    return macs | dhcp_ports


@dataclass(frozen=True)
class HostServices:
    """Implements TapServices."""

    settings: HostSettings
    metadata: bool

    @property
    def queries_per_second(self) -> int:
        return self.settings.dns.queries_per_second

    def guest(self, attachment: Attachment, inventory: Inventory) -> DhcpGuest:
        return attachment.dhcp_guest(
            inventory,
            self.settings.dhcp_settings,
            local_metadata=self.metadata,
            routes_via_own_address=self.settings.routes_via_own_address,
        )

    def server_macs(self, served: Sequence[DhcpGuest], inventory: Inventory) -> dict[str, str]:
        return server_macs(served)

    def routing(self, guest: DhcpGuest) -> Routing:
        return Routing()
