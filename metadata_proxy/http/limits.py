"""Limit a listener's open connections, and choose which to close when it has too many. No I/O."""

from collections import Counter
from dataclasses import dataclass
from typing import Generic, TypeVar

from metadata_proxy.http.fair_queue import WAITING, QueueKey

Connection = TypeVar("Connection")

MAX_CONNECTIONS = 4096
CONNECTIONS_PER_CLIENT = 128

# Behind haproxy, a connection's client is unknown until the request's head has arrived.
UNKNOWN = QueueKey("", "")


@dataclass(frozen=True)
class ConnectionLimits:
    connections: int
    connections_per_client: int
    running: int
    waiting: int

    @classmethod
    def within(cls, descriptors: int, running: int) -> "ConnectionLimits":
        """Limits that fit the descriptors. Requests fill at most 3/4 of the connections.

        So when the table is full, it always has an idle connection that can be closed.
        """
        connections = max(16, min(MAX_CONNECTIONS, descriptors))
        return cls(
            connections=connections,
            connections_per_client=min(CONNECTIONS_PER_CLIENT, connections // 2),
            # Each running request may hold one more descriptor, for its connection to Nova.
            running=min(running, max(4, descriptors // 4)),
            waiting=min(WAITING, connections // 2),
        )


class ConnectionTable(Generic[Connection]):
    """The open connections. An idle one is waiting for its client to send or to read."""

    def __init__(self, limits: ConnectionLimits) -> None:
        self._limits = limits
        self.queue_keys: dict[Connection, QueueKey] = {}
        self._open_in: dict[QueueKey, int] = {}
        self._idle: dict[QueueKey, dict[Connection, None]] = {}  # Oldest first.

    def put(self, connection: Connection, queue_key: QueueKey, *, idle: bool) -> None:
        if connection in self.queue_keys:
            self.remove(connection)
        self.queue_keys[connection] = queue_key
        self._open_in[queue_key] = self._open_in.get(queue_key, 0) + 1
        if idle:
            self._idle.setdefault(queue_key, {})[connection] = None

    def mark_idle(self, connection: Connection) -> bool:
        """Returns False if the connection is not in the table."""
        if (queue_key := self.queue_keys.get(connection)) is None:
            return False
        self._idle.setdefault(queue_key, {})[connection] = None
        return True

    def remove(self, connection: Connection) -> None:
        if (queue_key := self.queue_keys.pop(connection, None)) is None:
            return
        if others := self._open_in.pop(queue_key) - 1:
            self._open_in[queue_key] = others
        if idle := self._idle.get(queue_key):
            idle.pop(connection, None)
            if not idle:
                del self._idle[queue_key]

    def surplus(self, queue_key: QueueKey) -> Connection | None:
        """The connection to close, if a limit is exceeded now that `queue_key` has one more."""
        count = self._open_in.get(queue_key, 0)
        if count <= self._limits.connections_per_client or queue_key == UNKNOWN:
            if len(self.queue_keys) <= self._limits.connections or not self._idle:
                return None
            queue_key = self._key_with_most_idle()
        return next(iter(self._idle.get(queue_key, ())), None)

    def _key_with_most_idle(self) -> QueueKey:
        """Compares groups before clients, because a guest may be able to forge client addresses."""
        groups: Counter[str] = Counter()
        for queue_key, idle in self._idle.items():
            groups[queue_key.group] += len(idle)
        return max(
            self._idle, key=lambda queue_key: (groups[queue_key.group], len(self._idle[queue_key]))
        )
