"""The ports bound to this host and their networks, by calls that change nothing in Neutron.

Each record is parsed by itself, so one that is unusable costs only the guests that depend on it.
"""

import functools
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from metadata_proxy.model.inventory import Inventory, UnusableRecord
from metadata_proxy.model.network import Network, Subnet
from metadata_proxy.model.port import DHCP_OWNER, OVN_METADATA_OWNER, ROUTER_INTERFACES, Port
from metadata_proxy.sources.neutron import routing
from metadata_proxy.sources.neutron.client import RpcClient, RpcMethod, parsing
from metadata_proxy.sources.neutron.fanout import BULK_PULL, DATA
from metadata_proxy.sources.neutron.parsing import Raw, parse_port, parse_subnet
from metadata_proxy.sources.neutron.ports import GET_PORTS

LOG = logging.getLogger(__name__)

GUEST_OWNER = "compute:"

_GET_NETWORKS = RpcMethod("get_networks", version="1.7")
_SUBNET_VERSION = "1.1"
_PARSE_ERRORS = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError)
_REASON_CHARACTERS = 200


def gateway_owners(*, with_gateways: bool, routed_only: bool) -> list[str]:
    routers = ROUTER_INTERFACES if with_gateways or routed_only else ()
    return [DHCP_OWNER, *routers, *[OVN_METADATA_OWNER] * with_gateways]


def get_ports(client: RpcClient, filters: Mapping[str, list[str]], seconds: float) -> list[Port]:
    """Leaves out the ports that cannot be parsed."""
    reply = client.call(GET_PORTS, {"filters": filters}, seconds)
    with parsing("the list of ports"):
        return _ports(reply, [])


def fetch(
    client: RpcClient,
    host: str,
    seconds: float,
    *,
    with_gateways: bool,
    routed_only: bool = False,
    last: Inventory | None = None,
) -> Inventory:
    """A subnet or network that has become unusable stays as it was in `last`. A port never does,
    since it may have gone to another instance.
    """
    unusable: list[UnusableRecord] = []

    def ports_with(filters: Mapping[str, list[str]]) -> tuple[Port, ...]:
        reply = client.call(GET_PORTS, {"filters": filters}, seconds)
        with parsing("the list of ports"):
            return tuple(sorted(_ports(reply, unusable), key=lambda port: port.id))

    # The filter also matches an inactive binding, which is how a migration's target finds it.
    bound = client.call(GET_PORTS, {"filters": {"binding:host_id": [host]}}, seconds)
    with parsing("the list of ports"):
        others = frozenset(_field(raw, "id") for raw in _listed(bound) if not _is_guest(raw))
        ports = {port.id: port for port in _ports([*filter(_is_guest, bound)], unusable)}
    if not (ids := sorted({port.network_id for port in ports.values()})):
        # An empty filter would fetch the whole cloud.
        return Inventory(other_ports=others, unusable=tuple(unusable))

    pull = {"resource_type": "Subnet", "version": _SUBNET_VERSION}
    subnets = client.call(BULK_PULL, pull | {"filter_kwargs": {"network_id": ids}}, seconds)
    fields = ["id", "mtu", "admin_state_up", *routing.NETWORK_FIELDS * routed_only]
    raws = client.call(_GET_NETWORKS, {"filters": {"id": ids}, "fields": fields}, seconds)
    owners = gateway_owners(with_gateways=with_gateways, routed_only=routed_only)
    gateways = ports_with({"network_id": ids, "device_owner": owners})
    with parsing("the list of networks"):
        networks, providers = _networks(raws, subnets, (last or Inventory()).networks, unusable)

    external: tuple[Port, ...] = ()
    routed: frozenset[str] = frozenset()
    if routed_only:
        if routers := routing.router_ids(gateways):
            external = ports_with({"device_id": routers, "device_owner": [routing.ROUTER_GATEWAY]})
        routed = routing.routed_subnets(networks.values(), providers, gateways, external)
    return Inventory(ports, networks, gateways, routed, external, others, tuple(unusable))


def network(raw: Raw, subnets: Sequence[Subnet]) -> Network:
    ordered = tuple(sorted(subnets, key=lambda subnet: subnet.id))
    return Network(raw["id"], ordered, mtu=int(raw["mtu"] or 0), up=bool(raw["admin_state_up"]))


def _field(raw: object, name: str) -> str:
    return str(raw.get(name) or "") if isinstance(raw, Mapping) else ""


def _is_guest(raw: object) -> bool:
    return _field(raw, "device_owner").startswith(GUEST_OWNER)


def _unusable(kind: str, raw: object, error: Exception) -> UnusableRecord:
    network_id = _field(raw, "id" if kind == "network" else "network_id")
    found = UnusableRecord(kind, _field(raw, "id"), network_id, repr(error)[:_REASON_CHARACTERS])
    log_once(found)
    return found


@functools.lru_cache(maxsize=4096)
def log_once(record: UnusableRecord) -> None:
    LOG.warning("Left out a record of Neutron's: %s", record)


def _listed(reply: object) -> list[Any]:
    """A reply of another shape must fail the sync, and not pass for a list of bad records."""
    if not isinstance(reply, list):
        raise TypeError(f"it is a {type(reply).__name__}")
    return reply


def _ports(reply: object, unusable: list[UnusableRecord]) -> list[Port]:
    found = []
    for raw in _listed(reply):
        try:
            found.append(parse_port(raw))
        except _PARSE_ERRORS as error:
            unusable.append(_unusable("port", raw, error))
    return found


def _networks(
    reply: object, pulled: object, last: Mapping[str, Network], unusable: list[UnusableRecord]
) -> tuple[dict[str, Network], set[str]]:
    """The networks by id, and the ids of those that are a provider's."""
    known = {subnet.id: subnet for each in last.values() for subnet in each.subnets}
    subnets: dict[str, list[Subnet]] = {}
    for each in _listed(pulled):
        data = each.get(DATA) if isinstance(each, Mapping) else None
        own = subnets.setdefault(_field(data, "network_id"), [])
        try:
            own.append(_subnet(data))
        except _PARSE_ERRORS as error:
            unusable.append(_unusable("subnet", data, error))
            if subnet := known.get(_field(data, "id")):
                own.append(subnet)
    networks, providers = {}, set()
    for raw in _listed(reply):
        own = sorted(subnets.get(key := _field(raw, "id"), []), key=lambda subnet: subnet.id)
        try:
            networks[key] = network(raw, own)
            if routing.is_provider_network(raw):
                providers.add(key)
        except _PARSE_ERRORS as error:
            unusable.append(_unusable("network", raw, error))
            # With nothing known of it, its guests get no DHCP, but still get their metadata.
            networks[key] = replace(last.get(key, Network(key, (), up=False)), subnets=tuple(own))
    return networks, providers


def _subnet(data: Any) -> Subnet:
    servers = sorted((each[DATA] for each in data["dns_nameservers"]), key=lambda s: s["order"])
    return parse_subnet(
        {
            **data,
            "dns_nameservers": [server["address"] for server in servers],
            "host_routes": [each[DATA] for each in data["host_routes"]],
        }
    )
