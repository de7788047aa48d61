"""Decide whether failing networks make the whole node unready. No I/O.

They do, unless the cause is in a tenant's own records, which this node's operator cannot repair.
"""

import ipaddress
from collections.abc import Sequence
from dataclasses import dataclass

from metadata_proxy.model.network import Network
from metadata_proxy.sources.neutron.client import Rejected, ServerError

# One failure may be a race with a change, and is tried again within a second.
_TRIES = 2
# The MTU limits of a Linux veth or tap device, and IPv6's minimum (RFC 8200).
_LEAST_MTU, _LEAST_MTU_V6, _MOST_MTU = 68, 1280, 65535
# No server can listen on multicast, IPv6 link-local or IPv4-mapped addresses.
_UNUSABLE = [
    ipaddress.ip_network(each) for each in ("224.0.0.0/4", "ff00::/8", "fe80::/10", "::ffff:0:0/96")
]


@dataclass(frozen=True)
class FailingNetwork:
    """A network whose last `tries` attempts failed. `network` is None until it is fetched."""

    id: str
    network: Network | None
    error: Exception
    tries: int

    def __str__(self) -> str:
        return f"{self.id}: {self.error}"


def is_impossible(network: Network) -> bool:
    """Return whether no host could serve the network. Neutron accepts some such networks."""
    cidrs = [subnet.cidr for subnet in network.subnets if subnet.dhcp]
    least = _LEAST_MTU_V6 if any(block.version == 6 for block in cidrs) else _LEAST_MTU
    if network.mtu and not least <= network.mtu <= _MOST_MTU:
        return True
    return any(b.version == bad.version and b.overlaps(bad) for b in cidrs for bad in _UNUSABLE)


def host_problem(failing: Sequence[FailingNetwork]) -> str | None:
    """Return why the node is unready, given the networks whose devices, files or daemons fail."""
    lasting = [each for each in failing if each.tries >= _TRIES]
    return _summary(
        [each for each in lasting if not (each.network and is_impossible(each.network))]
    )


def neutron_problem(failing: Sequence[FailingNetwork], networks: int) -> str | None:
    """Return why the node is unready, given which of its `networks` have failing RPC calls."""
    unexplained = [
        each
        for each in failing
        if each.tries >= _TRIES
        if isinstance(each.error, ServerError) or not isinstance(each.error, Rejected)
    ]
    # Failures in a single project may be caused by that project's records.
    projects = {each.network.project_id if each.network else each.id for each in unexplained}
    return _summary(unexplained) if len(projects) > 1 or len(unexplained) == networks else None


def _summary(failing: Sequence[FailingNetwork]) -> str | None:
    if not failing:
        return None
    first = min(failing, key=lambda each: each.id)
    if len(failing) == 1:
        return f"cannot serve network {first}"
    return f"cannot serve {len(failing)} networks, such as {first}"
