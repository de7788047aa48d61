"""Detect that the DNS forwarders fail for every guest, and not only for some names.

A guest's failed query, or an answer from the cache, only triggers a check; the check's own queries
decide the result. Use this module only on the resolver's event loop.
"""

import asyncio
import contextlib
import logging
import struct
import time
from collections.abc import Mapping

from dns import flags, rcode, rdataclass, rdatatype

from metadata_proxy.protocols.dns import packet
from metadata_proxy.protocols.dns.packet import DnsQuery
from metadata_proxy.protocols.dns.upstream_server import UpstreamServer

LOG = logging.getLogger(__name__)

DECLINED = (rcode.SERVFAIL, rcode.REFUSED)
CHECK_SECONDS = 2.0
_TRIES, _GAP_SECONDS = 2, 2


def _query(name: bytes, rdtype: int, header_flags: int) -> DnsQuery:
    header = struct.pack("!6H", 0, header_flags, 1, 0, 0, 0)
    query = packet.parse_query(header + name + struct.pack("!HH", rdtype, rdataclass.IN))
    assert query
    return query


class ForwarderCheck:
    """Probes the forwarders. `servers` maps those that all guests need to a domain they serve.

    Set `is_unconfirmed` for each answer from the cache, which could hide dead forwarders.
    """

    def __init__(self, servers: Mapping[UpstreamServer, bytes]) -> None:
        self._servers = servers
        self._answered: tuple[UpstreamServer, DnsQuery] | None = None
        self._failed_projects: set[str] = set()  # Since the last answer.
        self.is_unconfirmed = False
        self._lock = asyncio.Lock()
        self._checked_at = float("-inf")
        self._problem: str | None = None

    def answered(self, server: UpstreamServer, query: DnsQuery) -> None:
        if server in self._servers:
            self._answered = server, query
            self._confirm()

    def _confirm(self) -> None:
        self._failed_projects.clear()
        self.is_unconfirmed, self._problem = False, None

    def failed(self, project: str, server: UpstreamServer) -> None:
        if server in self._servers and len(self._failed_projects) < 2:
            self._failed_projects.add(project)
            self.is_unconfirmed = True

    async def problem(self) -> str | None:
        async with self._lock:
            before = self._problem
            if self.is_unconfirmed and time.monotonic() - self._checked_at > _GAP_SECONDS:
                self._problem = await self._check()
                self._checked_at = time.monotonic()
            if not self.is_unconfirmed:  # A guest's query was answered during the check.
                self._problem = None
            if self._problem and not before:
                LOG.error("Guests cannot resolve outside names: %s", self._problem)
            return self._problem

    async def _check(self) -> str | None:
        asks = [(s, _query(domain, rdatatype.SOA, flags.RD)) for s, domain in self._servers.items()]
        if self._answered:  # A forwarder for a site's own names may refuse the root.
            server, query = self._answered
            asks.append((server, _query(query.name, query.rdtype, flags.RD)))
        # Without recursion, a running server replies at once even if its own upstream is down.
        pings = [(s, _query(domain, rdatatype.SOA, 0)) for s, domain in self._servers.items()]
        asking = [asyncio.create_task(_reply_code(*each)) for each in asks]
        pinging = [asyncio.create_task(_reply_code(*each)) for each in pings]
        try:
            # The first answer settles it, so one dead forwarder among several delays no probe.
            for each in asyncio.as_completed(asking):
                if await each not in (None, *DECLINED):
                    self._confirm()
                    return None
            codes = await asyncio.gather(*asking, *pinging)
        finally:
            for task in asking + pinging:
                task.cancel()
        names = ", ".join(sorted(map(str, self._servers)))
        if all(code is None for code in codes):
            return f"no DNS forwarder answers: {names}"
        if len(self._failed_projects) > 1:
            return f"every DNS forwarder refuses or fails queries: {names}"
        return None


async def _reply_code(server: UpstreamServer, query: DnsQuery) -> int | None:
    """Send the query and return the reply's code, or None if there is no reply."""
    replies = asyncio.Queue[bytes | None]()
    with contextlib.suppress(OSError), contextlib.ExitStack() as tries:
        for _ in range(_TRIES):
            tries.callback(server.send(query, replies.put_nowait))
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(CHECK_SECONDS / _TRIES):
                    reply = await replies.get()
                return packet.code_of(reply) if reply else None
    return None
