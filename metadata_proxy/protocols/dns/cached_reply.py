"""Decide which queries and replies may be cached, and rebuild a cached reply. No I/O.

A reply is cached whole, for its own question only, so its records never affect another name. All
its records get its lowest TTL, and so expire together.
"""

import struct
from dataclasses import dataclass

from dns import rcode, rdatatype

from metadata_proxy.protocols.dns import packet
from metadata_proxy.protocols.dns.packet import (
    AD,
    CD,
    DO,
    HEADER,
    HEADER_BYTES,
    OPT,
    RD,
    RECORD,
    RECORD_BYTES,
    DnsQuery,
)

MAX_SECONDS, MAX_NEGATIVE_SECONDS = 3600, 300
MAX_REPLY_BYTES = 4096
# What Python needs beyond the data: for a cache entry with its key, for each of its parts, and for
# the offsets of its addresses.
_ENTRY_OVERHEAD_BYTES, _PART_OVERHEAD_BYTES, _OFFSETS_BYTES = 536, 56, 112

# The EDNS options that do not change an answer: lists of algorithms (5 to 7), a cookie, TCP
# keepalive and padding. Any other might, as a client subnet does.
_NEUTRAL_OPTIONS = frozenset({5, 6, 7, 10, 11, 12})
_COOKIE, _CLIENT_COOKIE_BYTES = 10, 8
_OPTION, _COUNTS = struct.Struct("!HH"), struct.Struct("!5H")
# Types such as ANY, which name no single set of records (RFC 6895).
_META_TYPES = frozenset({OPT, *range(128, 256)})
_CODES = frozenset({rcode.NOERROR, rcode.NXDOMAIN})
_SOA, _MIN_SOA_BYTES = int(rdatatype.SOA), 22
_MAX_VALID_TTL = 2**31 - 1
_ADDRESS_TYPES, _NO_OFFSETS = frozenset({packet.A, packet.AAAA}), range(0)

# The project, the name, the type, and the flags on which a forwarder's reply depends.
CacheKey = tuple[str, bytes, int, int]


@dataclass(slots=True)
class CachedReply:
    """A reply without its id, question and OPT record.

    `header` holds the flags and counts, and `edns_header` counts an OPT record too. `parts` are
    the records, cut at each TTL field. `size` is the memory that the entry takes.

    Clients use the first address, so the addresses rotate, as they do in a forwarder's replies.
    `addresses` are the offsets of those records in the joined parts, and `first` indexes the one
    that came first in the last reply.
    """

    header: bytes
    edns_header: bytes
    parts: tuple[bytes, ...]
    expires_at: float
    size: int
    addresses: range
    first: int = 0

    def rebuild(self, query: DnsQuery, now: float) -> bytes | None:
        """Return the reply to the query, or None if less than a second of its TTL is left."""
        if (ttl := int(self.expires_at - now)) < 1:
            return None
        records = ttl.to_bytes(4).join(self.parts)
        if offsets := self.addresses:
            self.first = (self.first + 1) % len(offsets)
            start, cut, end = offsets.start, offsets[self.first], offsets.stop
            records = records[:start] + records[cut:end] + records[start:cut] + records[end:]
        if query.opt_at:
            opt = packet.opt_record(query)
            return b"".join((query.data[:2], self.edns_header, query.question, records, opt))
        return b"".join((query.data[:2], self.header, query.question, records))


def key_of(query: DnsQuery, project_id: str) -> CacheKey | None:
    """Return the query's key, or None unless it is an ordinary recursive query.

    The project is part of the key, so that on a shared network a TTL does not reveal which names
    another project has looked up.
    """
    if query.flags & ~(AD | CD) != RD or query.rdclass != packet.IN or query.rdtype in _META_TYPES:
        return None
    if query.records and not _has_only_neutral_edns(query):
        return None
    return project_id, query.name, query.rdtype, query.flags & (AD | CD) | (query.edns != 0)


