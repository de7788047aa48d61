"""A guest as a server on its network's DHCP port sees it, possibly through a relay. No I/O."""

from dataclasses import dataclass

from metadata_proxy.model.network import Route, Subnet
from metadata_proxy.protocols.dhcp import policy
from metadata_proxy.protocols.dhcp.dhcp_guest import DhcpGuest
from metadata_proxy.protocols.dhcp.extra_opts import DhcpOption
from metadata_proxy.protocols.dhcp.server_addresses import ServerChoice


@dataclass(frozen=True, eq=False)
class NetworkGuest(DhcpGuest):
    """`dhcp_addresses` are this server's alone, and `subnets` are those on the guest's link."""

    def server_addresses4(self) -> list[str]:
        return [each.address for each in self.dhcp_addresses if ":" not in each.address]

    def server(
        self, subnet_id: str, addressed_to: str = "", *, is_configured: bool = False
    ) -> ServerChoice:
        # A subnet behind a relay has no address of ours, so name the one that the relay uses.
        own = self._dhcp_ports(subnet_id) or self.server_addresses4()
        server_id = addressed_to if addressed_to in own else own[0]
        return ServerChoice(server_id, self._resolvers(subnet_id, server_id))

    def _resolvers(self, subnet_id: str, own: str) -> tuple[str, ...]:
        agents = self.service_ports.dhcp_addresses.get(subnet_id, ())
        return tuple(agents) if len(agents) > 1 else (own,)

    def _required_routes(
        self, subnet: Subnet, address: str, server: ServerChoice
    ) -> tuple[Route, ...]:
        return ()

    def options6(self, subnet: Subnet) -> tuple[DhcpOption, ...]:
        own = [*self._dhcp_ports(subnet.id), self.identity.global_ipv6 or self.identity.ipv6]
        resolvers = self._resolvers(subnet.id, own[0])
        return policy.subnet_options(
            subnet, self.network, self.dhcp_settings, hop=None, resolvers=resolvers, route_bytes=0
        )
