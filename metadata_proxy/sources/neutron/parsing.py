"""Parse Neutron's records into the model's. The only I/O is logging a record that is left out."""

import contextlib
import functools
import ipaddress
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any, TypeVar

from metadata_proxy.model.addresses import (
    checked_address,
    checked_cidr,
    checked_mac,
    checked_resolver,
    checked_route,
)
from metadata_proxy.model.ids import checked_id
from metadata_proxy.model.inventory import UnusableRecord
from metadata_proxy.model.network import Network, NetworkSnapshot, Route, Subnet
from metadata_proxy.model.port import AddressPair, FixedIp, Port, TenantOption

LOG = logging.getLogger(__name__)
_Parsed = TypeVar("_Parsed")
Raw = Mapping[str, Any]

# The key under which a serialised oslo.versionedobjects object holds its fields.
DATA = "versioned_object.data"

_PARSE_ERRORS = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError)
_REASON_CHARACTERS = 200


def _route(raw: Raw) -> Route:
    return checked_route(raw["destination"], raw["nexthop"])


def _usable(
    what: str, parse: Callable[[Any], _Parsed], raws: Iterable[Any], owner_id: str
) -> tuple[_Parsed, ...]:
    """Parse a list and skip its bad items, so that one tenant's record cannot fail a whole sync."""
    found = []
    for raw in raws:
        try:
            found.append(parse(raw))
        except ValueError as error:
            LOG.warning("Left out a %s of %s: %r", what, owner_id, error)
    return tuple(found)


def _address_pair(raw: Raw) -> AddressPair:
    return AddressPair(checked_mac(raw["mac_address"]), checked_cidr(raw["ip_address"]))


def parse_port_owner(raw: Raw) -> Port:
    """Parse only what shows whose a port is, so that an odd DHCP field cannot fail a lookup.

    The fields are not validated, and must not be put in commands, rules or files.
    """
    return Port(
        id=raw["id"],
        network_id=raw["network_id"],
        mac=raw["mac_address"].lower(),
        fixed_ips=tuple(
            FixedIp(ip["subnet_id"], _compressed(ip["ip_address"])) for ip in raw["fixed_ips"]
        ),
        owner=raw["device_owner"] or "",
        device_id=raw["device_id"] or "",
        project_id=raw.get("project_id") or raw.get("tenant_id") or "",
        host=raw.get("binding:host_id") or "",
    )


def parse_port_state(raw: Raw) -> Port:
    """Like `parse_port_owner`, but with the state that an operator's search needs."""
    created_at = None
    with contextlib.suppress(KeyError, TypeError, ValueError):
        created_at = datetime.fromisoformat(raw["created_at"]).replace(tzinfo=UTC).timestamp()
    return replace(
        parse_port_owner(raw),
        active=raw.get("status") == "ACTIVE",
        admin_state_up=raw.get("admin_state_up") is not False,
        vif_type=text_field(raw, "binding:vif_type"),
        created_at=created_at,
    )


def parse_port(raw: Raw) -> Port:
    pairs = raw.get("allowed_address_pairs") or ()
    names = {
        each["ip_address"]: (each["hostname"], each["fqdn"])
        for each in raw.get("dns_assignment") or ()
    }
    return Port(
        id=checked_id(raw["id"]),
        network_id=checked_id(raw["network_id"]),
        mac=checked_mac(raw["mac_address"]),
        fixed_ips=tuple(
            FixedIp(
                ip["subnet_id"], checked_address(ip["ip_address"]), *names.get(ip["ip_address"], ())
            )
            for ip in raw["fixed_ips"]
        ),
        owner=raw["device_owner"] or "",
        device_id=raw["device_id"] or "",
        project_id=raw.get("project_id") or raw.get("tenant_id") or "",
        options=tuple(
            TenantOption(str(o["opt_name"]), o["opt_value"] or "", int(o.get("ip_version") or 4))
            for o in raw.get("extra_dhcp_opts") or ()
        ),
        revision=raw.get("revision_number") or 0,
        active=raw.get("status") == "ACTIVE",
        admin_state_up=raw.get("admin_state_up") is not False,
        port_security=raw.get("port_security_enabled") is not False,
        address_pairs=_usable("address pair", _address_pair, pairs, raw["id"]),
        host=raw.get("binding:host_id") or "",
    )


