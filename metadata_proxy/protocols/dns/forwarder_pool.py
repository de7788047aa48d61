"""Forward queries for outside names to the operator's resolvers."""

import asyncio
import contextlib
import functools
from collections.abc import Sequence

from metadata_proxy.protocols.dns import packet
from metadata_proxy.protocols.dns.forwarder_check import DECLINED, ForwarderCheck
from metadata_proxy.protocols.dns.limits import Quota
from metadata_proxy.protocols.dns.packet import DnsQuery
from metadata_proxy.protocols.dns.settings import Forwarder
from metadata_proxy.protocols.dns.upstream_server import OnReply, UpstreamServer

UDP_SOCKETS = 32
# Just under the 10 s after which most guests give up.
QUERY_SECONDS = 9.5
_NEXT_SERVER_SECONDS, _REPEAT_SECONDS, _TRIES = 1, 2, 3


class ForwarderPool:
    """The configured forwarders. `connections` is the guests' quota of TCP connections to them."""

    def __init__(self, forwarders: Sequence[Forwarder], connections: Quota) -> None:
        self._connections = connections
        endpoints = {(each.address, each.port) for each in forwarders}
        servers = {
            endpoint: UpstreamServer(*endpoint, max(2, UDP_SOCKETS // len(endpoints)))
            for endpoint in endpoints
        }
        self._by_domain: dict[bytes, list[UpstreamServer]] = {}
        for each in dict.fromkeys(forwarders):
            with contextlib.suppress(ValueError):  # No query can be for such a domain.
                listed = self._by_domain.setdefault(packet.name_from_text(each.domain), [])
                listed.append(servers[each.address, each.port])
        # If there are general forwarders, check only those: a forwarder for a single domain affects
        # only the guests that use that domain.
        general = dict.fromkeys(self._by_domain.get(packet.ROOT, ()), packet.ROOT)
        every = {each: domain for domain, listed in self._by_domain.items() for each in listed}
        self.check = ForwarderCheck(general or every)

    def chosen_for(self, name: bytes) -> list[UpstreamServer]:
        """Return the forwarders of the longest matching domain, the last one to answer first."""
        for domain in packet.suffixes(name):
            if domain in self._by_domain:
                return self._by_domain[domain]
        return self._by_domain.get(packet.ROOT, [])

    async def ask(
        self, query: DnsQuery, port_id: str, project: str, *, over_tcp: bool
    ) -> bytes | None:
        """Return the first answer from any forwarder, or else the last refusal, or None.

        Forwarders are tried in turn, and a slow one's reply is accepted until the query times out.
        """
        chosen, loop = self.chosen_for(query.name), asyncio.get_running_loop()
        untried, failed, refusal = list(chosen), set[UpstreamServer](), None
        repeats = [] if over_tcp else (untried * _TRIES)[len(untried) : _TRIES]
        events = asyncio.Queue[tuple[UpstreamServer, bytes | None]]()
        end = loop.time() + QUERY_SECONDS

        def note(server: UpstreamServer, reply: bytes | None) -> None:
            events.put_nowait((server, reply))

        with contextlib.ExitStack() as tries:
            while len(failed) < len(chosen) and loop.time() < end:
                repeats = [each for each in repeats if each not in failed]
                if events.empty() and (due := untried or repeats):
                    server = due.pop(0)
                    on_reply = functools.partial(note, server)
                    if over_tcp:
                        task = loop.create_task(self._try_tcp(server, query, port_id, on_reply))
                        tries.callback(task.cancel)
                    else:
                        _try_udp(server, query, on_reply, tries)
                pause = _NEXT_SERVER_SECONDS if untried else _REPEAT_SECONDS
                until = min(end, loop.time() + pause) if untried or repeats else end
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout_at(until):
                        server, reply = await events.get()
                    if reply and packet.code_of(reply) not in DECLINED:
                        self.check.answered(server, query)
                        chosen.insert(0, chosen.pop(chosen.index(server)))
                        return reply
                    failed.add(server)
                    refusal = reply or refusal
        for server in chosen:
            self.check.failed(project, server)
        return refusal

    async def _try_tcp(
        self, server: UpstreamServer, query: DnsQuery, port_id: str, on_reply: OnReply
    ) -> None:
        """Ask over TCP. If the guest's connection quota is used up, try UDP before waiting."""
        if not self._connections.take(port_id):
            reply = await _short_reply(server, query)
            if reply or not await self._connections.wait(port_id):
                on_reply(reply)
                return
        try:
            on_reply(await server.ask_over_tcp(query))
        finally:
            self._connections.release(port_id)


def _try_udp(
    server: UpstreamServer, query: DnsQuery, on_reply: OnReply, tries: contextlib.ExitStack
) -> None:
    try:
        tries.callback(server.send(query, on_reply))
    except OSError:
        on_reply(None)


async def _short_reply(server: UpstreamServer, query: DnsQuery) -> bytes | None:
    """Ask over UDP. Return None if the reply is truncated or does not come."""
    if len(query.data) > packet.MAX_UDP_BYTES:
        return None
    replies = asyncio.Queue[bytes | None]()
    with contextlib.ExitStack() as tries:
        for _ in range(_TRIES):
            _try_udp(server, query, replies.put_nowait, tries)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_REPEAT_SECONDS):
                    reply = await replies.get()
                return None if reply and packet.is_truncated(reply) else reply
    return None
