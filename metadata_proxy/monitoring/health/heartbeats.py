"""When heartbeats are overdue, and whether the reporter is the cause. No I/O or clocks."""

SHORTEST_CALL_SECONDS = 10

# With its defaults, Neutron calls an agent dead after this many intervals.
_INTERVALS = 2.5
_SLACK_SECONDS = 7


def longest_silence(interval: float) -> float:
    """A working reporter asks the workers at least this often, even while Neutron is away."""
    return max(interval, SHORTEST_CALL_SECONDS) + _SLACK_SECONDS


def overdue(interval: float, accepted: float, asked: float) -> str | None:
    """Takes the seconds since Neutron accepted a heartbeat, and since a reporter asked for one."""
    if not interval or accepted <= max(_INTERVALS * interval, _SLACK_SECONDS):
        return None
    if asked > longest_silence(interval):
        return (
            f"the reporter has not reached the workers for {asked:.0f} s; if they answer, it is "
            "frozen or not running"
        )
    return f"Neutron has accepted none for {accepted:.0f} s; see the reporter's log"
