"""Parse and build DNS messages (RFC 1035 and 6891). No I/O.

Names are in wire format and lower case. Records are skipped rather than decoded, so unknown types
pass unchanged and a guest cannot make the resolver expand compressed names. Decoding each message
with dnspython would cost several times as much.
"""

import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from dns import rcode, rdatatype

# The largest payload that avoids fragmentation on any IPv6 path.
MAX_UDP_BYTES = 1232
MAX_TCP_BYTES = 2**16 - 1
# A query needs one record for EDNS, one for a signature, and perhaps one for a key.
MAX_QUERY_RECORDS = 8
ROOT = b"\0"

_HEADER, _RECORD, _TYPE_AND_CLASS = map(struct.Struct, ("!6H", "!HHIH", "!HH"))
_QR, _OPCODE, _AA, _TC, _RD, _RA, _CD, _RCODE = 0x8000, 0x7800, 0x400, 0x200, 0x100, 0x80, 0x10, 0xF
_DO = 0x8000
_MAX_NAME_BYTES, _MAX_LABEL_BYTES, _POINTER, _PLAIN_UDP_BYTES = 255, 63, 0xC0, 512
_QUESTION_NAME = b"\xc0\x0c"
_IN, _ADDRESS_BYTES = 1, {rdatatype.A: 4, rdatatype.AAAA: 16}
# A guest can request replies with thousands of records. Checking them all would take too long.
_CHECKED_RECORDS = 64


@dataclass(frozen=True, slots=True)
class Edns:
    """A query's OPT record. `size_at` is the offset of the UDP `size` field in the message."""

    size: int
    version: int
    dnssec_ok: bool
    size_at: int


@dataclass(frozen=True, slots=True)
class DnsQuery:
    """A parsed query.

    `question` is the question section as sent. If `error` is set, the reply holds only that code.
    """

    data: bytes
    question: bytes = b""
    name: bytes = ROOT
    rdtype: int = 0
    rdclass: int = 0
    edns: Edns | None = None
    signed: bool = False
    error: int = rcode.NOERROR

    @property
    def udp_size(self) -> int:
        """The longest reply that may go back over UDP."""
        return max(_PLAIN_UDP_BYTES, min(self.edns.size if self.edns else 0, MAX_UDP_BYTES))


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


def _name_end(data: bytes, start: int, *, may_point: bool) -> int:
    at = start
    while size := data[at]:
        if size >= _POINTER and may_point:
            return at + 2
        at += 1 + size
        if size > _MAX_LABEL_BYTES or at - start >= _MAX_NAME_BYTES:
            raise ValueError("not a name")
    return at + 1


def parse_query(data: bytes) -> DnsQuery | None:
    """Parse a query. Return None for a response or an incomplete header, which get no reply."""
    if len(data) < _HEADER.size or (flags := int.from_bytes(data[2:4])) & _QR:
        return None
    try:
        return _parse(data, rcode.NOTIMP if flags & _OPCODE else rcode.NOERROR)
    except (IndexError, ValueError, struct.error):
        return DnsQuery(data, error=rcode.NOTIMP if flags & _OPCODE else rcode.FORMERR)


def _parse(data: bytes, error: int) -> DnsQuery:
    _, _, questions, *counts = _HEADER.unpack_from(data)
    if questions != 1 or sum(counts) > MAX_QUERY_RECORDS:
        raise ValueError("not one question")
    at = _name_end(data, _HEADER.size, may_point=False)
    name, (rdtype, rdclass) = data[_HEADER.size : at].lower(), _TYPE_AND_CLASS.unpack_from(data, at)
    at += _TYPE_AND_CLASS.size
    question, edns, signed = data[_HEADER.size : at], None, False
    for _ in range(sum(counts)):
        at = _name_end(data, at, may_point=True)
        kind, size, ttl, length = _RECORD.unpack_from(data, at)
        if kind == rdatatype.OPT:
            if edns:
                raise ValueError("two OPT records")
            edns = Edns(size, ttl >> 16 & 0xFF, bool(ttl & _DO), at + 2)
        signed = kind in (rdatatype.TSIG, rdatatype.SIG)
        if (at := at + _RECORD.size + length) > len(data):
            raise ValueError("a record is cut short")
    return DnsQuery(data[:at], question, name, rdtype, rdclass, edns, signed, error)