def _has_only_neutral_edns(query: DnsQuery) -> bool:
    data, is_additional = query.data, query.data[HEADER_BYTES - 1]
    is_at_root = query.opt_at == HEADER_BYTES + len(query.question) + 1
    if query.records > 1 or not (is_at_root and is_additional) or query.edns & ~DO:
        return False
    at = query.opt_at + RECORD_BYTES
    for _ in _NEUTRAL_OPTIONS:  # This bounds the work for a query that repeats options.
        if at + _OPTION.size > len(data):
            break
        code, length = _OPTION.unpack_from(data, at)
        if code not in _NEUTRAL_OPTIONS:
            return False
        # A client that has the forwarder's cookie discards a reply without one (RFC 7873, 5.3).
        if code == _COOKIE and length != _CLIENT_COOKIE_BYTES:
            return False
        at += _OPTION.size + length
    return at == len(data)


def parse(query: DnsQuery, reply: bytes, now: float) -> CachedReply | None:
    """Prepare a result of `packet.relayed` for the cache. Return None if it must not be cached."""
    _, flags, _, answers, authorities, additionals = HEADER.unpack_from(reply)
    count, code = answers + authorities + additionals, flags & packet.RCODE
    if flags & packet.TC or code not in _CODES:
        return None
    if count > packet.CHECKED_RECORDS or len(reply) > MAX_REPLY_BYTES:
        return None
    start = at = end = HEADER_BYTES + len(query.question)
    parts, seconds, has_soa = [], MAX_SECONDS, False
    data_records: list[tuple[int, int, int]] = []
    for number in range(count):
        name_at, at = at, packet.name_end(reply, at)
        kind, _, ttl, length = RECORD.unpack_from(reply, at)
        if kind == OPT:
            # Its options, such as a cookie, are for one guest. Removing it from anywhere but the
            # end would break compressed names. Its first byte extends the response code.
            if number != count - 1 or not additionals or ttl >> 24:
                return None
            additionals -= 1
            break
        parts.append(reply[start : at + 4])
        start = at + 8
        at = end = at + RECORD_BYTES + length
        if not 0 < ttl <= _MAX_VALID_TTL:  # A higher TTL counts as 0 (RFC 2181, section 8).
            return None
        if ttl < seconds:
            seconds = ttl
        if number < answers:
            if kind == query.rdtype:
                data_records.append((name_at, start - 4, end))
        elif kind == _SOA and number < answers + authorities and length >= _MIN_SOA_BYTES:
            has_soa, seconds = True, min(seconds, int.from_bytes(reply[end - 4 : end]))
    if code or not data_records:
        # Only an SOA record says how long a negative answer holds (RFC 2308, section 5).
        seconds = min(seconds, MAX_NEGATIVE_SECONDS) if has_soa else 0
    if not seconds:
        return None
    parts.append(reply[start:end])
    flags &= ~packet.AA
    size, addresses = _ENTRY_OVERHEAD_BYTES + end + _PART_OVERHEAD_BYTES * len(parts), _NO_OFFSETS
    if len(data_records) > 1 and query.rdtype in _ADDRESS_TYPES:
        addresses = _interchangeable(reply, data_records, HEADER_BYTES + len(query.question))
        size += _OFFSETS_BYTES
    return CachedReply(
        _COUNTS.pack(flags, 1, answers, authorities, additionals),
        _COUNTS.pack(flags, 1, answers, authorities, additionals + 1),
        tuple(parts),
        now + seconds,
        size,
        addresses,
    )


def _interchangeable(reply: bytes, records: list[tuple[int, int, int]], base: int) -> range:
    """Return the records' offsets from `base`, or none if swapping them could break a name.

    Each record is given by the offsets of its start, its TTL and its end. They can be swapped if
    they are adjacent, of one size, and the same up to the TTL.
    """
    first, ttl_at, end = records[0]
    head, step = reply[first:ttl_at], end - first
    for start, _, stop in records[1:]:
        if start != end or stop - start != step or not reply.startswith(head, start):
            return _NO_OFFSETS
        end = stop
    return range(first - base, end - base, step)