def parse_subnet(raw: Raw, *, local: bool = True) -> Subnet:
    return Subnet(
        id=checked_id(raw["id"]),
        cidr=ipaddress.ip_network(raw["cidr"], strict=False),
        dhcp=bool(raw["enable_dhcp"]),
        gateway=checked_address(raw["gateway_ip"]) if raw.get("gateway_ip") else None,
        resolvers=_usable("resolver", checked_resolver, raw["dns_nameservers"], raw["id"]),
        routes=_usable("host route", _route, raw["host_routes"], raw["id"]),
        address_mode=raw.get("ipv6_address_mode"),
        ra_mode=raw.get("ipv6_ra_mode"),
        delegated=raw.get("subnetpool_id") == "prefix_delegation",
        segment_id=raw.get("segment_id"),
        local=local,
    )


def parse_snapshot(raw: Raw) -> NetworkSnapshot:
    subnets = [parse_subnet(each) for each in raw["subnets"]]
    subnets += [parse_subnet(each, local=False) for each in raw.get("non_local_subnets") or ()]
    network = Network(
        id=checked_id(raw["id"]),
        subnets=tuple(sorted(subnets, key=lambda subnet: (not subnet.local, subnet.id))),
        mtu=raw.get("mtu") or 0,
        project_id=raw.get("project_id") or raw.get("tenant_id") or "",
        up=bool(raw["admin_state_up"]),
        segments=tuple(
            (each["id"], int(each.get("segmentation_id") or 0))
            for each in raw.get("segments") or ()
        ),
    )
    ports = _usable("port", parse_port, raw["ports"], network.id)
    return NetworkSnapshot(network, {port.id: port for port in ports})


@dataclass(frozen=True, slots=True)
class FanoutEvent:
    """A changed port, subnet or network. The event for a deletion has only the kind and id."""

    kind: str
    id: str
    network_id: str = ""
    project_id: str = ""
    owner: str = ""
    device_id: str = ""
    hosts: frozenset[str] = frozenset()
    mac: str = ""
    addresses: frozenset[str] = frozenset()
    admin_state_up: bool = True


def parse_event(kind: str, data: Mapping[str, Any]) -> FanoutEvent:
    def each(name: str, field: str) -> Iterator[str]:
        return (str(item[DATA].get(field)) for item in data.get(name) or ())

    return FanoutEvent(
        kind,
        data["id"],
        network_id=data.get("network_id") or "",
        project_id=data.get("project_id") or "",
        owner=data.get("device_owner") or "",
        device_id=data.get("device_id") or "",
        hosts=frozenset(each("bindings", "host")),
        mac=str(data.get("mac_address") or "").lower(),
        addresses=frozenset(map(_compressed, each("fixed_ips", "ip_address"))),
        admin_state_up=data.get("admin_state_up") is not False,
    )


def _compressed(address: str) -> str:
    try:
        return str(ipaddress.IPv6Address(address)) if ":" in address else address
    except ValueError:
        return address


def parse_network(raw: Raw, subnets: Sequence[Subnet]) -> Network:
    ordered = tuple(sorted(subnets, key=lambda subnet: subnet.id))
    return Network(raw["id"], ordered, mtu=int(raw["mtu"] or 0), up=bool(raw["admin_state_up"]))


def text_field(raw: object, name: str) -> str:
    return str(raw.get(name) or "") if isinstance(raw, Mapping) else ""


def _unusable(kind: str, raw: object, error: Exception) -> UnusableRecord:
    network_id = text_field(raw, "id" if kind == "network" else "network_id")
    found = UnusableRecord(
        kind, text_field(raw, "id"), network_id, repr(error)[:_REASON_CHARACTERS]
    )
    log_once(found)
    return found


