"""Decide which subnets have a route out of the cloud, for `host_dns_forwarding = routed`."""

from collections.abc import Collection, Iterable, Sequence

from metadata_proxy.model.network import Network
from metadata_proxy.model.port import ROUTER_INTERFACES, Port

ROUTER_GATEWAY = "network:router_gateway"
NETWORK_FIELDS = (
    "router:external",
    "shared",
    "provider:network_type",
    "provider:physical_network",
    "segments",
)


def router_ids(ports: Iterable[Port]) -> list[str]:
    return sorted({port.device_id for port in ports if port.owner in ROUTER_INTERFACES} - {""})


def routed_subnets(
    networks: Iterable[Network],
    provider_ids: Collection[str],
    ports: Sequence[Port],
    router_gateways: Iterable[Port],
) -> frozenset[str]:
    """Return the ids of the subnets whose gateway leads out of the cloud.

    On a provider network, a gateway that is not a Neutron router is assumed to be a physical one.
    """
    connected = {port.device_id for port in router_gateways if port.admin_state_up}
    leads_out = {
        (ip.subnet_id, ip.address): port.admin_state_up and port.device_id in connected
        for port in ports
        if port.owner in ROUTER_INTERFACES
        for ip in port.fixed_ips
    }
    return frozenset(
        subnet.id
        for network in networks
        for subnet in network.subnets
        if subnet.gateway and leads_out.get((subnet.id, subnet.gateway), network.id in provider_ids)
    )
