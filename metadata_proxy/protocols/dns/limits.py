"""What each guest may hold of the resolver. Guests are known by their port's id.

Everything here belongs to the resolver's event loop, and so needs no lock.
"""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Callable

from metadata_proxy.protocols.dns.settings import DnsSettings

OPEN_QUERIES_IN_ALL = 16_384
UPSTREAM_CONNECTIONS = 64
TCP_BYTES, TCP_BYTES_IN_ALL = 4 * 2**20, 64 * 2**20
UDP_BYTES_IN_ALL = 32 * 2**20
# About what Python needs to hold a datagram and its sender, beyond the data.
DATAGRAM_OVERHEAD_BYTES = 320
_BURST_SECONDS = 2


class Quota:
    """A guest may hold `each`, but never more than it leaves free of `total`.

    So the guests that hold most are the first to be refused, and a newcomer finds room.
    """

    def __init__(self, each: int, total: int) -> None:
        self._each, self._free = each, total
        self._held: dict[str, int] = {}
        self._waiting: dict[str, deque[asyncio.Future[None]]] = {}

    def take(self, guest: str, amount: int = 1) -> bool:
        held = self._held.get(guest, 0)
        if held + amount > self._each or held + amount > self._free:
            return False
        self._held[guest], self._free = held + amount, self._free - amount
        return True

    def is_half_used(self, guest: str) -> bool:
        return self._held.get(guest, 0) * 2 >= self._each

    async def wait(self, guest: str) -> bool:
        """Take one, after the guest's earlier ones if need be. False if others hold them all."""
        if self.take(guest):
            return True
        if guest not in self._held:
            return False
        turn = asyncio.get_running_loop().create_future()
        waiting = self._waiting.setdefault(guest, deque())
        waiting.append(turn)
        try:
            await turn
        except asyncio.CancelledError:
            if turn.cancelled():
                with contextlib.suppress(ValueError):
                    waiting.remove(turn)
            else:
                self.release(guest)
            raise
        return True

    def release(self, guest: str, amount: int = 1) -> None:
        self._held[guest] -= amount
        self._free += amount
        waiting = self._waiting.get(guest)
        while waiting and (waiting[0].cancelled() or self.take(guest)):
            if not (turn := waiting.popleft()).cancelled():
                turn.set_result(None)
        if not self._held[guest]:
            del self._held[guest]
            self._waiting.pop(guest, None)


class QueryRate:
    """A token bucket for each guest, kept as the time at which it is full again."""

    def __init__(self, per_second: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._step, self._clock = 1 / per_second, clock
        self._full_at: dict[str, float] = {}

    def delay(self, guest: str) -> float:
        """Take a token. Returns the seconds until it may be used."""
        now = self._clock()
        if guest not in self._full_at:
            self._full_at = {key: at for key, at in self._full_at.items() if at > now}
        full_at = self._full_at[guest] = max(now, self._full_at.get(guest, now)) + self._step
        return max(0, full_at - now - _BURST_SECONDS)


class DnsLimits:
    """DNS over TCP takes at most 5 in 16 of the worker's `descriptors`."""

    def __init__(self, settings: DnsSettings, descriptors: int) -> None:
        self.open_queries = Quota(settings.open_queries, OPEN_QUERIES_IN_ALL)
        self.connections = Quota(settings.open_queries, descriptors // 4)
        self.upstream_connections = Quota(UPSTREAM_CONNECTIONS, descriptors // 16)
        self.tcp_bytes = Quota(TCP_BYTES, TCP_BYTES_IN_ALL)
        # Room for a whole burst of ordinary queries.
        self.udp_bytes = Quota(max(2**20, 1024 * settings.queries_per_second), UDP_BYTES_IN_ALL)
        self.tcp_rate = QueryRate(settings.queries_per_second)