@functools.lru_cache(maxsize=4096)
def log_once(record: UnusableRecord) -> None:
    LOG.warning("Left out a record of Neutron's: %s", record)


def checked_list(reply: object) -> list[Any]:
    """Raise TypeError unless the reply is a list. Skipping it would look like an empty list."""
    if not isinstance(reply, list):
        raise TypeError(f"it is a {type(reply).__name__}")
    return reply


def parse_usable_ports(reply: object, unusable: list[UnusableRecord]) -> list[Port]:
    found = []
    for raw in checked_list(reply):
        try:
            found.append(parse_port(raw))
        except _PARSE_ERRORS as error:
            unusable.append(_unusable("port", raw, error))
    return found


def parse_revisions(reply: object) -> dict[str, int]:
    """Return the revision numbers of a list of records, by id. A record without one is left out."""
    return {
        text_field(raw, "id"): number
        for raw in checked_list(reply)
        if isinstance(raw, Mapping) and isinstance(number := raw.get("revision_number"), int)
    }


def parse_usable_subnets(
    pulled: object, last: Mapping[str, Network], unusable: list[UnusableRecord]
) -> dict[str, tuple[Subnet, ...]]:
    """Return the subnets by network id. An unusable subnet keeps its version in `last`."""
    known = {subnet.id: subnet for each in last.values() for subnet in each.subnets}
    subnets: dict[str, list[Subnet]] = {}
    for each in checked_list(pulled):
        data = each.get(DATA) if isinstance(each, Mapping) else None
        of_network = subnets.setdefault(text_field(data, "network_id"), [])
        try:
            of_network.append(_pulled_subnet(data))
        except _PARSE_ERRORS as error:
            unusable.append(_unusable("subnet", data, error))
            if subnet := known.get(text_field(data, "id")):
                of_network.append(subnet)
    return {key: tuple(sorted(each, key=lambda s: s.id)) for key, each in subnets.items()}


def parse_usable_networks(
    reply: object, pulled: object, last: Mapping[str, Network], unusable: list[UnusableRecord]
) -> tuple[dict[str, Network], set[str]]:
    """Return the networks by id, and the ids of the provider networks among them.

    A record that cannot be parsed is added to `unusable`, and its version in `last` is kept.
    """
    subnets = parse_usable_subnets(pulled, last, unusable)
    networks, providers = {}, set()
    for raw in checked_list(reply):
        of_network = subnets.get(key := text_field(raw, "id"), ())
        try:
            networks[key] = parse_network(raw, of_network)
            if is_provider_network(raw):
                providers.add(key)
        except _PARSE_ERRORS as error:
            unusable.append(_unusable("network", raw, error))
            # A network that was never usable counts as down: no DHCP, but metadata still works.
            networks[key] = replace(last.get(key, Network(key, (), up=False)), subnets=of_network)
    return networks, providers


def _pulled_subnet(data: Any) -> Subnet:
    servers = sorted((each[DATA] for each in data["dns_nameservers"]), key=lambda s: s["order"])
    return parse_subnet(
        {
            **data,
            "dns_nameservers": [server["address"] for server in servers],
            "host_routes": [each[DATA] for each in data["host_routes"]],
        }
    )


def is_provider_network(raw: Raw) -> bool:
    """Return whether the network is the operator's, and so may have a physical router.

    A physical network alone does not show that, since projects' VLAN networks have one too. But by
    default only an administrator can make a network external, shared, flat or multi-segment.
    """
    segments = raw.get("segments") or [raw]
    physical = [each for each in segments if each.get("provider:physical_network")]
    is_flat = any(each.get("provider:network_type") == "flat" for each in physical)
    is_shared = bool(physical and raw.get("shared"))
    return bool(raw.get("router:external")) or is_flat or is_shared or len(physical) > 1
