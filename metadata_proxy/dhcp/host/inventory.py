"""The ports bound to this host and their networks, by calls that change nothing in Neutron."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from metadata_proxy.dhcp import model
from metadata_proxy.dhcp.model import Network, Port, Raw, Subnet
from metadata_proxy.neutron.client import Client, Method, parsing
from metadata_proxy.neutron.ports import GET_PORTS, ROUTER_INTERFACES
from metadata_proxy.neutron.pushes import BULK_PULL, DATA

_GET_NETWORKS = Method("get_networks", version="1.7")
_SUBNET_VERSION = "1.1"


@dataclass(frozen=True)
class Inventory:
    """`gateways` are the DHCP ports on these networks, and the router and OVN ports if needed.

    `routed_subnets` are the ids of those with a way out of the cloud, if DNS depends on that.
    """

    ports: Mapping[str, Port] = field(default_factory=dict)
    networks: Mapping[str, Network] = field(default_factory=dict)
    gateways: Sequence[Port] = ()
    routed_subnets: frozenset[str] = frozenset()


def get_ports(client: Client, filters: Mapping[str, list[str]], seconds: float) -> list[Port]:
    reply = client.call(GET_PORTS, {"filters": filters}, seconds)
    with parsing("the list of ports"):
        return [model.parse_port(each) for each in reply]


def fetch(client: Client, host: str, seconds: float, *, with_gateways: bool) -> Inventory:
    """The filter also matches an inactive binding, which is how a migration's target finds it."""
    bound = get_ports(client, {"binding:host_id": [host]}, seconds)
    ports = {port.id: port for port in bound if port.owner.startswith("compute:")}
    if not (ids := sorted({port.network_id for port in ports.values()})):
        return Inventory()  # An empty filter would fetch the whole cloud.
    pull = {"resource_type": "Subnet", "version": _SUBNET_VERSION}
    subnets = client.call(BULK_PULL, pull | {"filter_kwargs": {"network_id": ids}}, seconds)
    wanted = {"filters": {"id": ids}, "fields": ["id", "mtu", "admin_state_up"]}
    networks = client.call(_GET_NETWORKS, wanted, seconds)
    owners = [model.DHCP_OWNER, *[*ROUTER_INTERFACES, model.OVN_METADATA_OWNER] * with_gateways]
    filters = {"network_id": ids, "device_owner": owners}
    gateways = get_ports(client, filters, seconds)
    with parsing("the list of networks"):
        by_network: dict[str, list[Subnet]] = {}
        for each in subnets:
            by_network.setdefault(each[DATA]["network_id"], []).append(_subnet(each[DATA]))
        found = {raw["id"]: network(raw, by_network.get(raw["id"], [])) for raw in networks}
    return Inventory(ports, found, tuple(sorted(gateways, key=lambda port: port.id)))


def network(raw: Raw, subnets: Sequence[Subnet]) -> Network:
    ordered = tuple(sorted(subnets, key=lambda subnet: subnet.id))
    return Network(raw["id"], ordered, mtu=int(raw["mtu"] or 0), up=bool(raw["admin_state_up"]))


def _subnet(data: Mapping[str, Any]) -> Subnet:
    servers = sorted((each[DATA] for each in data["dns_nameservers"]), key=lambda s: s["order"])
    return model.parse_subnet(
        {
            **data,
            "dns_nameservers": [server["address"] for server in servers],
            "host_routes": [each[DATA] for each in data["host_routes"]],
        }
    )
