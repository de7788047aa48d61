"""Parse Neutron's networks, subnets and ports into the model's records. No I/O."""

import ipaddress
import logging
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from metadata_proxy.model.constants import MAC
from metadata_proxy.model.ids import checked_id
from metadata_proxy.model.network import Network, NetworkSnapshot, Route, Subnet
from metadata_proxy.model.port import AddressPair, FixedIp, Port, TenantOption

LOG = logging.getLogger(__name__)
_Parsed = TypeVar("_Parsed")
Raw = Mapping[str, Any]


def _address(text: str) -> str:
    if "%" in text:
        raise ValueError(f"{text!r} has a scope")
    return str(ipaddress.ip_address(text))


def _resolver(text: str) -> str:
    """A scope means nothing to any other machine."""
    return _address(text.partition("%")[0])


def _route(raw: Raw) -> Route:
    destination = ipaddress.ip_network(raw["destination"], strict=False)
    if "%" in raw["destination"]:
        raise ValueError(f"{raw['destination']!r} has a scope")
    return Route(str(destination), _address(raw["nexthop"]))


def _usable(
    what: str, parse: Callable[[Any], _Parsed], raws: Iterable[Any], owner_id: str
) -> tuple[_Parsed, ...]:
    """A sync lists all networks in one reply, which one tenant's odd record must not spoil."""
    found = []
    for raw in raws:
        try:
            found.append(parse(raw))
        except ValueError as error:
            LOG.warning("Left out a %s of %s: %r", what, owner_id, error)
    return tuple(found)


def _mac(text: str) -> str:
    if not MAC.fullmatch(mac := text.lower()):
        raise ValueError(f"{mac!r} is not a MAC")
    return mac


def _address_pair(raw: Raw) -> AddressPair:
    if "%" in raw["ip_address"]:
        raise ValueError(f"{raw['ip_address']!r} has a scope")
    address = ipaddress.ip_network(raw["ip_address"], strict=False)
    return AddressPair(_mac(raw["mac_address"]), address)


def parse_port(raw: Raw) -> Port:
    pairs = raw.get("allowed_address_pairs") or ()
    names = {
        each["ip_address"]: (each["hostname"], each["fqdn"])
        for each in raw.get("dns_assignment") or ()
    }
    return Port(
        id=checked_id(raw["id"]),
        network_id=checked_id(raw["network_id"]),
        mac=_mac(raw["mac_address"]),
        fixed_ips=tuple(
            FixedIp(ip["subnet_id"], _address(ip["ip_address"]), *names.get(ip["ip_address"], ()))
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
    )


def parse_subnet(raw: Raw, *, local: bool = True) -> Subnet:
    return Subnet(
        id=checked_id(raw["id"]),
        cidr=ipaddress.ip_network(raw["cidr"], strict=False),
        dhcp=bool(raw["enable_dhcp"]),
        gateway=_address(raw["gateway_ip"]) if raw.get("gateway_ip") else None,
        resolvers=_usable("resolver", _resolver, raw["dns_nameservers"], raw["id"]),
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
