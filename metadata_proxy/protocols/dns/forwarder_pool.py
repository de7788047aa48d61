"""Forward queries for outside names to the operator's resolvers."""

import asyncio
import contextlib
import functools
import time
from collections.abc import Callable, Sequence

from metadata_proxy.model.port import Port
from metadata_proxy.protocols.dns import packet
from metadata_proxy.protocols.dns.answers import DnsAnswer
from metadata_proxy.protocols.dns.forwarder_check import DECLINED, ForwarderCheck
from metadata_proxy.protocols.dns.limits import Quota
from metadata_proxy.protocols.dns.packet import DnsQuery
from metadata_proxy.protocols.dns.settings import Forwarder
from metadata_proxy.protocols.dns.upstream_server import (
    OnReply,
    OwnNamespace,
    SocketSource,
    UpstreamServer,
)

UDP_SOCKETS = 32
# Just under the 10 s after which most guests give up.
QUERY_SECONDS = 9.5
_NEXT_SERVER_SECONDS, _REPEAT_SECONDS, _TRIES = 1, 2, 3
# One timer checks all open queries, since a timer for each would cost more than sending it.
_TIMER_SECONDS = 0.05

# Turns a forwarder's reply, or the lack of one, into the guest's answer.
ToAnswer = Callable[[bytes | None], DnsAnswer]


