"""Ask the operator's resolvers about names that are not a tenant's."""

import functools
import itertools
from collections.abc import Sequence

import dns.asyncquery
import dns.exception
import dns.flags
import dns.message
import dns.name
import dns.rcode
from dns.message import Message

from metadata_proxy.dhcp.host.settings import Forwarder

MAX_QUERY_BYTES = 1232

# For each try. The last leaves room for a cold lookup; together they fit a guest's usual 10 s.
_TRY_SECONDS = (2, 2, 5)


class Forwarders:
    def __init__(self, forwarders: Sequence[Forwarder]) -> None:
        self._in_order = list(forwarders)

    def chosen_for(self, name: dns.name.Name) -> list[Forwarder]:
        """Those of the longest domain that matches."""
        text = f".{name.to_text().lower()}"
        fitting = [each for each in self._in_order if text.endswith(f".{each.domain}")]
        longest = max((len(each.domain) for each in fitting), default=0)
        return [each for each in fitting if len(each.domain) == longest]

    async def ask(
        self, query: Message, chosen: Sequence[Forwarder], *, over_tcp: bool
    ) -> Message | None:
        """Only the question and a few flags go out, under an id of our own."""
        question = query.question[0]
        outgoing = dns.message.make_query(
            question.name,
            question.rdtype,
            use_edns=0,
            payload=MAX_QUERY_BYTES,
            want_dnssec=bool(query.ednsflags & dns.flags.DO),
            flags=dns.flags.RD | query.flags & (dns.flags.CD | dns.flags.AD),
        )
        udp = functools.partial(dns.asyncquery.udp, ignore_unexpected=True, ignore_errors=True)
        send = dns.asyncquery.tcp if over_tcp else udp
        got, declined = None, set()
        for server, seconds in zip(itertools.cycle(chosen), _TRY_SECONDS, strict=False):
            if server in declined:
                continue
            try:
                got = await send(outgoing, server.address, seconds, server.port)
                if got.rcode() not in (dns.rcode.SERVFAIL, dns.rcode.REFUSED):
                    break
                declined.add(server)
            except (OSError, EOFError, dns.exception.DNSException):
                pass
            # Others are tried first from now on.
            self._in_order.sort(key=lambda each: each == server)
        return got
