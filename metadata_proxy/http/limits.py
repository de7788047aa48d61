"""How many connections a listener may hold, and which to close when there are too many. No I/O."""

from collections import Counter
from dataclasses import dataclass
from typing import Generic, TypeVar

from metadata_proxy.http.fair_queue import WAITING, Lane

Connection = TypeVar("Connection")

MAX_CONNECTIONS = 4096
CONNECTIONS_PER_CLIENT = 128

# Behind haproxy, a connection's client is unknown until the request's head has arrived.
UNKNOWN = Lane("", "")


@dataclass(frozen=True)
class Limits:
    connections: int
    connections_per_client: int
    threads: int
    waiting: int

    @classmethod
    def within(cls, descriptors: int, threads: int) -> "Limits":
        """Requests can take only three quarters of the connections, so one can always be closed."""
        connections = max(16, min(MAX_CONNECTIONS, descriptors))
        return cls(
            connections=connections,
            connections_per_client=min(CONNECTIONS_PER_CLIENT, connections // 2),
            # Each thread may hold one more descriptor, for its connection to Nova.
            threads=min(threads, max(4, descriptors // 4)),
            waiting=min(WAITING, connections // 2),
        )


class ConnectionTable(Generic[Connection]):
    """The open connections. An idle one is waiting for its client to send or to read."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self.lanes: dict[Connection, Lane] = {}
        self._open_in: Counter[Lane] = Counter()
        self._idle: dict[Lane, dict[Connection, None]] = {}  # Oldest first.

    def put(self, connection: Connection, lane: Lane, *, idle: bool) -> None:
        self.remove(connection)
        self.lanes[connection] = lane
        self._open_in[lane] += 1
        if idle:
            self._idle.setdefault(lane, {})[connection] = None

    def remove(self, connection: Connection) -> None:
        if (lane := self.lanes.pop(connection, None)) is None:
            return
        self._open_in[lane] -= 1
        if not self._open_in[lane]:
            self._open_in.pop(lane)
        if idle := self._idle.get(lane):
            idle.pop(connection, None)
            if not idle:
                del self._idle[lane]

    def surplus(self, lane: Lane) -> Connection | None:
        """The connection to close, if a limit is exceeded now that `lane` has one more."""
        if lane == UNKNOWN or self._open_in[lane] <= self._limits.connections_per_client:
            if len(self.lanes) <= self._limits.connections or not self._idle:
                return None
            lane = self._idlest()
        return next(iter(self._idle.get(lane, ())), None)

    def _idlest(self) -> Lane:
        """The group comes first, because a guest may be able to invent clients."""
        groups: Counter[str] = Counter()
        for lane, idle in self._idle.items():
            groups[lane.group] += len(idle)
        return max(self._idle, key=lambda lane: (groups[lane.group], len(self._idle[lane])))
