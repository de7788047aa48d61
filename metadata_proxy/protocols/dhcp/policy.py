"""Decide what DHCP offers a port. dnsmasq mode and host mode share this policy. No I/O."""

import functools
import ipaddress
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from metadata_proxy.model.constants import METADATA_V4
from metadata_proxy.model.dns_names import DnsName, names
from metadata_proxy.model.network import SLAAC, STATEFUL, STATELESS, Network, Route, Subnet
from metadata_proxy.model.port import DHCP_OWNER, OVN_METADATA_OWNER, ROUTER_INTERFACES, Port
from metadata_proxy.protocols.dhcp import extra_opts, values
from metadata_proxy.protocols.dhcp.extra_opts import DhcpOption, ExtraDhcpOpts

ON_LINK = "0.0.0.0"
FOREVER = -1

ROUTER, RESOLVERS, ROUTES, WINDOWS_ROUTES = 3, 6, 121, 249
RESOLVERS_V6, SEARCH_V6 = 23, 24

MAX_RESOLVERS = 20

_DEFAULT = "0.0.0.0/0"
_SHORTEST_ROUTE_BYTES = 5


@dataclass(frozen=True)
class DhcpSettings:
    """The operator's DHCP options. Times are in seconds; a timer of 0 gets the server's default."""

    domain: str = "openstacklocal"
    lease: int = 86400
    renewal: int = 0
    rebinding: int = 0
    broadcast: bool = False
    address_lists: bool = False
    force_metadata: bool = False
    isolated_metadata: bool = False
    metadata_network: bool = False


@dataclass(frozen=True)
class ServicePorts:
    """A network's routers, DHCP ports and OVN metadata ports, each by subnet id."""

    routers: Mapping[str, str]
    dhcp_addresses: Mapping[str, Sequence[str]]
    ovn_metadata: Mapping[str, str]


@dataclass(frozen=True, slots=True)
class PortOffer:
    """A port's DNS names, leases and extra options.

    `leases` holds each address that DHCP assigns, after its subnet's id.
    """

    names: tuple[DnsName, ...] = ()
    leases: tuple[tuple[str, DnsName], ...] = ()
    stateless: bool = False
    extras: ExtraDhcpOpts = ExtraDhcpOpts()  # noqa: RUF009 - frozen


def has_range(subnet: Subnet) -> bool:
    """Whether DHCP answers on the subnet at all."""
    if subnet.version == 4 or not subnet.dhcp:
        return subnet.dhcp
    unset = not (subnet.address_mode or subnet.ra_mode)
    by_dhcp = unset or subnet.address_mode in (STATEFUL, STATELESS)
    return by_dhcp and subnet.cidr.prefixlen >= 64


def is_automatic(subnet: Subnet) -> bool:
    """Whether guests configure their own addresses, by SLAAC."""
    return subnet.address_mode in (SLAAC, STATELESS)


def port_offer(port: Port, subnets: Mapping[str, Subnet], domain: str) -> PortOffer:
    if not (all_names := names(port, domain)):
        return PortOffer()
    placed = [
        (subnet, name)
        for ip, name in zip(port.fixed_ips, all_names, strict=True)
        if (subnet := subnets.get(ip.subnet_id)) and subnet.dhcp
    ]
    return PortOffer(
        names=all_names,
        leases=tuple((subnet.id, name) for subnet, name in placed if not is_automatic(subnet)),
        stateless=any(subnet.address_mode == STATELESS for subnet, _ in placed),
        extras=extra_opts.read(port),
    )


def find_service_ports(network: Network, ports: Iterable[Port]) -> ServicePorts:
    gateways = {subnet.id: subnet.gateway for subnet in network.subnets}
    routers, ovn_metadata = {}, {}
    dhcp_addresses: dict[str, list[str]] = {}
    for port in sorted((p for p in ports if p.owner.startswith("network:")), key=lambda p: p.id):
        for ip in port.fixed_ips:
            if port.owner in ROUTER_INTERFACES and ip.address == gateways.get(ip.subnet_id):
                routers[ip.subnet_id] = port.device_id
            elif port.owner == DHCP_OWNER:
                dhcp_addresses.setdefault(ip.subnet_id, []).append(ip.address)
            elif port.owner == OVN_METADATA_OWNER and port.device_id.startswith("ovnmeta"):
                ovn_metadata[ip.subnet_id] = ip.address
    return ServicePorts(routers, dhcp_addresses, ovn_metadata)


def proxies_metadata(
    subnet: Subnet, service_ports: ServicePorts, dhcp_settings: DhcpSettings
) -> bool:
    """Whether this subnet reaches metadata through a DHCP namespace rather than a router."""
    return dhcp_settings.force_metadata or (
        dhcp_settings.isolated_metadata and subnet.id not in service_ports.routers
    )


