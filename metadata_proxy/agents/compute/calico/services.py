"""What Calico mode gives a tap's guest: DHCP, DNS and router advertisements. No I/O.

As with Calico's own agent, the subnet's gateway is the DHCPv4 server and the resolver. So a lease
is the same whichever agent gave it.
"""

import ipaddress
from collections.abc import Sequence
from dataclasses import dataclass, replace

from metadata_proxy.agents.compute.calico.settings import CalicoSettings
from metadata_proxy.agents.compute.guest_entry import SERVER_ADDRESSES, Attachment, Routing
from metadata_proxy.agents.compute.tap_links import TapLink
from metadata_proxy.model.constants import METADATA_V4, METADATA_V6, SERVER_MAC, SERVER_V6
from metadata_proxy.model.inventory import Inventory
from metadata_proxy.model.network import Subnet
from metadata_proxy.protocols.dhcp import policy, values
from metadata_proxy.protocols.dhcp.dhcp_guest import DhcpGuest
from metadata_proxy.protocols.dhcp.extra_opts import DhcpOption
from metadata_proxy.protocols.dhcp.lease_times import lease_seconds
from metadata_proxy.protocols.dhcp.server_addresses import MAX_DHCP_ADDRESSES, DhcpAddress
from metadata_proxy.protocols.link.router_advertisement import LIFETIME, Prefix, RouterAdvertisement

# For a tap that was deleted before it could be read.
_NO_LINK = TapLink(SERVER_MAC, 0)


@dataclass(frozen=True, eq=False)
class RoutedGuest(DhcpGuest):
    """`dhcp_addresses` are its gateways. `advertised` are its IPv6 subnets, with SLAAC's."""

    link: TapLink
    advertised: tuple[Subnet, ...]

    def resolves_over_ipv6(self) -> bool:
        return bool(self.advertised)

    def default_resolvers6(self, subnet: Subnet) -> list[str]:
        return self._dhcp_ports(subnet.id) or [self.identity.ipv6]

    def options6(self, subnet: Subnet) -> tuple[DhcpOption, ...]:
        resolvers = self.default_resolvers6(subnet)
        return policy.subnet_options(
            subnet, self.network, self.dhcp_settings, hop=None, resolvers=resolvers, route_bytes=0
        )


@dataclass(frozen=True)
class RoutedServices:
    """Implements TapServices."""

    settings: CalicoSettings
    metadata: bool

    @property
    def queries_per_second(self) -> int:
        return self.settings.dns.queries_per_second

    def guest(self, attachment: Attachment, inventory: Inventory) -> RoutedGuest:
        port, link = attachment.port, attachment.link or _NO_LINK
        plain = attachment.dhcp_guest(
            inventory,
            self.settings.dhcp_settings,
            local_metadata=self.metadata,
            routes_via_own_address=self.settings.routes_via_own_address,
        )
        own = {ip.address: ip.subnet_id for ip in port.fixed_ips if not attachment.withheld}
        subnets = [each for each in plain.network.subnets if each.id in own.values()]
        plain = replace(
            plain,
            network=replace(plain.network, mtu=link.mtu),
            # The shared address is that of metadata, which Felix may be serving.
            identity=replace(SERVER_ADDRESSES, ipv4=plain.link_local),
            dhcp_addresses=tuple(
                DhcpAddress(each.id, each.gateway, link.mac)
                for each in subnets
                if each.gateway and each.gateway not in own
            )[:MAX_DHCP_ADDRESSES],
        )
        advertised = tuple(each for each in subnets if each.version == 6 and _is_served(each))
        return RoutedGuest(**vars(plain), link=link, advertised=advertised)

    def server_macs(self, served: Sequence[DhcpGuest], inventory: Inventory) -> dict[str, str]:
        """Every address has the tap's MAC, since the host discards frames for any other."""
        guest = _routed(served[0])
        found = [SERVER_V6, *[METADATA_V4, METADATA_V6] * self.metadata, guest.link_local]
        found += [each.address for each in guest.dhcp_addresses]
        return dict.fromkeys(found, guest.link.mac)

    def routing(self, guest: DhcpGuest) -> Routing:
        gateways = tuple(each.address for each in guest.dhcp_addresses if ":" not in each.address)
        return Routing(gateways, _advertisement(_routed(guest)))


def _routed(guest: DhcpGuest) -> RoutedGuest:
    assert isinstance(guest, RoutedGuest)
    return guest


def _is_served(subnet: Subnet) -> bool:
    return subnet.cidr.prefixlen == 64 if policy.is_automatic(subnet) else policy.has_range(subnet)


def _advertisement(guest: RoutedGuest) -> RouterAdvertisement | None:
    if not (guest.advertised and guest.link.link_local):
        return None
    resolvers = (
        address
        for each in guest.advertised
        for address in each.resolvers or guest.default_resolvers6(each)
        if ":" in address and address != "::"
    )
    domain = guest.dhcp_settings.domain
    return RouterAdvertisement(
        source=guest.link.link_local,
        mac=guest.link.mac,
        prefixes=tuple(
            Prefix(ipaddress.IPv6Network(each.cidr), policy.is_automatic(each))
            for each in guest.advertised
        ),
        # A short lease must not let an address expire between two advertisements.
        prefix_lifetime=max(lease_seconds(guest.dhcp_settings), LIFETIME),
        resolvers=tuple(dict.fromkeys(resolvers)),
        search_list=values.domain_bytes(domain) if domain else b"",
    )
