"""Bytes in, one complete request or a refusal out. No I/O."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import httptools

MAX_HEAD = 16 * 1024
MAX_HEADERS = 100
MAX_BODY = 64 * 1024
# Chunk sizes, extensions and trailers are no part of the body, but must be bounded too.
_MAX_AFTER_HEAD = 8 * MAX_BODY

# RFC 9112 lets a target start with a scheme and a host, which mean nothing here.
_TARGET = re.compile(rb"(?i:https?://[^/]*)?(/[\x21-\x7e]*)")


@dataclass(frozen=True)
class Request:
    """Header names are in lower case, and the values of a repeated one are joined by commas."""

    method: str
    target: str
    headers: Mapping[str, str]
    body: bytes


class Refusal(Exception):
    def __init__(self, status: int, reason: str) -> None:
        super().__init__(reason)
        self.status = status


class _Complete(Exception):
    """Stops the parser, so that whatever follows the first request is never looked at."""


class RequestParser:
    def __init__(self) -> None:
        self.expects_continue = False
        self._parser = httptools.HttpRequestParser(self)
        self._target = b""
        self._headers: dict[str, str] = {}
        self._header_count = 0
        self._body = bytearray()
        self._method = ""  # Set when the head is complete.
        self._received = 0

    def feed(self, data: bytes) -> Request | None:
        """The request once it is complete. Raises Refusal. Call it no more after either."""
        room = max(0, MAX_HEAD - self._received)
        self._received += len(data)
        try:
            self._parser.feed_data(data[:room])
            if self._received >= MAX_HEAD and not self._method:
                raise Refusal(431, f"The request's head exceeds {MAX_HEAD} bytes.")
            if data[room:]:
                self._parser.feed_data(data[room:])
        except httptools.HttpParserCallbackError as error:
            del self._parser  # It holds us in turn, so only a collection would free the two.
            if isinstance(error.__context__, _Complete):
                target = self._target.decode()
                return Request(self._method, target, self._headers, bytes(self._body))
            raise error.__context__ or error from None
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            raise Refusal(400, "The request is not valid HTTP.") from None
        if self._received > MAX_HEAD + _MAX_AFTER_HEAD:
            raise _body_too_large()
        return None

    def on_url(self, piece: bytes) -> None:
        self._target += piece

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._method:
            return  # A trailer comes after the proxy's headers, and must not pass for one.
        self._header_count += 1
        if self._header_count > MAX_HEADERS:
            raise Refusal(431, f"The request has more than {MAX_HEADERS} headers.")
        if b"_" in name:
            return  # WSGI spells "-" and "_" alike.
        key, text = name.decode("latin-1").lower(), value.decode("latin-1").strip(" \t")
        self._headers[key] = f"{self._headers[key]},{text}" if key in self._headers else text

    def on_headers_complete(self) -> None:
        headers, version = self._headers, self._parser.get_http_version()
        if version not in ("1.0", "1.1") or not (target := _TARGET.fullmatch(self._target)):
            raise Refusal(400, "The request line is not valid.")
        self._target = target[1]
        if headers.get("transfer-encoding", "chunked").lower() != "chunked":
            raise Refusal(400, "The only transfer coding understood is chunked.")
        length = int(headers.get("content-length", "0").lstrip("0") or 0)
        if length > MAX_BODY:
            raise _body_too_large()
        if self._parser.should_upgrade() and (length or "transfer-encoding" in headers):
            # The parser would take the body for the start of another protocol, and skip it.
            raise Refusal(400, "A request with a body cannot ask for an upgrade.")
        self._method = self._parser.get_method().decode()
        self.expects_continue = (version, headers.get("expect", "").lower()) == (
            "1.1",
            "100-continue",
        )

    def on_body(self, piece: bytes) -> None:
        self._body += piece
        if len(self._body) > MAX_BODY:
            raise _body_too_large()

    def on_message_complete(self) -> None:
        raise _Complete


def _body_too_large() -> Refusal:
    return Refusal(413, f"The request's body exceeds {MAX_BODY} bytes.")
