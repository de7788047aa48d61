"""The cache of forwarders' answers. Each network has its own part of it, of a fixed size.

No part grows or shrinks at another's cost, so a network can neither read nor displace another's
answers. Use this module only on the resolver's event loop.
"""

from collections import OrderedDict
from collections.abc import Container

from metadata_proxy.protocols.dns.cached_reply import CachedReply, CacheKey
from metadata_proxy.protocols.dns.packet import DnsQuery

# Further networks get no cache until one of these has left the host.
MAX_NETWORKS = 256


class NetworkAnswers:
    """One network's answers, in at most `limit` bytes. The least recently used is dropped first."""

    def __init__(self, limit: int) -> None:
        self._limit, self.size = limit, 0
        self._replies: OrderedDict[CacheKey, CachedReply] = OrderedDict()
        self._claimed: set[CacheKey] = set()

    def reply(self, key: CacheKey, query: DnsQuery, now: float) -> bytes | None:
        if not (cached := self._replies.get(key)):
            return None
        if reply := cached.rebuild(query, now):
            self._replies.move_to_end(key)
        else:
            self.size -= self._replies.pop(key).size
        return reply

    def claim(self, key: CacheKey) -> bool:
        """Return whether a query that is about to be forwarded may, and then must, call `fill`.

        Of several open queries with one key, only the first may. Otherwise each further query
        would give a forged reply another chance to enter the cache (RFC 5452, section 5).
        """
        if key in self._claimed:
            return False
        self._claimed.add(key)
        return True

    def fill(self, key: CacheKey, cached: CachedReply | None) -> None:
        """End a claim, and store its reply if there is one to cache."""
        self._claimed.discard(key)
        if not cached or cached.size > self._limit:
            return
        if replaced := self._replies.pop(key, None):
            self.size -= replaced.size
        self._replies[key] = cached
        self.size += cached.size
        while self.size > self._limit:
            self.size -= self._replies.popitem(False)[1].size


class AnswerCache:
    """Gives each network `bytes_each` for its answers. With 0, nothing is cached."""

    def __init__(self, bytes_each: int, max_networks: int = MAX_NETWORKS) -> None:
        self._bytes_each, self._max_networks = bytes_each, max_networks
        self._networks: dict[str, NetworkAnswers] = {}

    def of_network(self, network_id: str) -> NetworkAnswers | None:
        found = self._networks.get(network_id)
        if not found and self._bytes_each and len(self._networks) < self._max_networks:
            found = self._networks[network_id] = NetworkAnswers(self._bytes_each)
        return found

    def keep_only(self, network_ids: Container[str]) -> None:
        """Drop the answers of the networks that have left the host."""
        self._networks = {key: each for key, each in self._networks.items() if key in network_ids}

    def size(self) -> int:
        return sum(each.size for each in self._networks.values())
