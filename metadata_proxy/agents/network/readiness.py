"""Whether failing networks make the whole node unready. No I/O.

They do unless the cause is in a tenant's own record, which no operator of this node can repair.
"""

import ipaddress
from collections.abc import Sequence
from dataclasses import dataclass

from metadata_proxy.model.network import Network
from metadata_proxy.sources.neutron.client import Rejected, ServerError

# One failure may be a race with a change, and is tried again within a second.
_TRIES = 2
# Linux's bounds for a veth or a tap, and IPv6's own (RFC 8200).
_LEAST_MTU, _LEAST_MTU_V6, _MOST_MTU = 68, 1280, 65535
# No server can listen on a subnet of these: multicast, IPv6 link-local and IPv4-mapped addresses.
_UNUSABLE = [
    ipaddress.ip_network(each) for each in ("224.0.0.0/4", "ff00::/8", "fe80::/10", "::ffff:0:0/96")
]


@dataclass(frozen=True)
class FailingNetwork:
    """`network` is None until it has been fetched. `tries` counts the failures in a row."""

    id: str
    network: Network | None
    error: Exception
    tries: int

    def __str__(self) -> str:
        return f"{self.id}: {self.error}"


def is_impossible(network: Network) -> bool:
    """Whether no host could serve it. Neutron accepts some such networks."""
    cidrs = [subnet.cidr for subnet in network.subnets if subnet.dhcp]
    least = _LEAST_MTU_V6 if any(block.version == 6 for block in cidrs) else _LEAST_MTU
    if network.mtu and not least <= network.mtu <= _MOST_MTU:
        return True
    return any(b.version == bad.version and b.overlaps(bad) for b in cidrs for bad in _UNUSABLE)


def host_problem(failing: Sequence[FailingNetwork]) -> str | None:
    """Of the networks whose devices, files or daemons have failed on this host."""
    lasting = [each for each in failing if each.tries >= _TRIES]
    return _summary(
        [each for each in lasting if not (each.network and is_impossible(each.network))]
    )


def neutron_problem(failing: Sequence[FailingNetwork], networks: int) -> str | None:
    """Of those for which a call has failed. `networks` counts all that this node has."""
    unexplained = [
        each
        for each in failing
        if each.tries >= _TRIES
        if isinstance(each.error, ServerError) or not isinstance(each.error, Rejected)
    ]
    # Neutron may trip over one project's records, but not over everyone's.
    projects = {each.network.project_id if each.network else each.id for each in unexplained}
    return _summary(unexplained) if len(projects) > 1 or len(unexplained) == networks else None


def _summary(failing: Sequence[FailingNetwork]) -> str | None:
    if not failing:
        return None
    first = min(failing, key=lambda each: each.id)
    if len(failing) == 1:
        return f"cannot serve network {first}"
    return f"cannot serve {len(failing)} networks, such as {first}"
