"""A Neutron port, as every source gives it."""

import ipaddress
from dataclasses import dataclass, field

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
    """One of a port's `extra_dhcp_opts`, as the tenant wrote it. It has not been validated."""

    name: str
    value: str
    version: int


@dataclass(frozen=True, slots=True)
class AddressPair:
    """One of a port's `allowed_address_pairs`. `address` may be a whole network."""

    mac: str
    address: Cidr


@dataclass(frozen=True, slots=True)
class Port:
    """`host` is the port's binding. It changes nothing that a guest is told, so `==` ignores it.

    `interface_name` is the tap's name if the source states one. Otherwise it follows from the id.
    Only an operator's search fills in `vif_type` and `created_at`, which is a time.time().

    Under OVN, `interface_instances` are the instances that the port's interface on this host
    names, or None if it has no interface here. A port that has no tap is reached through the
    localport `localport_id`, whose device is then its `interface_name`.

    Under Calico, `other_instances` are those to which older endpoints give the port.
    """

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
    host: str = field(default="", compare=False)
    interface_name: str = ""
    vif_type: str = field(default="", compare=False)
    created_at: float | None = field(default=None, compare=False)
    interface_instances: frozenset[str] | None = None
    localport_id: str = ""
    other_instances: tuple[str, ...] = ()

    def is_disputed(self) -> bool:
        """Whether its interface fails to name its instance, and that instance alone."""
        return self.interface_instances not in (None, {self.device_id.lower()})


def localport_device(localport_id: str) -> str:
    return f"mp-i{localport_id[:11]}"
