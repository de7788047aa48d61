"""Neutron's networks and subnets, with the fields that DHCP and DNS need."""

from collections.abc import Mapping
from dataclasses import dataclass

from metadata_proxy.model.port import Cidr, Port

STATEFUL, STATELESS, SLAAC = "dhcpv6-stateful", "dhcpv6-stateless", "slaac"


@dataclass(frozen=True, slots=True)
class Route:
    destination: str
    next_hop: str


@dataclass(frozen=True, slots=True)
class Subnet:
    """A subnet. `local` is false if it is on a routed segment that does not reach this host."""

    id: str
    cidr: Cidr
    dhcp: bool
    gateway: str | None = None
    resolvers: tuple[str, ...] = ()
    routes: tuple[Route, ...] = ()
    address_mode: str | None = None
    ra_mode: str | None = None
    delegated: bool = False
    segment_id: str | None = None
    local: bool = True

    @property
    def version(self) -> int:
        return self.cidr.version


@dataclass(frozen=True, slots=True)
class Network:
    """A network. If it is routed, `segments` pairs segment ids with VLAN or tunnel numbers."""

    id: str
    subnets: tuple[Subnet, ...]
    mtu: int = 0
    project_id: str = ""
    up: bool = True
    segments: tuple[tuple[str, int], ...] = ()


@dataclass(frozen=True)
class NetworkSnapshot:
    """A network with all its ports, as one call returned them."""

    network: Network
    ports: Mapping[str, Port]
