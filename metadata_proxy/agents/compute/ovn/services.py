"""What a guest is given under OVN: metadata, and the neighbour replies that lead to it. No I/O."""

import ipaddress
from collections.abc import Sequence
from dataclasses import replace

from metadata_proxy.agents.compute.guest_entry import SERVER_ADDRESSES, Attachment, Routing
from metadata_proxy.model.constants import METADATA_V4, METADATA_V6, SERVER_MAC
from metadata_proxy.model.inventory import Inventory
from metadata_proxy.model.port import Port
from metadata_proxy.protocols.dhcp import dhcp_guest
from metadata_proxy.protocols.dhcp.dhcp_guest import DhcpGuest
from metadata_proxy.protocols.dhcp.policy import DhcpSettings


class OvnServices:
    """Implements TapServices. The OVN source lists no subnets, so no guest gets DHCP or DNS."""

    metadata, queries_per_second = True, 1

    def guest(self, attachment: Attachment, inventory: Inventory) -> DhcpGuest:
        guest = dhcp_guest.make(
            attachment.port, inventory, DhcpSettings(), SERVER_ADDRESSES, local_metadata=True
        )
        return replace(guest, is_withheld=attachment.withheld)

    def server_macs(self, served: Sequence[DhcpGuest], inventory: Inventory) -> dict[str, str]:
        """OVN's lease routes metadata through the localport, but OVN does not always answer ARP.

        All replies name the localport's MAC, so a guest's neighbour cache survives a roll back.
        """
        port = served[0].port
        on_network = [each for each in inventory.gateways if each.network_id == port.network_id]
        localports = [each for each in on_network if port.localport_id in ("", each.id)]
        hops = {ip.address: each.mac for each in localports for ip in each.fixed_ips}
        own = {ip.address for each in served for ip in each.port.fixed_ips}
        nearest = sorted(
            (address for address in hops.keys() - own if ":" not in address),
            key=lambda address: (_distance(address, port), address),
        )
        mac = hops[nearest[0]] if nearest else localports[0].mac if localports else SERVER_MAC
        return {METADATA_V4: mac, METADATA_V6: mac} | {each: hops[each] for each in nearest}

    def routing(self, guest: DhcpGuest) -> Routing:
        return Routing()


def _distance(address: str, port: Port) -> int:
    """Smallest for an address in one of the port's subnets, which shares the longest prefix."""
    own = (ipaddress.ip_address(ip.address) for ip in port.fixed_ips if ":" not in ip.address)
    return min((int(each) ^ int(ipaddress.ip_address(address)) for each in own), default=0)
