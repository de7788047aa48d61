"""Encode an HTTP request and parse its reply, with a limit on the reply's size.

`upstream` does that on the event loop. `exchange` does it on a blocking socket, within one
deadline: http.client's timeout is per read, so a very slow peer could block a thread for ever.
"""

import io
import socket
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple

import httptools

if TYPE_CHECKING:  # The reporter uses this module, and needs no asyncio.
    from metadata_proxy.http.streaming import StreamedBody

MAX_REPLY = 16 * 2**20
# A body of up to this size needs no reservation. Nova's user-data is always smaller.
SMALL_REPLY = 64 * 1024
# The most bytes that a reply's headers and chunk-size lines may take.
_MAX_FRAMING = 2**20

# Called with the size of a large body; returns whether the memory could be reserved.
Reserve = Callable[[int], bool]


class HttpReply(NamedTuple):
    """A complete reply, or one whose body is still arriving in `stream`."""

    status: int
    headers: Mapping[str, str]
    body: bytes
    reusable: bool
    stream: "StreamedBody | None" = None


class BadReply(OSError):
    """The peer sent something other than a complete reply."""


class NotHttp(BadReply):
    """The peer speaks another protocol."""


class NoReply(BadReply):
    """The peer closed the connection without replying, as it may if the connection was idle."""


class ReplyDeclined(BadReply):
    """The peer answered, but the client stopped reading the reply because of its size."""


class ReplyTooLarge(ReplyDeclined):
    """The reply exceeds MAX_REPLY, so a retry would not help."""


class NoReplyMemory(ReplyDeclined):
    """The reply needs `size` bytes of memory, which could not be reserved."""

    def __init__(self, size: int) -> None:
        super().__init__("too many large replies are being sent")
        self.size = size


def remaining(deadline: float) -> float:
    if (seconds := deadline - time.monotonic()) <= 0:
        raise TimeoutError("timed out")
    return seconds


def header_lines(headers: Mapping[str, str]) -> str:
    lines = [f"{name}: {value}" for name, value in headers.items()]
    if not all(map(str.isprintable, lines)):
        raise ValueError("a header holds a control character")
    return "\r\n".join([*lines, ""])


def encode(
    method: str, target: str, host: str, body: bytes = b"", lines: str = "", request_id: str = ""
) -> bytes:
    """A request's bytes. `lines` are further headers, as `header_lines` returns them."""
    if not f"{method}{target}{host}{request_id}".isprintable():
        raise ValueError("a header holds a control character")
    if request_id:
        lines += f"X-OpenStack-Request-ID: {request_id}\r\n"
    if body or method != "GET":
        lines += f"Content-Length: {len(body)}\r\n"
    return f"{method} {target} HTTP/1.1\r\nHost: {host}\r\n{lines}\r\n".encode("ascii") + body


class ReplyParser:
    """Parses the reply to one request, which must not be a HEAD. No I/O. Call `close` at the end.

    `reserve` is asked for the memory of a body that exceeds SMALL_REPLY.
    """

    def __init__(self, reserve: Reserve | None = None) -> None:
        self._parser, self._reserve = httptools.HttpResponseParser(self), reserve
        self._headers: dict[str, str] = {}
        self._buffer = io.BytesIO()  # BytesIO.getvalue() makes no copy.
        self._body: io.BytesIO | StreamedBody = self._buffer
        self._reply: HttpReply | None = None
        self._status = self._received = 0
        self._reserved = SMALL_REPLY

    def feed(self, data: bytes) -> HttpReply | None:
        """Return the reply once it is complete. No data means end of file. Raises BadReply."""
        if not data:
            return self._at_end_of_file()
        self._received += len(data)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            raise NotHttp("the reply is not valid HTTP") from None
        if not self._reply or self._received > SMALL_REPLY:
            self._check_size()
        return self._reply

    def explain(self, error: OSError) -> OSError:
        """The error to report for a failure of the socket."""
        return _no_reply() if isinstance(error, ConnectionError) and not self._received else error

    def length_to_stream(self) -> int:
        """The body's length, if this is a 200 of known length and over SMALL_REPLY have arrived."""
        is_due = self._status == 200 and self._body is self._buffer
        return self._length() if is_due and self._buffer.tell() > SMALL_REPLY else 0

    def stream_to(self, stream: "StreamedBody") -> HttpReply:
        """Put the body into `stream` from now on, and return the reply as it is so far."""
        stream.write(self._buffer.getvalue())
        self._buffer.truncate(0)
        self._body = stream
        return HttpReply(self._status, self._headers, b"", False, stream)

    def close(self) -> None:
        """Free the body now. A reference cycle, or an error's traceback, would keep it."""
        del self._parser
        self._body, self._reply = self._buffer, None
        self._buffer.close()

    def on_message_begin(self) -> None:
        if self._reply:
            raise BadReply("a second reply")
        self._headers, self._status = {}, 0

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.decode("latin-1").lower()] = value.decode("latin-1").strip()

    def on_headers_complete(self) -> None:
        self._status = self._parser.get_status_code()

    def on_body(self, piece: bytes) -> None:
        self._body.write(piece)

    def on_message_complete(self) -> None:
        if self._status >= 200:
            reusable = self._parser.should_keep_alive()
            self._reply = HttpReply(self._status, self._headers, self._buffer.getvalue(), reusable)

    def _length(self) -> int:
        length = self._headers.get("content-length", "")
        return int(length) if length.isdecimal() else 0

    def _check_size(self) -> None:
        """A large body of unknown length counts as MAX_REPLY until it is complete."""
        needed = size = self._body.tell()
        if self._status and not self._reply:
            needed = self._length() or (size if size <= SMALL_REPLY else max(size, MAX_REPLY))
        if needed > MAX_REPLY or self._received > size + _MAX_FRAMING:
            raise ReplyTooLarge(f"the reply exceeds {MAX_REPLY} bytes")
        if self._reserve and needed > self._reserved:
            if not self._reserve(needed):
                raise NoReplyMemory(needed)
            self._reserved = needed

    def _at_end_of_file(self) -> HttpReply:
        if not self._received:
            raise _no_reply()
        if self._status < 200 or self._headers.keys() & {"content-length", "transfer-encoding"}:
            raise BadReply("the reply was cut short")
        return HttpReply(self._status, self._headers, self._buffer.getvalue(), reusable=False)


def _no_reply() -> NoReply:
    return NoReply("closed the connection without a reply")


def exchange(connection: socket.socket, request: bytes, deadline: float) -> HttpReply:
    """Send the request on a blocking socket, and return the reply. Raises OSError."""
    parser, reply = ReplyParser(), None
    try:
        connection.settimeout(remaining(deadline))
        connection.sendall(request)
        while not reply:
            connection.settimeout(remaining(deadline))
            reply = parser.feed(connection.recv(2**16))
    except ConnectionError as error:
        raise parser.explain(error) from None
    finally:
        parser.close()
    return reply