def metadata_hop(subnet: Subnet, service_ports: ServicePorts, agent_hop: str | None) -> str | None:
    """Choose the next hop to metadata. `agent_hop` is this agent's, if it proxies metadata."""
    routed = subnet.gateway if subnet.id in service_ports.routers else None
    return service_ports.ovn_metadata.get(subnet.id) or agent_hop or routed


def subnet_options(
    subnet: Subnet,
    network: Network,
    dhcp_settings: DhcpSettings,
    *,
    hop: str | None,
    resolvers: Sequence[str],
    route_bytes: int,
    server_routes: Sequence[Route] = (),
) -> tuple[DhcpOption, ...]:
    """Build a subnet's options. An option with an empty value means that none is sent.

    `resolvers` are used if the subnet names none. `hop` is the next hop to metadata, and
    `server_routes` lead to the agent's other addresses.
    """
    version = subnet.version
    if not subnet.dhcp or subnet.address_mode == SLAAC:
        return ()
    texts = {}
    if chosen := subnet.resolvers or resolvers:
        usable = [each for each in chosen if (":" in each) == (version == 6)]
        withheld = usable in (["0.0.0.0"], ["::"])
        if usable:
            code = RESOLVERS if version == 4 else RESOLVERS_V6
            texts[code] = "" if withheld else ",".join(usable[:MAX_RESOLVERS])
    if version == 6 and dhcp_settings.domain:
        texts[SEARCH_V6] = dhcp_settings.domain
    if version == 4:
        gateway = subnet.gateway or next(
            (route.next_hop for route in _routes_v4(subnet) if route.destination == _DEFAULT), None
        )
        texts[ROUTER] = gateway or ""
        service_routes = [*server_routes, *([Route(f"{METADATA_V4}/32", hop)] if hop else [])]
        if routes := _routes(subnet, network, service_routes, gateway, route_bytes):
            texts[ROUTES] = texts[WINDOWS_ROUTES] = ",".join(
                f"{route.destination},{route.next_hop}" for route in routes
            )
    return tuple(
        DhcpOption(version, code, _read(version, code, text)) for code, text in texts.items()
    )


_read = functools.lru_cache(4096)(values.read)


def _routes_v4(subnet: Subnet) -> list[Route]:
    return [route for route in subnet.routes if ":" not in route.destination + route.next_hop]


def _routes(
    subnet: Subnet,
    network: Network,
    service_routes: Sequence[Route],
    gateway: str | None,
    max_bytes: int,
) -> list[Route]:
    """List the classless static routes. If not all fit, neighbouring subnets are dropped first."""
    neighbours = (
        other.cidr
        for other in network.subnets
        if other.segment_id == subnet.segment_id
        if other.version == 4 and other.cidr != subnet.cidr
    )
    # A network may have many more subnets than can fit.
    first = [*itertools.islice(neighbours, max(max_bytes, 0) // _SHORTEST_ROUTE_BYTES)]
    routes = [Route(str(cidr), ON_LINK) for cidr in reversed(first)]
    routes += [r for r in _routes_v4(subnet) if r.destination != _DEFAULT]
    routes += service_routes
    # RFC 3442: a client that accepts classless routes ignores the router option.
    if routes and gateway:
        routes.append(Route(_DEFAULT, gateway))
    kept = []
    for route in reversed(routes):
        max_bytes -= _SHORTEST_ROUTE_BYTES + (int(route.destination.partition("/")[2]) + 7) // 8
        if max_bytes < 0:
            break
        kept.append(route)
    return kept[::-1]


def is_metadata_subnet(subnet: Subnet) -> bool:
    return subnet.version == 4 and subnet.cidr.overlaps(ipaddress.ip_network("169.254.0.0/16"))


def describe(
    port: Port, offer: PortOffer, network: Network, options: Mapping[str, Sequence[DhcpOption]]
) -> dict[str, object]:
    """Describe a port's offer for operators. `options` holds each subnet's options, by its id."""

    def spelled(some: Iterable[DhcpOption]) -> list[dict[str, object]]:
        return [
            {"ip_version": o.version, "code": o.code, "value": o.value.spelling, "tags": o.tags}
            for o in some
        ]

    leased = {name.address for _, name in offer.leases}
    return {
        "port": port.id,
        "network": network.id,
        "mac": port.mac,
        "mtu": network.mtu,
        "addresses": [
            {
                "address": name.address,
                "name": name.fqdn,
                "leased": name.address in leased,
                "options": spelled(options.get(ip.subnet_id, ())),
            }
            for ip, name in zip(port.fixed_ips, offer.names, strict=False)
        ],
        "options": spelled(offer.extras.options),
        "skipped": offer.extras.skipped,
    }
