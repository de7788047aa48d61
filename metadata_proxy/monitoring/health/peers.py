"""Works out each peer's state from the parts that a readiness check found failing."""

from collections.abc import Mapping, Sequence

OK, UNKNOWN = "ok", "unknown"


def peer_states(services: Sequence[str], failing: Mapping[str, str]) -> dict[str, str]:
    """Each peer's reason for failing, or OK, or UNKNOWN if the check could not reach the peer.

    Every peer is unknown while a worker is failing, and Neutron is unknown while the broker is.
    """
    peers = ["broker", "neutron", *(["nova"] if "metadata" in services else [])]
    hidden = set(peers) if failing.keys() & set(services) else set()
    if "broker" in failing:
        hidden.add("neutron")
    return {peer: failing.get(peer, UNKNOWN if peer in hidden else OK) for peer in peers}
