"""Read the ports that are bound to one host, with their networks. No call changes anything."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from metadata_proxy.model.inventory import Inventory, UnusableRecord
from metadata_proxy.model.port import DHCP_OWNER, OVN_METADATA_OWNER, ROUTER_INTERFACES, Port
from metadata_proxy.sources.neutron import routing
from metadata_proxy.sources.neutron.client import RpcClient, RpcMethod, parsing
from metadata_proxy.sources.neutron.fanout import BULK_PULL
from metadata_proxy.sources.neutron.parsing import (
    checked_list,
    parse_revisions,
    parse_usable_networks,
    parse_usable_ports,
    parse_usable_subnets,
    text_field,
)
from metadata_proxy.sources.neutron.port_finder import GET_PORTS

GUEST_OWNER = "compute:"

_GET_NETWORKS = RpcMethod("get_networks", version="1.7")
_SUBNET_VERSION = "1.1"
# A check finds a network whose revision number has risen by up to this much since the last sync.
_REVISIONS_AHEAD = 256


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
        return _ports_with(client, filters, seconds, unusable)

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

    subnets = _pull_subnets(client, ids, seconds)
    fields = ["id", "mtu", "admin_state_up", "revision_number"]
    fields += routing.NETWORK_FIELDS if routed_only else ()
    raws = client.call(_GET_NETWORKS, {"filters": {"id": ids}, "fields": fields}, seconds)
    gateways = ports_with({"network_id": ids, "device_owner": scope.gateway_owners})
    with parsing("the list of networks"):
        networks, providers = parse_usable_networks(raws, subnets, last.networks, unusable)
        revisions = parse_revisions(raws)

    external: tuple[Port, ...] = ()
    routed: frozenset[str] = frozenset()
    if routed_only:
        if routers := routing.router_ids(gateways):
            external = ports_with({"device_id": routers, "device_owner": [routing.ROUTER_GATEWAY]})
        routed = routing.routed_subnets(networks.values(), providers, gateways, external)
    return Inventory(
        ports, networks, gateways, routed, external, others, tuple(unusable), revisions
    )


def has_changed(
    client: RpcClient,
    scope: InventoryScope,
    seconds: float,
    known: Inventory,
    port_ids: Collection[str],
) -> bool:
    """Return whether Neutron differs from `known` in anything that these ports' leases rest on.

    Unlike a sync, this reads only a few records, and finds each by an index. Subnets are compared
    in full, because a change of their DNS servers or host routes raises no revision number.
    """
    asking = [known.ports[each] for each in port_ids if each in known.ports]
    # One port of a bond can ask for the lease of another.
    bonds = {(port.network_id, port.device_id or port.id) for port in asking}
    ports = {p for p in known.ports.values() if (p.network_id, p.device_id or p.id) in bonds}
    if not (ids := sorted({port.network_id for port in ports})):
        return False

    def ports_differ(filters: Mapping[str, list[str]], expected: set[Port]) -> bool:
        return set(_ports_with(client, filters, seconds, [])) != expected

    gateways = {port for port in known.gateways if port.network_id in ids}
    return (
        ports_differ({"id": sorted(port.id for port in ports)}, ports)
        or _networks_differ(client, ids, seconds, known.network_revisions)
        or _subnets_differ(client, ids, seconds, known)
        or ports_differ({"network_id": ids, "device_owner": scope.gateway_owners}, gateways)
    )


def _networks_differ(
    client: RpcClient, ids: list[str], seconds: float, known: Mapping[str, int]
) -> bool:
    if not all(each in known for each in ids):
        return True
    # Neutron has no filter for "newer than". An empty reply costs it a third of one with a network.
    newer = {known[each] + step for each in ids for step in range(1, _REVISIONS_AHEAD + 1)}
    filters = {"id": ids, "revision_number": sorted(newer)}
    arguments = {"filters": filters, "fields": ["id", "revision_number"]}
    reply = client.call(_GET_NETWORKS, arguments, seconds)
    with parsing("the list of networks"):
        return not parse_revisions(reply).items() <= known.items()


def _subnets_differ(client: RpcClient, ids: list[str], seconds: float, known: Inventory) -> bool:
    pulled = _pull_subnets(client, ids, seconds)
    with parsing("the list of subnets"):
        found = parse_usable_subnets(pulled, known.networks, [])
    return any(found.get(each, ()) != known.networks[each].subnets for each in ids)


def _ports_with(
    client: RpcClient,
    filters: Mapping[str, list[str]],
    seconds: float,
    unusable: list[UnusableRecord],
) -> tuple[Port, ...]:
    reply = client.call(GET_PORTS, {"filters": filters}, seconds)
    with parsing("the list of ports"):
        return tuple(sorted(parse_usable_ports(reply, unusable), key=lambda port: port.id))


def _pull_subnets(client: RpcClient, network_ids: list[str], seconds: float) -> object:
    pull = {"resource_type": "Subnet", "version": _SUBNET_VERSION}
    return client.call(BULK_PULL, pull | {"filter_kwargs": {"network_id": network_ids}}, seconds)


def _is_guest(raw: object) -> bool:
    return text_field(raw, "device_owner").startswith(GUEST_OWNER)
