"""The limits of `[metadata_rate_limiting]`, counted as haproxy counts them. No I/O."""

from collections import OrderedDict
from dataclasses import dataclass

# The clients that are remembered on one network. haproxy's tables have this size too.
MAX_CLIENTS = 10_240


@dataclass(frozen=True)
class RateLimit:
    """`base` and `burst` are each (window in seconds, requests allowed)."""

    version: int
    base: tuple[int, int]
    burst: tuple[int, int]


@dataclass(slots=True)
class _Window:
    """Estimates a sliding window from this period's count and a share of the last one's."""

    began: float
    current: int = 0
    previous: int = 0

    def add(self, now: float, seconds: int) -> int:
        if periods := int((now - self.began) // seconds):
            self.previous, self.current = self.current * (periods == 1), 0
            self.began = self.began + seconds if periods == 1 else now
        self.current += 1
        return self.current + int(self.previous * (1 - (now - self.began) / seconds))


class RateLimiter:
    """One network's counts. A request that is refused counts too."""

    def __init__(self, limit: RateLimit) -> None:
        self._limit = limit
        self._clients: OrderedDict[str, tuple[_Window, _Window]] = OrderedDict()

    def admits(self, address: str, now: float) -> bool:
        # haproxy's tables for IPv6 hold IPv4 addresses too, but not the reverse.
        if self._limit.version == 4 and ":" in address:
            return True
        windows = self._clients.pop(address, None) or (_Window(now), _Window(now))
        self._clients[address] = windows
        if len(self._clients) > MAX_CLIENTS:
            self._clients.popitem(False)
        limits = zip(windows, (self._limit.base, self._limit.burst), strict=True)
        return all(window.add(now, seconds) <= most for window, (seconds, most) in limits)
