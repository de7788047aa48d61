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
    """The guests' ports that are bound to one host, and what their answers depend on.

    `gateways` are the DHCP ports on their networks, plus router and OVN ports where those matter.
    With `host_dns_forwarding = routed`, `routed_subnets` are the subnets that have a route out of
    the cloud, and `router_gateways` are the external ports of their routers. `other_ports` are
    the ids of ports that are bound to the host but belong to no instance, such as DHCP ports.
    `other_taps` are the names of devices that look like taps, but at which no guest is served.
    `network_revisions` are for the source that read the inventory, and are not saved.
    """

    ports: Mapping[str, Port] = field(default_factory=dict)
    networks: Mapping[str, Network] = field(default_factory=dict)
    gateways: Sequence[Port] = ()
    routed_subnets: frozenset[str] = frozenset()
    router_gateways: Sequence[Port] = ()
    other_ports: frozenset[str] = frozenset()
    unusable: Sequence[UnusableRecord] = ()
    network_revisions: Mapping[str, int] = field(default_factory=dict, compare=False)
    other_taps: frozenset[str] = frozenset()
