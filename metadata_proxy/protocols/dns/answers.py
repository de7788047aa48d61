"""Decide the answer to a guest's query, from facts that the caller has gathered. No I/O."""

import random
from dataclasses import dataclass

from dns import rcode, rdataclass, rdatatype

from metadata_proxy.protocols.dns import packet
from metadata_proxy.protocols.dns.packet import AAAA, ANY, PTR, A, DnsQuery
from metadata_proxy.protocols.dns.zones import HOST, NON_TERMINAL, OUTSIDE, VACANT, ZoneMatch

# The query types that a port's own records answer.
PORT_TYPES = frozenset({A, AAAA, PTR, ANY})

_ADDRESS_TYPES = {4: A, 16: AAAA}
_EXISTING = (HOST, NON_TERMINAL)
# Zone transfers are refused: a forwarder would see the host's address, which it may trust more than
# a guest's.
_TRANSFERS = frozenset({rdatatype.AXFR, rdatatype.IXFR})
_SERVER_DOMAINS = {packet.name_from_text(each) for each in ("bind", "server")}


@dataclass(slots=True)
class DnsAnswer:
    """A reply message. `result` is its label in the query counter."""

    message: bytes
    result: str


def refusal(query: DnsQuery, code: int = rcode.REFUSED) -> DnsAnswer:
    return DnsAnswer(packet.reply(query, code), "refused")


def rejection(query: DnsQuery) -> int:
    """Return the error code for a query that is neither looked up nor forwarded, or NOERROR."""
    if query.rdtype in _TRANSFERS:
        return query.error or rcode.REFUSED
    if query.rdclass == rdataclass.CH and _SERVER_DOMAINS & {*packet.suffixes(query.name)}:
        return rcode.NOTIMP
    return query.error


def from_port(query: DnsQuery, match: ZoneMatch) -> DnsAnswer | None:
    """Answer a query for a port's address or name. Return None for any other query."""
    is_for_port = match.kind is HOST and query.rdtype in PORT_TYPES
    return _local(query, match) if is_for_port else None


def before_forwarding(
    query: DnsQuery,
    match: ZoneMatch,
    *,
    has_zone: bool,
    may_forward: bool,
    has_other_resolver: bool,
) -> DnsAnswer | None:
    """Answer a query that no port's record answers, or return None if it must be forwarded."""
    if _is_unknown(match, has_zone) and (query.rdtype in PORT_TYPES or not may_forward):
        return _failure(query)
    if may_forward:
        return None
    # A client goes on to its next resolver after a refusal, but not after NXDOMAIN.
    if match.kind is OUTSIDE or (match.kind not in _EXISTING and has_other_resolver):
        return refusal(query)
    return _local(query, match)


def after_forwarding(
    query: DnsQuery, match: ZoneMatch, reply: bytes | None, result: str, *, has_zone: bool
) -> DnsAnswer:
    """Turn a forwarder's reply, new or cached, or the lack of one, into the guest's answer."""
    if not reply:
        return _failure(query)
    if match.kind is not OUTSIDE and packet.code_of(reply) == rcode.NXDOMAIN:
        # The name exists locally, and NXDOMAIN would hide its addresses and the names beneath it.
        if match.kind in _EXISTING:
            return _local(query, match)
        if _is_unknown(match, has_zone):
            return _failure(query)
    return DnsAnswer(reply, result)


def _is_unknown(match: ZoneMatch, has_zone: bool) -> bool:
    """Until the network's ports have been fetched, nobody can say that no port has the name."""
    return match.kind is VACANT and not has_zone


def _failure(query: DnsQuery) -> DnsAnswer:
    return DnsAnswer(packet.reply(query, rcode.SERVFAIL), "failed")


def _local(query: DnsQuery, match: ZoneMatch) -> DnsAnswer:
    if query.edns and query.edns_version:
        return refusal(query, rcode.BADVERS)
    if match.kind not in _EXISTING:
        return DnsAnswer(packet.reply(query, rcode.NXDOMAIN), "local")
    records, rdtype = [], query.rdtype
    for address, fqdn, _ in match.hosts:
        kind = PTR if match.is_reverse else _ADDRESS_TYPES[len(address)]
        if rdtype in (kind, ANY):
            records.append(packet.record(kind, fqdn if kind == PTR else address))
    if len(records) > 1:
        # Clients use the first address, so rotate the addresses of ports that share a name.
        first = random.randrange(len(records))
        records = records[first:] + records[:first]
    return DnsAnswer(packet.reply(query, 0, records, packet.AA), "local")
