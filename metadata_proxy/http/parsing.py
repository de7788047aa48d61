"""Parse bytes into one complete HTTP request, or raise RequestError. No I/O.

In host mode guests reach this parser with no haproxy in between, so it accepts what haproxy
accepts. httptools and h11 do not: the first knows a fixed list of methods, the second requires a
Host header, and both refuse a tab in the request line. Leniency cannot enable request smuggling,
because a connection carries only one request, and the request to Nova is built from scratch.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

MAX_HEAD = 16 * 1024
# haproxy lets 100 through, and adds its own.
MAX_HEADERS = 128
MAX_BODY = 64 * 1024
# Each chunk takes time on the event loop. Nova's longest password fits even in chunks of one byte.
MAX_CHUNKS = 1024

_TOKEN = r"[-!#$%&'*+.^_`|~0-9A-Za-z]+"
_REQUEST_LINE = re.compile(rf"({_TOKEN})[ \t]+([\x21-\x7e]+)[ \t]+HTTP/([0-9]\.[0-9])")
# RFC 9112 lets a target start with a scheme and a host, which mean nothing here.
_SCHEME_AND_HOST = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://[^/?]*")
_FIELD = re.compile(rf"^({_TOKEN}):([^\r\0\n]*)\n", re.MULTILINE)
_FOLD = re.compile(r"\n[ \t]+")
_LENGTH = re.compile(r"[0-9]+")
_EMPTY_LINE = re.compile(rb"\n\r?\n")
_CHUNK_SIZE = re.compile(rb"([0-9A-Fa-f]+)[ \t]*(?:;[^\r]*)?")


class HttpRequest(NamedTuple):
    """Header names are in lower case, and the values of a repeated one are joined by commas."""

    method: str
    target: str
    headers: Mapping[str, str]
    body: bytes


class RequestError(Exception):
    def __init__(self, status: int, reason: str) -> None:
        super().__init__(reason)
        self.status = status


class RequestParser:
    """An incremental parser. `head` is the request without its body, once that has arrived."""

    def __init__(self) -> None:
        self.head: HttpRequest | None = None
        self.expects_continue = False
        self._buffer = bytearray()
        self._head_bytes_left = MAX_HEAD
        self._length = 0
        self._chunks: _ChunkedBody | None = None

    def feed(self, data: bytes) -> HttpRequest | None:
        """Return the request once it is complete, or raise RequestError. Either ends parsing."""
        head = self.head
        if head:
            self._buffer += data
        elif not (head := self._read_head(data)):
            return None
        if self._chunks:
            body = self._chunks.read(self._buffer)
        elif not self._length:
            return head
        else:
            body = self._buffer[: self._length] if len(self._buffer) >= self._length else None
        if body is None:
            return None
        return HttpRequest(head.method, head.target, head.headers, bytes(body))

    def _read_head(self, data: bytes) -> HttpRequest | None:
        buffer = self._buffer
        if not buffer:  # Empty lines may come first (RFC 9112, section 2.2).
            stripped = data.lstrip(b"\r\n")
            self._head_bytes_left -= len(data) - len(stripped)
            data = stripped
        searched = max(0, len(buffer) - 2)
        buffer += data
        if not (end := _EMPTY_LINE.search(buffer, searched, max(0, self._head_bytes_left))):
            if len(buffer) >= self._head_bytes_left:
                raise RequestError(431, f"The request's head exceeds {MAX_HEAD} bytes.")
            if (newline := buffer.find(b"\n", searched)) >= 0 and buffer.find(b"\n") == newline:
                # Fail early: a client that does not speak HTTP may never send an empty line.
                _request_line(buffer[:newline].decode("latin-1").removesuffix("\r"))
            return None
        text = buffer[: end.start() + 1].decode("latin-1").replace("\r\n", "\n")
        del buffer[: end.end()]
        first, _, fields = text.partition("\n")
        method, target, version = _request_line(first)
        headers = _headers(fields)
        self._length = _content_length(headers)
        if "transfer-encoding" in headers:  # It overrides a length (RFC 9112, section 6.3).
            if headers["transfer-encoding"].lower() != "chunked":
                raise RequestError(400, "The only transfer coding understood is chunked.")
            self._chunks = _ChunkedBody()
        elif self._length > MAX_BODY:
            raise _body_too_large()
        expectation = headers.get("expect", "").lower()
        self.expects_continue = version >= "1.1" and expectation == "100-continue"
        self.head = HttpRequest(method, target, headers, b"")
        return self.head


def _request_line(line: str) -> tuple[str, str, str]:
    if not (match := _REQUEST_LINE.fullmatch(line)):
        raise RequestError(400, "The request line is not valid.")
    method, target, version = match[1].upper(), match[2], match[3]
    if target[0] != "/" and (prefix := _SCHEME_AND_HOST.match(target)):
        target = "/" + target[prefix.end() :].removeprefix("/")
    if method == "CONNECT" or not target.startswith("/"):
        raise RequestError(400, "The request names no document.")
    return method, target, version


def _headers(fields: str) -> dict[str, str]:
    """Each line of `fields` ends in a line feed."""
    if fields.count("\n") > MAX_HEADERS:
        raise RequestError(431, f"The request has more than {MAX_HEADERS} header lines.")
    unfolded = _FOLD.sub(" ", fields)
    if len(found := _FIELD.findall(unfolded)) != unfolded.count("\n"):
        raise RequestError(400, "A header is not valid.")
    headers: dict[str, str] = {}
    for name, value in found:
        name, value = name.lower(), value.strip(" \t")
        if "_" not in name:  # WSGI spells "-" and "_" alike.
            headers[name] = f"{headers[name]},{value}" if name in headers else value
    return headers


def _content_length(headers: Mapping[str, str]) -> int:
    """The Content-Length, which may be repeated if the values agree (RFC 9110, section 8.6)."""
    if "content-length" not in headers:
        return 0
    values = {each.strip(" \t") for each in headers["content-length"].split(",", MAX_HEADERS)}
    if not all(map(_LENGTH.fullmatch, values)) or len({v.lstrip("0") for v in values}) > 1:
        raise RequestError(400, "The Content-Length is not valid.")
    # int() refuses thousands of digits, and ten are enough to be too large.
    return int(values.pop().lstrip("0")[:10] or 0)


class _ChunkedBody:
    """Decodes a chunked body. Trailers are dropped, so that they cannot forge haproxy's headers."""

    def __init__(self) -> None:
        self._body = bytearray()
        self._size: int | None = None  # The current chunk's size, once it is known.
        self._in_trailers = False
        self._chunks = 0
        self._framing_bytes_left = MAX_BODY

    def read(self, buffer: bytearray) -> bytearray | None:
        """Consume what can be used of the buffer. Returns the body once it is complete."""
        while (line := self._line(buffer)) is not None:
            if self._size is not None:
                if line:
                    raise RequestError(400, "A chunk is longer than it says.")
                self._size = None
                continue
            if self._in_trailers and not line:
                return self._body
            self._chunks += 1
            if self._chunks > MAX_CHUNKS:
                raise RequestError(
                    413, f"The request has more than {MAX_CHUNKS} chunks and trailers."
                )
            if not self._in_trailers:
                self._begin_chunk(line)
        return None

    def _begin_chunk(self, line: bytes) -> None:
        if not (match := _CHUNK_SIZE.fullmatch(line)):
            raise RequestError(400, "A chunk's size is not valid.")
        size = int(match[1], 16)
        if len(self._body) + size > MAX_BODY:
            raise _body_too_large()
        self._size, self._in_trailers = size or None, not size

    def _line(self, buffer: bytearray) -> bytes | None:
        """The next line after the current chunk's data, which goes to the body."""
        start = self._size or 0
        end = buffer.find(b"\n", start, start + self._framing_bytes_left)
        if end < 0:
            if len(buffer) >= start + self._framing_bytes_left:
                raise RequestError(413, f"The chunks' sizes and trailers exceed {MAX_BODY} bytes.")
            return None
        self._framing_bytes_left -= end + 1 - start
        self._body += buffer[:start]
        line = bytes(buffer[start:end]).removesuffix(b"\r")
        del buffer[: end + 1]
        return line


def _body_too_large() -> RequestError:
    return RequestError(413, f"The request's body exceeds {MAX_BODY} bytes.")
