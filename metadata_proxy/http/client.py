"""Send one HTTP request on a connected socket and read the reply, all within one deadline.

http.client's timeout is per read, so a peer that replies very slowly could block a thread for ever.
"""

import io
import socket
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import httptools

MAX_REPLY = 16 * 2**20
# A body of up to this size needs no reservation. Nova's user-data is always smaller.
SMALL_REPLY = 64 * 1024
# The most bytes that a reply's headers and chunk-size lines may take.
_MAX_FRAMING = 2**20

# Called with the size of a large body; returns whether the memory could be reserved.
Reserve = Callable[[int], bool]


@dataclass(frozen=True)
class HttpReply:
    status: int
    headers: Mapping[str, str]
    body: bytes
    reusable: bool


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


def _set_timeout(connection: socket.socket, deadline: float) -> None:
    """Set the socket's timeout. That releases the GIL, so skip changes of under 1%."""
    if abs((seconds := remaining(deadline)) - (connection.gettimeout() or 0)) > seconds / 100:
        connection.settimeout(seconds)


def encode(method: str, target: str, headers: Mapping[str, str], body: bytes = b"") -> bytes:
    lines = [f"{method} {target} HTTP/1.1", *(f"{n}: {value}" for n, value in headers.items())]
    if body or method != "GET":
        lines.append(f"Content-Length: {len(body)}")
    if not all(line.isprintable() for line in lines):
        raise ValueError("a header holds a control character")
    return "\r\n".join([*lines, "", ""]).encode("ascii") + body


class _ReplyParser:
    def __init__(self) -> None:
        self.parser = httptools.HttpResponseParser(self)
        self.reply: HttpReply | None = None
        self._headers: dict[str, str] = {}
        self.body = io.BytesIO()  # BytesIO.getvalue() makes no copy.
        self._status = 0

    def on_message_begin(self) -> None:
        if self.reply:
            raise BadReply("a second reply")
        self._headers, self._status = {}, 0

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.decode("latin-1").lower()] = value.decode("latin-1").strip()

    def on_headers_complete(self) -> None:
        self._status = self.parser.get_status_code()

    def on_body(self, piece: bytes) -> None:
        self.body.write(piece)

    def on_message_complete(self) -> None:
        if self._status >= 200:
            reusable = self.parser.should_keep_alive()
            self.reply = HttpReply(self._status, self._headers, self.body.getvalue(), reusable)

    def bytes_needed(self) -> int:
        """The body's size as known so far. A large body of unknown length counts as MAX_REPLY."""
        size = len(self.reply.body) if self.reply else self.body.tell()
        if self.reply or not self._status:
            return size
        if (length := self._headers.get("content-length", "")).isdecimal():
            return int(length)
        return size if size <= SMALL_REPLY else max(size, MAX_REPLY)

    def at_end_of_file(self) -> HttpReply:
        if self._status < 200 or self._headers.keys() & {"content-length", "transfer-encoding"}:
            raise BadReply("the reply was cut short")
        return HttpReply(self._status, self._headers, self.body.getvalue(), reusable=False)


def exchange(
    connection: socket.socket, request: bytes, deadline: float, reserve: Reserve | None = None
) -> HttpReply:
    """Send the request, which must not be a HEAD, and return the reply. Raises OSError."""
    reading, received, reserved = _ReplyParser(), 0, SMALL_REPLY
    try:
        _set_timeout(connection, deadline)
        connection.sendall(request)
        while reading.reply is None:
            _set_timeout(connection, deadline)
            data = connection.recv(2**16)
            if not data:
                if not received:
                    raise ConnectionResetError
                return reading.at_end_of_file()
            received += len(data)
            reading.parser.feed_data(data)
            needed = reading.bytes_needed()
            if needed > MAX_REPLY or received > reading.body.tell() + _MAX_FRAMING:
                raise ReplyTooLarge(f"the reply exceeds {MAX_REPLY} bytes")
            if reserve and needed > reserved:
                if not reserve(needed):
                    raise NoReplyMemory(needed)
                reserved = needed
    except ConnectionError:
        if received:
            raise
        raise NoReply("closed the connection without a reply") from None
    except (httptools.HttpParserError, httptools.HttpParserUpgrade):
        raise NotHttp("the reply is not valid HTTP") from None
    finally:
        del reading.parser  # Break the reference cycle, which would keep the body in memory.
        reading.body.close()  # An error's traceback would keep a partial body.
    return reading.reply
