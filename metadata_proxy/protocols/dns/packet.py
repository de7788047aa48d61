"""Parse and build DNS messages (RFC 1035 and 6891). No I/O.

Names are in wire format and lower case. Records are skipped rather than decoded, so unknown types
pass unchanged and a guest cannot make the resolver expand compressed names. Decoding each message
with dnspython would cost several times as much.
"""

import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from dns import rcode, rdataclass, rdatatype

# The largest payload that avoids fragmentation on any IPv6 path.
MAX_UDP_BYTES = 1232
MAX_TCP_BYTES = 2**16 - 1
# A query needs one record for EDNS, one for a signature, and perhaps one for a key.
MAX_QUERY_RECORDS = 8
ROOT = b"\0"

HEADER, RECORD, _TYPE_AND_CLASS = map(struct.Struct, ("!6H", "!HHIH", "!HH"))
HEADER_BYTES, RECORD_BYTES = HEADER.size, RECORD.size
# The header's flags, and the DNSSEC OK flag of an OPT record.
_QR, _OPCODE, AA, TC, RD, _RA, AD, CD = 0x8000, 0x7800, 0x400, 0x200, 0x100, 0x80, 0x20, 0x10
RCODE, DO = 0xF, 0x8000
# Plain integers, which Python compares faster than the members of dnspython's enumerations.
IN, A, AAAA, PTR, ANY, OPT = map(
    int,
    (rdataclass.IN, rdatatype.A, rdatatype.AAAA, rdatatype.PTR, rdatatype.ANY, rdatatype.OPT),
)
# A guest can request replies with thousands of records. Checking them all would take too long.
CHECKED_RECORDS = 64

_MAX_NAME_BYTES, _MAX_LABEL_BYTES, _POINTER, _PLAIN_UDP_BYTES = 255, 63, 0xC0, 512
_QUESTION_NAME = b"\xc0\x0c"
_ADDRESS_BYTES = {A: 4, AAAA: 16}
_SIGNATURES = frozenset({rdatatype.TSIG, rdatatype.SIG})


@dataclass(slots=True)
class DnsQuery:
    """A parsed query. Nothing changes it after parsing; a frozen class would be slower to build.

    `question` is the question section as sent. If `error` is set, the reply holds only that code.
    `udp_size` is the longest reply that may go back over UDP. `opt_at` is the offset of the OPT
    record's type, or 0 without EDNS, and `edns` is that record's TTL field: its version and flags.
    """

    data: bytes
    flags: int
    error: int
    question: bytes = b""
    name: bytes = ROOT
    rdtype: int = 0
    rdclass: int = 0
    records: int = 0
    udp_size: int = _PLAIN_UDP_BYTES
    opt_at: int = 0
    edns: int = 0
    signed: bool = False

    @property
    def edns_version(self) -> int:
        return self.edns >> 16 & 0xFF


def name_from_text(text: str) -> bytes:
    """Convert a name to wire format. Raises ValueError if it is not a valid DNS name."""
    labels = text.removesuffix(".").encode().lower().split(b".") if text.strip(".") else []
    if not all(0 < len(label) <= _MAX_LABEL_BYTES for label in labels):
        raise ValueError(f"{text!r} has an empty or overlong label")
    name = b"".join(bytes([len(label)]) + label for label in labels) + ROOT
    if len(name) > _MAX_NAME_BYTES:
        raise ValueError(f"{text!r} is too long")
    return name


def parent(name: bytes) -> bytes:
    return name[1 + name[0] :] or ROOT


def suffixes(name: bytes) -> Iterator[bytes]:
    """Yield the name and its parent domains, nearest first, without the root."""
    while name != ROOT:
        yield name
        name = name[1 + name[0] :]


def labels(name: bytes) -> list[bytes]:
    return [each[1 : 1 + each[0]] for each in suffixes(name)]


def name_end(data: bytes, start: int, may_point: bool = True) -> int:
    """Return the offset after the name at `start`. Raises ValueError or IndexError."""
    at = start
    while size := data[at]:
        if size > _MAX_LABEL_BYTES:
            if size < _POINTER or not may_point:
                raise ValueError("not a name")
            return at + 2
        at += 1 + size
        if at - start >= _MAX_NAME_BYTES:
            raise ValueError("not a name")
    return at + 1


def parse_query(data: bytes) -> DnsQuery | None:
    """Parse a query. Return None for a response or an incomplete header, which get no reply."""
    if len(data) < HEADER_BYTES:
        return None
    _, flags, questions, answers, authorities, additionals = HEADER.unpack_from(data)
    if flags & _QR:
        return None
    error, records = rcode.NOTIMP if flags & _OPCODE else 0, answers + authorities + additionals
    try:
        if questions != 1 or records > MAX_QUERY_RECORDS:
            raise ValueError("not one question")
        at = name_end(data, HEADER_BYTES, False)
        rdtype, rdclass = _TYPE_AND_CLASS.unpack_from(data, at)
        name, question = data[HEADER_BYTES:at].lower(), data[HEADER_BYTES : at + 4]
        query = DnsQuery(data, flags, error, question, name, rdtype, rdclass, records)
        end = _parse_records(query, at + 4) if records else at + 4
    except (IndexError, ValueError, struct.error):
        return DnsQuery(data, flags, error or rcode.FORMERR)
    if end < len(data):
        query.data = data[:end]
    return query