def record(rdtype: int, rdata: bytes) -> bytes:
    """Build an answer record for the queried name. Its TTL is 0, as ports can change."""
    return _QUESTION_NAME + _RECORD.pack(rdtype, _IN, 0, len(rdata)) + rdata


def reply(
    query: DnsQuery, code: int, answers: Sequence[bytes] = (), *, local: bool = False
) -> bytes:
    """Build a reply to the query. `local` marks it as authoritative."""
    return _build(query, code, answers, _AA * local)


def _build(query: DnsQuery, code: int, answers: Sequence[bytes], flags: int) -> bytes:
    # Echo CD and DO, or a validating guest assumes no DNSSEC support (RFC 3225 and 4035).
    flags |= _QR | _RA | code & _RCODE | int.from_bytes(query.data[2:4]) & (_OPCODE | _RD | _CD)
    opt = b""
    if query.edns:
        ttl = code >> 4 << 24 | _DO * query.edns.dnssec_ok
        opt = ROOT + _RECORD.pack(rdatatype.OPT, MAX_UDP_BYTES, ttl, 0)
    counts = bool(query.question), len(answers), 0, bool(opt)
    header = _HEADER.pack(int.from_bytes(query.data[:2]), flags, *counts)
    return b"".join([header, query.question, *answers, opt])


def fitted(query: DnsQuery, message: bytes, size: int) -> bytes:
    """Return the reply if it fits, or else a truncated one, so that the guest retries over TCP."""
    if len(message) <= size:
        return message
    return _build(query, code_of(message), (), _TC | int.from_bytes(message[2:4]) & _AA)


def code_of(message: bytes) -> int:
    return message[3] & _RCODE


def is_truncated(message: bytes) -> bool:
    return bool(message[2] << 8 & _TC)


def outgoing(query: DnsQuery, query_id: bytes) -> bytes:
    """Prepare a query for a forwarder. A signed query may change only in its id (RFC 8945)."""
    data, edns = query.data, query.edns
    if edns and edns.size > MAX_UDP_BYTES and not query.signed:
        data = data[: edns.size_at] + MAX_UDP_BYTES.to_bytes(2) + data[edns.size_at + 2 :]
    return query_id + data[2:]


def relayed(query: DnsQuery, message: bytes) -> bytes | None:
    """Prepare a forwarder's reply for the guest, or return None if it is not for this question."""
    if len(message) < _HEADER.size:
        return None
    _, flags, questions, *counts = _HEADER.unpack_from(message)
    if flags & (_QR | _OPCODE) != _QR:
        return None
    if not questions:
        # Some servers leave the question out of an error or a truncated reply.
        is_unverifiable = flags & _RCODE in (rcode.NOERROR, rcode.NXDOMAIN) and not flags & _TC
        return None if is_unverifiable else _reply_without_records(query, flags)
    name_end, end = _HEADER.size + len(query.name), _HEADER.size + len(query.question)
    asked = message[_HEADER.size : name_end].lower(), message[name_end:end]
    if questions != 1 or asked != (query.name, query.question[len(query.name) :]):
        return None
    if not flags & _TC and not _has_records(message, end, sum(counts)):
        return reply(query, rcode.SERVFAIL)
    if query.signed:
        return query.data[:2] + message[2:]
    flags |= _RA | int.from_bytes(query.data[2:4]) & _CD
    # The guest may check that the reply keeps the letter case of its question.
    header = query.data[:2] + int.to_bytes(flags, 2) + message[4 : _HEADER.size]
    return header + query.question + message[end:]


def _has_records(message: bytes, at: int, count: int) -> bool:
    """Whether `count` records with valid lengths follow the offset `at`."""
    try:
        for _ in range(min(count, _CHECKED_RECORDS)):
            at = _name_end(message, at, may_point=True)
            kind, rdclass, _, length = _RECORD.unpack_from(message, at)
            if rdclass == _IN and length != _ADDRESS_BYTES.get(kind, length):
                return False
            at += _RECORD.size + length
    except (IndexError, ValueError, struct.error):
        return False
    return at <= len(message)


def _reply_without_records(query: DnsQuery, flags: int) -> bytes:
    """Omit the OPT record too, so that the guest retries without EDNS (RFC 6891, section 7)."""
    return _HEADER.pack(int.from_bytes(query.data[:2]), flags | _RA, 1, 0, 0, 0) + query.question