class ForwarderPool:
    """The configured forwarders. `connections` is the guests' quota of TCP connections to them.

    They share about `udp_sockets`. `families` has the address family of each that may be open.
    """

    def __init__(
        self,
        forwarders: Sequence[Forwarder],
        connections: Quota,
        source: SocketSource | None = None,
        udp_sockets: int = UDP_SOCKETS,
    ) -> None:
        self.connections = connections
        self.open: dict[_ForwardedQuery, None] = {}
        self._has_timer = False
        endpoints = {(each.address, each.port) for each in forwarders}
        share, source = max(2, udp_sockets // max(1, len(endpoints))), source or OwnNamespace()
        servers = {endpoint: UpstreamServer(*endpoint, share, source) for endpoint in endpoints}
        self.families = [server.family for server in servers.values()] * share
        self._by_domain: dict[bytes, list[UpstreamServer]] = {}
        for each in dict.fromkeys(forwarders):
            with contextlib.suppress(ValueError):  # No query can be for such a domain.
                listed = self._by_domain.setdefault(packet.name_from_text(each.domain), [])
                listed.append(servers[each.address, each.port])
        self._general = self._by_domain.get(packet.ROOT, [])
        self._has_domains = bool(self._by_domain.keys() - {packet.ROOT})
        # If there are general forwarders, check only those: a forwarder for a single domain affects
        # only the guests that use that domain.
        general = dict.fromkeys(self._general, packet.ROOT)
        every = {each: domain for domain, listed in self._by_domain.items() for each in listed}
        self.check = ForwarderCheck(general or every)

    def chosen_for(self, name: bytes) -> list[UpstreamServer]:
        """Return the forwarders of the longest matching domain, the last one to answer first."""
        if self._has_domains:
            for domain in packet.suffixes(name):
                if domain in self._by_domain:
                    return self._by_domain[domain]
        return self._general

    def ask(
        self, query: DnsQuery, port: Port, to_answer: ToAnswer, *, over_tcp: bool
    ) -> asyncio.Future[DnsAnswer]:
        """Forward a guest's query. Only a query over TCP may be cancelled.

        `to_answer` is called exactly once, even then: with the first answer from any forwarder, or
        else the last refusal, or None.
        """
        forwarded = _ForwardedQuery(self, query, port, to_answer, over_tcp)
        self.open[forwarded] = None
        if not self._has_timer:
            self._start_timer()
        forwarded.advance()
        return forwarded.answer

    def _start_timer(self) -> None:
        self._has_timer = True
        asyncio.get_running_loop().call_later(_TIMER_SECONDS, self._advance_overdue)

    def _advance_overdue(self) -> None:
        self._has_timer, now = False, time.monotonic()
        if self.open:
            self._start_timer()
        for each in [each for each in self.open if each.due_at <= now]:
            each.advance()


class _ForwardedQuery:
    """Tries the forwarders in turn. A slow one's reply is accepted until the query times out."""

    def __init__(
        self, pool: ForwarderPool, query: DnsQuery, port: Port, to_answer: ToAnswer, over_tcp: bool
    ) -> None:
        self._pool, self._query, self._port, self._to_answer = pool, query, port, to_answer
        self._over_tcp, self._chosen = over_tcp, pool.chosen_for(query.name)
        self._untried = self._chosen[:]
        self._repeats = [] if over_tcp else (self._chosen * _TRIES)[len(self._chosen) : _TRIES]
        self._failed: set[UpstreamServer] = set()
        self._refusal: bytes | None = None
        self._cancels: list[Callable[[], object]] = []
        self.due_at = self._end = time.monotonic() + QUERY_SECONDS
        self.answer: asyncio.Future[DnsAnswer] = asyncio.Future()
        if over_tcp:
            self.answer.add_done_callback(lambda _: self._finish(None))

    def advance(self) -> None:
        """Ask the next forwarder, if there is one, or give up if no reply can come any more."""
        now = time.monotonic()
        if now >= self._end or len(self._failed) >= len(self._chosen):
            for server in self._chosen:
                self._pool.check.failed(self._port.project_id, server)
            self._finish(self._refusal)
        elif due := self._untried or self._repeats:
            server = due.pop(0)
            pause = _NEXT_SERVER_SECONDS if self._untried else _REPEAT_SECONDS
            self.due_at = min(self._end, now + pause)
            self._send(server)
        else:
            self.due_at = self._end

    def _send(self, server: UpstreamServer) -> None:
        on_reply = functools.partial(self._on_reply, server)
        if self._over_tcp:
            self._cancels.append(asyncio.create_task(self._try_tcp(server, on_reply)).cancel)
            return
        try:
            self._cancels.append(server.send(self._query, on_reply))
        except OSError:
            asyncio.get_running_loop().call_soon(on_reply, None)

    def _on_reply(self, server: UpstreamServer, reply: bytes | None) -> None:
        if self.answer.done():
            return
        if reply and packet.code_of(reply) not in DECLINED:
            self._pool.check.answered(server, self._query)
            if (chosen := self._chosen)[0] is not server:
                chosen.insert(0, chosen.pop(chosen.index(server)))
            self._finish(reply)
            return
        self._failed.add(server)
        self._repeats = [each for each in self._repeats if each is not server]
        self._refusal = reply or self._refusal
        self.advance()

    def _finish(self, reply: bytes | None) -> None:
        if self not in self._pool.open:
            return
        del self._pool.open[self]
        while self._cancels:
            self._cancels.pop()()
        try:
            answer = self._to_answer(reply)
        except Exception as error:  # Whoever waits for the answer holds quotas until it is done.
            if not self.answer.done():
                self.answer.set_exception(error)
        else:
            if not self.answer.done():
                self.answer.set_result(answer)

    async def _try_tcp(self, server: UpstreamServer, on_reply: OnReply) -> None:
        """Ask over TCP. If the guest's connection quota is used up, try UDP before waiting."""
        connections, port_id = self._pool.connections, self._port.id
        network_id = self._port.network_id
        if not connections.take(port_id, 1, network_id):
            reply = await _short_reply(server, self._query)
            if reply or not await connections.wait(port_id, network_id):
                on_reply(reply)
                return
        try:
            on_reply(await server.ask_over_tcp(self._query))
        finally:
            connections.release(port_id)


async def _short_reply(server: UpstreamServer, query: DnsQuery) -> bytes | None:
    """Ask over UDP. Return None if the reply is truncated or does not come."""
    if len(query.data) > packet.MAX_UDP_BYTES:
        return None
    replies = asyncio.Queue[bytes | None]()
    with contextlib.ExitStack() as tries:
        for _ in range(_TRIES):
            try:
                tries.callback(server.send(query, replies.put_nowait))
            except OSError:
                return None
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_REPEAT_SECONDS):
                    reply = await replies.get()
                return None if reply and packet.is_truncated(reply) else reply
    return None
