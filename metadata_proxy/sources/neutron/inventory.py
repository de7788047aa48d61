"""Read the ports that are bound to one host, with their networks. No call changes anything."""

from collections.abc import Mapping
from dataclasses import dataclass

from metadata_proxy.model.inventory import Inventory, UnusableRecord
from metadata_proxy.model.port import DHCP_OWNER, OVN_METADATA_OWNER, ROUTER_INTERFACES, Port
from metadata_proxy.sources.neutron import routing
from metadata_proxy.sources.neutron.client import RpcClient, RpcMethod, parsing
from metadata_proxy.sources.neutron.fanout import BULK_PULL
from metadata_proxy.sources.neutron.parsing import (
    checked_list,
    parse_usable_networks,
    parse_usable_ports,
    text_field,
)
from metadata_proxy.sources.neutron.port_finder import GET_PORTS

GUEST_OWNER = "compute:"

_GET_NETWORKS = RpcMethod("get_networks", version="1.7")
_SUBNET_VERSION = "1.1"


@dataclass(frozen=True)
class InventoryScope:
    """What a host's sync reads besides its guests' ports, their networks and the DHCP ports.

    `with_gateways` adds the router and OVN ports through which guests reach metadata.
    `routed_only` adds what shows whether a subnet has a route out of the cloud.
    """

    host: str
    with_gateways: bool = False
    routed_only: bool = False

    @property
    def gateway_owners(self) -> list[str]:
        routers = ROUTER_INTERFACES if self.with_gateways or self.routed_only else ()
        return [DHCP_OWNER, *routers, *[OVN_METADATA_OWNER] * self.with_gateways]


def fetch(client: RpcClient, scope: InventoryScope, seconds: float, last: Inventory) -> Inventory:
    """Read the inventory. A subnet or network that has become unusable stays as it was in `last`.

    An unusable port is left out instead, because it may have moved to another instance.
    """
    routed_only = scope.routed_only
    unusable: list[UnusableRecord] = []

    def ports_with(filters: Mapping[str, list[str]]) -> tuple[Port, ...]:
        reply = client.call(GET_PORTS, {"filters": filters}, seconds)
        with parsing("the list of ports"):
            return tuple(sorted(parse_usable_ports(reply, unusable), key=lambda port: port.id))

    # This filter also matches inactive bindings, so a live migration's target finds the port.
    bound = client.call(GET_PORTS, {"filters": {"binding:host_id": [scope.host]}}, seconds)
    with parsing("the list of ports"):
        others = frozenset(
            text_field(raw, "id") for raw in checked_list(bound) if not _is_guest(raw)
        )
        ports = {
            port.id: port for port in parse_usable_ports([*filter(_is_guest, bound)], unusable)
        }
    if not (ids := sorted({port.network_id for port in ports.values()})):
        # An empty filter would fetch the whole cloud.
        return Inventory(other_ports=others, unusable=tuple(unusable))

    pull = {"resource_type": "Subnet", "version": _SUBNET_VERSION}
    subnets = client.call(BULK_PULL, pull | {"filter_kwargs": {"network_id": ids}}, seconds)
    fields = ["id", "mtu", "admin_state_up", *routing.NETWORK_FIELDS * routed_only]
    raws = client.call(_GET_NETWORKS, {"filters": {"id": ids}, "fields": fields}, seconds)
    gateways = ports_with({"network_id": ids, "device_owner": scope.gateway_owners})
    with parsing("the list of networks"):
        networks, providers = parse_usable_networks(raws, subnets, last.networks, unusable)

    external: tuple[Port, ...] = ()
    routed: frozenset[str] = frozenset()
    if routed_only:
        if routers := routing.router_ids(gateways):
            external = ports_with({"device_id": routers, "device_owner": [routing.ROUTER_GATEWAY]})
        routed = routing.routed_subnets(networks.values(), providers, gateways, external)
    return Inventory(ports, networks, gateways, routed, external, others, tuple(unusable))


def _is_guest(raw: object) -> bool:
    return text_field(raw, "device_owner").startswith(GUEST_OWNER)
