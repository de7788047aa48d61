"""Works out each peer's state from the parts that a readiness check found failing."""

from collections.abc import Mapping, Sequence

from metadata_proxy.model.constants import CALICO, OVN_SERVICE

OK, UNKNOWN = "ok", "unknown"

# Each of these peers is asked only by way of, or after, the other one.
_BEHIND = {"neutron": "broker", "southbound": "ovsdb"}


def peer_states(services: Sequence[str], mode: str, failing: Mapping[str, str]) -> dict[str, str]:
    """Each peer's reason for failing, or OK, or UNKNOWN if the check could not reach the peer.

    Every peer is unknown while a worker is failing, and so is a peer behind one that is failing.
    """
    if OVN_SERVICE in services:
        peers = ["ovsdb", "southbound", "nova"]
    else:
        peers = ["etcd"] if mode == CALICO else ["broker", "neutron"]
        peers += ["nova"] if "metadata" in services else []
    hidden = set(peers) if failing.keys() & set(services) else set()
    hidden |= {peer for peer, before in _BEHIND.items() if before in failing}
    return {peer: failing.get(peer, UNKNOWN if peer in hidden else OK) for peer in peers}
