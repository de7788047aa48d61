"""Decides when heartbeats are overdue, and whether the reporter is the cause."""

SHORTEST_CALL_SECONDS = 10

# With its defaults, Neutron calls an agent dead after this many intervals.
_INTERVALS = 2.5
_SLACK_SECONDS = 7


def longest_silence(interval: float) -> float:
    """The longest gap between a working reporter's requests to the workers, even in an outage."""
    return max(interval, SHORTEST_CALL_SECONDS) + _SLACK_SECONDS


def overdue(interval: float, accepted: float, asked: float, peer: str = "Neutron") -> str | None:
    """Why heartbeats are overdue, or None.

    `accepted` is the seconds since `peer` accepted a heartbeat, and `asked` the seconds since a
    reporter asked the workers for their state.
    """
    if not interval or accepted <= max(_INTERVALS * interval, _SLACK_SECONDS):
        return None
    if asked > longest_silence(interval):
        return (
            f"the reporter has not reached the workers for {asked:.0f} s; if they answer, it is "
            "frozen or not running"
        )
    return f"{peer} has accepted none for {accepted:.0f} s; see the reporter's log"
