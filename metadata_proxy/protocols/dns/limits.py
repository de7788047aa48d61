"""Limit each guest's share of the resolver. Guests are identified by their port id.

Only the resolver's event loop uses these objects, so they need no locks.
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
    """A shared resource. A guest may hold up to `each`, but no more than is free of `total`.

    The guests that hold most are therefore refused first, and a new guest still gets a share.
    """

    def __init__(self, each: int, total: int) -> None:
        self._each, self._free = each, total
        self._held: dict[str, int] = {}
        self._waiting: dict[str, deque[asyncio.Future[None]]] = {}

    def take(self, port_id: str, amount: int = 1) -> bool:
        held = self._held.get(port_id, 0)
        if held + amount > self._each or held + amount > self._free:
            return False
        self._held[port_id], self._free = held + amount, self._free - amount
        return True

    def is_half_used(self, port_id: str) -> bool:
        return self._held.get(port_id, 0) * 2 >= self._each

    async def wait(self, port_id: str) -> bool:
        """Take one unit, waiting if necessary for the guest to release one of its own.

        Return False at once if other guests hold every unit.
        """
        if self.take(port_id):
            return True
        if port_id not in self._held:
            return False
        waiter = asyncio.get_running_loop().create_future()
        waiting = self._waiting.setdefault(port_id, deque())
        waiting.append(waiter)
        try:
            await waiter
        except asyncio.CancelledError:
            if waiter.cancelled():
                with contextlib.suppress(ValueError):
                    waiting.remove(waiter)
            else:
                self.release(port_id)
            raise
        return True

    def release(self, port_id: str, amount: int = 1) -> None:
        self._held[port_id] -= amount
        self._free += amount
        waiting = self._waiting.get(port_id)
        while waiting and (waiting[0].cancelled() or self.take(port_id)):
            if not (waiter := waiting.popleft()).cancelled():
                waiter.set_result(None)
        if not self._held[port_id]:
            del self._held[port_id]
            self._waiting.pop(port_id, None)


class QueryRate:
    """A token bucket for each guest, stored as the time at which it will be full again."""

    def __init__(self, per_second: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._step, self._clock = 1 / per_second, clock
        self._full_at: dict[str, float] = {}

    def delay(self, port_id: str) -> float:
        """Take a token. Returns the seconds until it may be used."""
        now = self._clock()
        if port_id not in self._full_at:
            self._full_at = {key: at for key, at in self._full_at.items() if at > now}
        full_at = self._full_at[port_id] = max(now, self._full_at.get(port_id, now)) + self._step
        return max(0, full_at - now - _BURST_SECONDS)


class DnsLimits:
    """All the resolver's quotas. DNS over TCP uses at most 5/16 of the worker's `descriptors`."""

    def __init__(self, settings: DnsSettings, descriptors: int) -> None:
        self.open_queries = Quota(settings.open_queries, OPEN_QUERIES_IN_ALL)
        self.connections = Quota(settings.open_queries, descriptors // 4)
        self.upstream_connections = Quota(UPSTREAM_CONNECTIONS, descriptors // 16)
        self.tcp_bytes = Quota(TCP_BYTES, TCP_BYTES_IN_ALL)
        # Room for a whole burst of ordinary queries.
        self.udp_bytes = Quota(max(2**20, 1024 * settings.queries_per_second), UDP_BYTES_IN_ALL)
        self.tcp_rate = QueryRate(settings.queries_per_second)
