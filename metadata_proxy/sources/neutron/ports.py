"""Neutron's `get_ports`, and as much of a port as tells whose it is."""

import ipaddress
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from metadata_proxy.sources.neutron.client import RpcClient, RpcMethod, parsing

GET_PORTS = RpcMethod("get_ports")

_NO_PORT = "00000000-0000-0000-0000-000000000000"


@dataclass(frozen=True)
class Port:
    id: str
    network_id: str
    project_id: str
    device_id: str
    device_owner: str
    mac: str
    addresses: tuple[str, ...]
    subnet_ids: tuple[str, ...] = ()


def parse(raw: Mapping[str, Any]) -> Port:
    return Port(
        id=raw["id"],
        network_id=raw["network_id"],
        project_id=raw.get("project_id") or raw.get("tenant_id") or "",
        device_id=raw["device_id"] or "",
        device_owner=raw["device_owner"] or "",
        mac=raw["mac_address"].lower(),
        addresses=tuple(_compressed(each["ip_address"]) for each in raw["fixed_ips"]),
        subnet_ids=tuple(each["subnet_id"] for each in raw["fixed_ips"]),
    )


def _compressed(address: str) -> str:
    return str(ipaddress.IPv6Address(address)) if ":" in address else address


def get_ports(
    client: RpcClient, filters: Mapping[str, object], timeout: float, request_id: str = ""
) -> list[Port]:
    """Neutron ignores filters it does not know, so callers must check each port again."""
    reply = client.call(GET_PORTS, {"filters": filters}, timeout, request_id)
    with parsing("the list of ports"):
        return [parse(raw) for raw in reply]


def ping(client: RpcClient, timeout: float) -> None:
    """The cheapest call that goes the whole way to the database, through the lookups' queue."""
    get_ports(client, {"id": [_NO_PORT]}, timeout)


def look_up_nobody(client: RpcClient, timeout: float) -> None:
    """Like `ping`, but with the filters of a guest's lookup, which join more tables."""
    filters = {"network_id": [_NO_PORT], "fixed_ips": {"ip_address": ["192.0.2.1"]}}
    get_ports(client, filters, timeout)
