"""Limit each guest's share of the resolver. Guests are identified by their port id.

Only the resolver's event loop uses these objects, so they need no locks.
"""

import asyncio
import contextlib
import time
from collections import Counter, deque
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

    def take(self, port_id: str, amount: int = 1, network_id: str = "") -> bool:
        """Only a NetworkQuota uses `network_id`."""
        held = self._held.get(port_id, 0)
        if held + amount > self._each or held + amount > self._free:
            return False
        self._held[port_id], self._free = held + amount, self._free - amount
        return True

    def is_half_used(self, port_id: str) -> bool:
        return self._held.get(port_id, 0) * 2 >= self._each

    async def wait(self, port_id: str, network_id: str = "") -> bool:
        """Take one unit, waiting if necessary for the guest to release one of its own.

        Return False at once if other guests hold every unit.
        """
        if self.take(port_id, 1, network_id):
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


class NetworkQuota(Quota):
    """A network's guests together also hold no more than is free, however many they are."""

    def __init__(self, each: int, total: int) -> None:
        super().__init__(each, total)
        self._network_of: dict[str, str] = {}
        self._held_in = Counter[str]()

    def take(self, port_id: str, amount: int = 1, network_id: str = "") -> bool:
        network_id = self._network_of.get(port_id, network_id)
        # A guest's last unit always passes to its waiter, since nothing else would wake that.
        is_passed_on = self._held.get(port_id) == 0
        if not is_passed_on and self._held_in[network_id] + amount > self._free:
            return False
        if not super().take(port_id, amount):
            return False
        self._network_of[port_id] = network_id
        self._held_in[network_id] += amount
        return True

    def release(self, port_id: str, amount: int = 1) -> None:
        network_id = self._network_of[port_id]
        self._held_in[network_id] -= amount
        super().release(port_id, amount)
        if port_id not in self._held:
            del self._network_of[port_id]
        if not self._held_in[network_id]:
            del self._held_in[network_id]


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
    """All the resolver's quotas. DNS over TCP uses at most 5/16 of the worker's `descriptors`.

    With a `network_rate`, in queries a second, each network is limited as well as each guest.
    """

    def __init__(self, settings: DnsSettings, descriptors: int, network_rate: int = 0) -> None:
        quota = NetworkQuota if network_rate else Quota
        self.open_queries = quota(settings.open_queries, OPEN_QUERIES_IN_ALL)
        self.connections = quota(settings.open_queries, descriptors // 4)
        self.upstream_connections = quota(UPSTREAM_CONNECTIONS, descriptors // 16)
        self.tcp_bytes = quota(TCP_BYTES, TCP_BYTES_IN_ALL)
        # Room for a whole burst of ordinary queries.
        self.udp_bytes = quota(max(2**20, 1024 * settings.queries_per_second), UDP_BYTES_IN_ALL)
        self._guest_rate = QueryRate(settings.queries_per_second)
        self._network_rate = QueryRate(network_rate) if network_rate else None

    def tcp_delay(self, port_id: str, network_id: str) -> float:
        """How long a query over TCP must wait. The kernel limits only those over UDP."""
        seconds = self._guest_rate.delay(port_id)
        return max(seconds, self._network_rate.delay(network_id)) if self._network_rate else seconds