def _parse_records(query: DnsQuery, at: int) -> int:
    """Fill in what the query's records say, and return the offset after them."""
    data = query.data
    for _ in range(query.records):
        at = name_end(data, at) if data[at] else at + 1
        kind, size, ttl, length = RECORD.unpack_from(data, at)
        if kind == OPT:
            if query.opt_at:
                raise ValueError("two OPT records")
            query.opt_at, query.edns = at, ttl
            if size > _PLAIN_UDP_BYTES:
                query.udp_size = size if size < MAX_UDP_BYTES else MAX_UDP_BYTES
        query.signed = kind in _SIGNATURES
        if (at := at + RECORD_BYTES + length) > len(data):
            raise ValueError("a record is cut short")
    return at


def record(rdtype: int, rdata: bytes) -> bytes:
    """Build an answer record for the queried name. Its TTL is 0, as ports can change."""
    return _QUESTION_NAME + RECORD.pack(rdtype, IN, 0, len(rdata)) + rdata


def opt_record(query: DnsQuery, code: int = 0) -> bytes:
    """Build a reply's OPT record, which is empty if the query has none."""
    if not query.opt_at:
        return b""
    return ROOT + RECORD.pack(OPT, MAX_UDP_BYTES, code >> 4 << 24 | query.edns & DO, 0)


def reply(query: DnsQuery, code: int, answers: Sequence[bytes] = (), flags: int = 0) -> bytes:
    """Build a reply to the query, with further header `flags`."""
    # Echo CD and DO, or a validating guest assumes no DNSSEC support (RFC 3225 and 4035).
    flags |= _QR | _RA | code & RCODE | query.flags & (_OPCODE | RD | CD)
    data, question, opt = query.data, query.question, opt_record(query, code)
    header = HEADER.pack(
        data[0] << 8 | data[1], flags, question != b"", len(answers), 0, opt != b""
    )
    return header + question + b"".join(answers) + opt


def fitted(query: DnsQuery, message: bytes, size: int) -> bytes:
    """Return the reply if it fits, or else a truncated one, so that the guest retries over TCP."""
    if len(message) <= size:
        return message
    return reply(query, code_of(message), (), TC | message[2] << 8 & AA)


def code_of(message: bytes) -> int:
    return message[3] & RCODE


def is_truncated(message: bytes) -> bool:
    return bool(message[2] << 8 & TC)


def outgoing(query: DnsQuery, query_id: bytes) -> bytes:
    """Prepare a query for a forwarder. A signed query may change only in its id (RFC 8945)."""
    data = query.data
    if query.udp_size == MAX_UDP_BYTES and not query.signed:
        size_at = query.opt_at + 2
        return query_id + data[2:size_at] + MAX_UDP_BYTES.to_bytes(2) + data[size_at + 2 :]
    return query_id + data[2:]


def relayed(query: DnsQuery, message: bytes) -> bytes | None:
    """Prepare a forwarder's reply for the guest, or return None if it is not for this question."""
    if len(message) < HEADER_BYTES:
        return None
    _, flags, questions, answers, authorities, additionals = HEADER.unpack_from(message)
    if flags & (_QR | _OPCODE) != _QR:
        return None
    if not questions:
        # Some servers leave the question out of an error or a truncated reply.
        is_unverifiable = flags & RCODE in (rcode.NOERROR, rcode.NXDOMAIN) and not flags & TC
        return None if is_unverifiable else _reply_without_records(query, flags)
    data, question = query.data, query.question
    end = HEADER_BYTES + len(question)
    asked = message[HEADER_BYTES:end]
    if questions != 1 or (
        asked != question and (asked[:-4].lower(), asked[-4:]) != (query.name, question[-4:])
    ):
        return None
    if not flags & TC and not _has_records(message, end, answers + authorities + additionals):
        return reply(query, rcode.SERVFAIL)
    if query.signed:
        return data[:2] + message[2:]
    flags |= _RA | query.flags & CD
    header = HEADER.pack(data[0] << 8 | data[1], flags, 1, answers, authorities, additionals)
    # The guest may check that the reply keeps the letter case of its question.
    return header + question + message[end:]


def _has_records(message: bytes, at: int, count: int) -> bool:
    """Whether `count` records with valid lengths follow the offset `at`."""
    try:
        for _ in range(min(count, CHECKED_RECORDS)):
            at = at + 2 if message[at] >= _POINTER else name_end(message, at)
            kind, rdclass, _, length = RECORD.unpack_from(message, at)
            if rdclass == IN and length != _ADDRESS_BYTES.get(kind, length):
                return False
            at += RECORD_BYTES + length
    except (IndexError, ValueError, struct.error):
        return False
    return at <= len(message)


def _reply_without_records(query: DnsQuery, flags: int) -> bytes:
    """Omit the OPT record too, so that the guest retries without EDNS (RFC 6891, section 7)."""
    return HEADER.pack(int.from_bytes(query.data[:2]), flags | _RA, 1, 0, 0, 0) + query.question
