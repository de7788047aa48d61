"""A guest together with everything that the built-in DHCP server offers it. No I/O."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace

from metadata_proxy.model.constants import METADATA_V4
from metadata_proxy.model.guest import Guest
from metadata_proxy.model.inventory import Inventory
from metadata_proxy.model.network import Route, Subnet
from metadata_proxy.model.port import Port
from metadata_proxy.protocols.dhcp import policy, server_addresses, static_routes
from metadata_proxy.protocols.dhcp.extra_opts import DhcpOption
from metadata_proxy.protocols.dhcp.policy import DhcpSettings, PortOffer, ServicePorts
from metadata_proxy.protocols.dhcp.server_addresses import (
    DhcpAddress,
    ServerChoice,
    SharedServerAddresses,
)

# Routes are sent twice (options 121 and 249). At this size both copies fit in a full frame beside
# the other options, if the file and sname fields are used too.
_ROUTE_BYTES = 480


@dataclass(frozen=True)
class Offer4:
    """A subnet's DHCPv4 options, and the routes that the guest needs to reach the server."""

    options: tuple[DhcpOption, ...]
    required_routes: bytes


@dataclass(frozen=True, eq=False)
class DhcpGuest(Guest):
    """A guest with its DHCP offer.

    `subnets` are the port's subnets in which DHCP is served. `link_local` is the IPv4 server
    address for subnets that have no DHCP port. `local_metadata` says that this agent serves
    metadata too.
    """

    identity: SharedServerAddresses
    offer: PortOffer
    subnets: Mapping[str, Subnet]
    dhcp_settings: DhcpSettings
    dhcp_addresses: tuple[DhcpAddress, ...]
    link_local: str
    service_ports: ServicePorts
    local_metadata: bool
    routes_via_own_address: bool

    def has_dhcp(self, version: int) -> bool:
        return any(subnet.version == version for subnet in self.subnets.values())

    def resolves_over_ipv6(self) -> bool:
        """Whether the guest may send DNS queries over IPv6.

        It may even without DHCPv6: a tenant can name a SLAAC subnet's DHCP port as a resolver.
        """
        has_dhcp_port = any(":" in each.address for each in self.dhcp_addresses)
        return self.has_dhcp(6) or (has_dhcp_port and self.network.up and bool(self.offer.names))

    def server_addresses4(self) -> list[str]:
        """List the addresses that a DHCPv4 request for this server may name."""
        dhcp_ports = (each.address for each in self.dhcp_addresses if ":" not in each.address)
        return [self.identity.ipv4, self.link_local, *dhcp_ports]

    def _dhcp_ports(self, subnet_id: str) -> list[str]:
        return [each.address for each in self.dhcp_addresses if each.subnet_id == subnet_id]

    def server(
        self, subnet_id: str, addressed_to: str = "", *, is_configured: bool = False
    ) -> ServerChoice:
        ports = self._dhcp_ports(subnet_id)
        return server_addresses.choose(
            ports, self.link_local, self.identity.ipv4, addressed_to, is_configured=is_configured
        )

    def offer4(self, subnet_id: str, address: str, server: ServerChoice) -> Offer4:
        subnet = self.subnets[subnet_id]
        required = self._required_routes(subnet, address, server)
        taken = {route.destination for route in required}
        if any(route.destination in taken for route in subnet.routes):
            kept = tuple(route for route in subnet.routes if route.destination not in taken)
            subnet = replace(subnet, routes=kept)
        hop = None if self.local_metadata else self._metadata_hop(subnet, server)
        options = policy.subnet_options(
            subnet,
            self.network,
            self.dhcp_settings,
            hop=None if f"{METADATA_V4}/32" in taken else hop,
            resolvers=server.resolvers,
            route_bytes=_ROUTE_BYTES,
            server_routes=required,
        )
        return Offer4(options, static_routes.encode(required))

    def _metadata_hop(self, subnet: Subnet, server: ServerChoice) -> str | None:
        """Find the next hop to a metadata service elsewhere: on a router or behind a DHCP port."""
        has_port = bool(self._dhcp_ports(subnet.id))
        proxied = has_port and policy.proxies_metadata(
            subnet, self.service_ports, self.dhcp_settings
        )
        return policy.metadata_hop(
            subnet, self.service_ports, server.server_id if proxied else None
        )

    def _required_routes(
        self, subnet: Subnet, address: str, server: ServerChoice
    ) -> tuple[Route, ...]:
        if self._dhcp_ports(subnet.id):
            hops = {METADATA_V4: server.server_id} if self.local_metadata else {}
        else:
            on_link = address if self.routes_via_own_address else policy.ON_LINK
            hops = dict.fromkeys([server.server_id, *server.resolvers], on_link)
            if self.local_metadata:
                hops[METADATA_V4] = on_link
            elif METADATA_V4 in hops:
                hops[METADATA_V4] = self._metadata_hop(subnet, server) or on_link
        return tuple(Route(f"{destination}/32", hop) for destination, hop in hops.items())

    def options6(self, subnet: Subnet) -> tuple[DhcpOption, ...]:
        # Without router advertisements, a guest can reach only the link-local resolver.
        resolvers = [*self._dhcp_ports(subnet.id), self.identity.ipv6]
        return policy.subnet_options(
            subnet, self.network, self.dhcp_settings, hop=None, resolvers=resolvers, route_bytes=0
        )

    @property
    def options(self) -> dict[str, tuple[DhcpOption, ...]]:
        """The options that a guest without a lease is offered, by subnet id."""
        found = {key: self.options6(s) for key, s in self.subnets.items() if s.version == 6}
        for key, name in self.offer.leases:
            if key in self.subnets and ":" not in name.address:
                found[key] = self.offer4(key, name.address, self.server(key)).options
        return found

    def select(
        self, version: int, offered: Iterable[DhcpOption], tags: Collection[str]
    ) -> dict[int, DhcpOption]:
        """Return the options that apply to a request with these tags, by code.

        A later option replaces an earlier one, so the port's options override the subnets'.
        """
        return {
            option.code: option
            for option in (*offered, *self.offer.extras.options)
            if option.version == version
            if all((tag.lstrip("!") in tags) != tag.startswith("!") for tag in option.tags)
        }


def make(
    port: Port,
    inventory: Inventory,
    dhcp_settings: DhcpSettings,
    identity: SharedServerAddresses,
    *,
    local_metadata: bool,
    routes_via_own_address: bool = False,
) -> DhcpGuest:
    network = inventory.networks[port.network_id]
    by_id = {subnet.id: subnet for subnet in network.subnets}
    port_subnets = [by_id[ip.subnet_id] for ip in port.fixed_ips if ip.subnet_id in by_id]
    gateways = [each for each in inventory.gateways if each.network_id == network.id]
    return DhcpGuest(
        port=port,
        network=network,
        identity=identity,
        offer=policy.port_offer(port, by_id, dhcp_settings.domain),
        subnets={
            subnet.id: subnet for subnet in port_subnets if network.up and policy.has_range(subnet)
        },
        dhcp_settings=dhcp_settings,
        dhcp_addresses=server_addresses.dhcp_addresses(port, gateways),
        link_local=server_addresses.link_local_address(port, network, identity.ipv4),
        service_ports=policy.find_service_ports(network, gateways),
        local_metadata=local_metadata,
        routes_via_own_address=routes_via_own_address,
    )
