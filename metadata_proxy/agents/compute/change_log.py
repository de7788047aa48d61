"""Log a line when a tap is matched or given up, and when a network is added or removed."""

import logging
import queue
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from metadata_proxy.agents.compute import readiness, tap_state
from metadata_proxy.agents.compute.tap_state import TapState
from metadata_proxy.agents.compute.taps import Tap
from metadata_proxy.model.inventory import Inventory
from metadata_proxy.model.port import Port
from metadata_proxy.monitoring import metrics
from metadata_proxy.monitoring.logs import channel
from metadata_proxy.monitoring.logs.guest_log import GuestLog

LOG = logging.getLogger(__name__)

MAX_WAITING_LINES = 10_000


@dataclass(frozen=True)
class Matches:
    """The host's taps, their ports, and the taps for which the agent has stopped expecting one."""

    taps: frozenset[Tap] = frozenset()
    ports: Mapping[Tap, Port] = field(default_factory=dict)
    foreign: frozenset[Tap] = frozenset()

    @classmethod
    def of(cls, inventory: Inventory, states: Mapping[Tap, TapState]) -> "Matches":
        foreign = {tap: state for tap, state in states.items() if state.foreign}
        unmatched = readiness.unmatched(inventory, foreign) if foreign else ()
        return cls(frozenset(states), tap_state.match(states, inventory), frozenset(unmatched))


def lines(old: Matches, new: Matches, source: str) -> Iterator[tuple[str, str]]:
    """Yield each change's line, after the port, network or tap by which the line is limited."""
    before, after = ({port.network_id for port in each.ports.values()} for each in (old, new))
    for network_id in after - before:
        yield network_id, f"Added network {network_id}: it has a guest on this host"
    for tap, port in old.ports.items():
        if tap not in new.ports or new.ports[tap].id != port.id:
            why = f"{source} no longer lists a usable port for it on this host"
            why = why if tap.device in new.taps else "the device was deleted or reopened"
            yield port.id, f"Gave up {tap.name} of {_ids(port)}: {why}"
    for tap, port in new.ports.items():
        if tap not in old.ports or old.ports[tap].id != port.id:
            yield port.id, f"Matched {tap.name} to {_ids(port)}"
    for tap in new.foreign - old.foreign:
        yield tap.name, f"Gave up waiting for a usable port for {tap.name}"
    for network_id in before - after:
        yield network_id, f"Removed network {network_id}: it has no guest on this host"


def _ids(port: Port) -> str:
    return f"port {port.id} on network {port.network_id}"


class ChangeLog:
    """The thread that writes the lines, only as fast as the log writer takes them.

    A worker that starts matches all taps at once. That many lines would fill the log channel, which
    would then drop errors too.
    """

    def __init__(self, source_name: str) -> None:
        self._source_name, self._matches = source_name, Matches()
        self._waiting: queue.Queue[tuple[str, str]] = queue.Queue(MAX_WAITING_LINES)
        self._log = GuestLog(LOG)

    def note(self, inventory: Inventory, states: Mapping[Tap, TapState]) -> None:
        """Call this after each change of the guest table, with its lock held. It never blocks."""
        old, self._matches = self._matches, Matches.of(inventory, states)
        for line in lines(old, self._matches, self._source_name):
            try:
                self._waiting.put_nowait(line)
            except queue.Full:
                metrics.DROPPED_LINES.add()

    def run(self) -> None:
        while True:
            key, line = self._waiting.get()
            channel.wait_for_room()
            self._log.log(logging.INFO, key, "%s", line)
