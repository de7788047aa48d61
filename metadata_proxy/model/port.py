"""A Neutron port, as every source gives it."""

import ipaddress
from dataclasses import dataclass

DHCP_OWNER = "network:dhcp"
OVN_METADATA_OWNER = "network:distributed"


ROUTER_INTERFACES = (
    "network:router_interface",
    "network:ha_router_replicated_interface",
    "network:router_interface_distributed",
)

Cidr = ipaddress.IPv4Network | ipaddress.IPv6Network


@dataclass(frozen=True, slots=True)
class FixedIp:
    subnet_id: str
    address: str
    hostname: str = ""
    fqdn: str = ""


@dataclass(frozen=True, slots=True)
class TenantOption:
    """Unchecked text."""

    name: str
    value: str
    version: int


@dataclass(frozen=True, slots=True)
class AddressPair:
    """Another source that port security lets a port use. `address` may be a whole network."""

    mac: str
    address: Cidr


@dataclass(frozen=True, slots=True)
class Port:
    id: str
    network_id: str
    mac: str
    fixed_ips: tuple[FixedIp, ...]
    owner: str = ""
    device_id: str = ""
    project_id: str = ""
    options: tuple[TenantOption, ...] = ()
    revision: int = 0
    active: bool = False
    admin_state_up: bool = True
    port_security: bool = True
    address_pairs: tuple[AddressPair, ...] = ()
