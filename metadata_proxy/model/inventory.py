"""All the ports and networks that one host serves."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from metadata_proxy.model.network import Network
from metadata_proxy.model.port import Port


@dataclass(frozen=True, slots=True)
class UnusableRecord:
    """A record that could not be parsed."""

    kind: str
    id: str
    network_id: str
    reason: str

    def __str__(self) -> str:
        return f"the {self.kind} {self.id!r} is not usable: {self.reason}"


@dataclass(frozen=True)
class Inventory:
    """`gateways` are the DHCP ports on these networks, and the router and OVN ports if needed.

    `routed_subnets` are the ids of those with a way out of the cloud, if DNS depends on that, and
    `router_gateways` are then the routers' external ports. `other_ports` are the ids of the ports
    that are bound here but are not guests'.
    """

    ports: Mapping[str, Port] = field(default_factory=dict)
    networks: Mapping[str, Network] = field(default_factory=dict)
    gateways: Sequence[Port] = ()
    routed_subnets: frozenset[str] = frozenset()
    router_gateways: Sequence[Port] = ()
    other_ports: frozenset[str] = frozenset()
    unusable: Sequence[UnusableRecord] = ()
