"""Which subnets have a way out of the cloud, as far as Neutron's RPC API tells. No I/O."""

from collections.abc import Collection, Iterable, Sequence

from metadata_proxy.model.network import Network
from metadata_proxy.model.port import ROUTER_INTERFACES, Port
from metadata_proxy.sources.neutron.parsing import Raw

ROUTER_GATEWAY = "network:router_gateway"
NETWORK_FIELDS = (
    "router:external",
    "shared",
    "provider:network_type",
    "provider:physical_network",
    "segments",
)


def is_provider_network(raw: Raw) -> bool:
    """Projects' own VLAN networks have a physical network too, so that alone proves nothing.

    Under Neutron's default policy, only an administrator can make one external, shared or flat,
    or give it several segments.
    """
    segments = raw.get("segments") or [raw]
    physical = [each for each in segments if each.get("provider:physical_network")]
    is_flat = any(each.get("provider:network_type") == "flat" for each in physical)
    is_shared = bool(physical and raw.get("shared"))
    return bool(raw.get("router:external")) or is_flat or is_shared or len(physical) > 1


def router_ids(ports: Iterable[Port]) -> list[str]:
    return sorted({port.device_id for port in ports if port.owner in ROUTER_INTERFACES} - {""})


def routed_subnets(
    networks: Iterable[Network],
    provider_ids: Collection[str],
    ports: Sequence[Port],
    router_gateways: Iterable[Port],
) -> frozenset[str]:
    """On a provider's network, a gateway that is no Neutron router is taken for a physical one."""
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
