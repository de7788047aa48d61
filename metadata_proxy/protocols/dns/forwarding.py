"""Answer a query from its network's cache, or else by asking a forwarder."""

import asyncio
import functools
import time
from collections.abc import Callable
from typing import Protocol

from metadata_proxy.model.guest import Guest
from metadata_proxy.protocols.dns import answers, cached_reply
from metadata_proxy.protocols.dns.answer_cache import AnswerCache, NetworkAnswers
from metadata_proxy.protocols.dns.answers import DnsAnswer
from metadata_proxy.protocols.dns.cached_reply import CacheKey
from metadata_proxy.protocols.dns.forwarder_pool import ForwarderPool
from metadata_proxy.protocols.dns.packet import DnsQuery
from metadata_proxy.protocols.dns.zones import ZoneMatch

# An answer that must wait for Neutron or a forwarder. Nothing is sent upstream until it is called.
DeferredAnswer = Callable[[], asyncio.Future[DnsAnswer]]


class Answerer(Protocol):
    """A mode's part of the DNS server. Only the server's event loop calls it."""

    def answer(
        self, query: DnsQuery, guest: Guest, *, over_tcp: bool
    ) -> DnsAnswer | DeferredAnswer: ...

    def tend(self) -> None:
        """Free what is no longer needed, and update the metrics. It is called every second."""


def answer(
    query: DnsQuery,
    guest: Guest,
    match: ZoneMatch,
    has_zone: bool,
    over_tcp: bool,
    answer_cache: AnswerCache,
    forwarders: ForwarderPool,
) -> DnsAnswer | DeferredAnswer:
    """Call this after every check, so that the cache only ever stands in for a forwarder."""
    key = cached_reply.key_of(query, guest.port.project_id)
    cache = answer_cache.of_network(guest.network.id) if key else None
    reply = cache.reply(key, query, time.monotonic()) if key and cache else None
    # A forwarder may be able to shorten a reply that is too long, by leaving out extra records.
    if reply and (over_tcp or len(reply) <= query.udp_size):
        forwarders.check.is_unconfirmed = True
        return answers.after_forwarding(query, match, reply, "cached", has_zone=has_zone)
    return functools.partial(_ask, forwarders, query, guest, match, has_zone, over_tcp, cache, key)


def _ask(
    forwarders: ForwarderPool,
    query: DnsQuery,
    guest: Guest,
    match: ZoneMatch,
    has_zone: bool,
    over_tcp: bool,
    cache: NetworkAnswers | None,
    key: CacheKey | None,
) -> asyncio.Future[DnsAnswer]:
    fills_cache = cache and key and cache.claim(key)

    def to_answer(reply: bytes | None) -> DnsAnswer:
        if cache and key and fills_cache:
            cache.fill(key, cached_reply.parse(query, reply, time.monotonic()) if reply else None)
        return answers.after_forwarding(query, match, reply, "forwarded", has_zone=has_zone)

    return forwarders.ask(query, guest.port, to_answer, over_tcp=over_tcp)
