"""One HTTP exchange on a connected socket, under a deadline for the whole of it.

http.client's timeout is per read, so a peer that drips its reply could hold a thread for ever.
"""

import socket
import time
from collections.abc import Mapping
from dataclasses import dataclass

import httptools

MAX_REPLY = 16 * 2**20


@dataclass(frozen=True)
class Reply:
    status: int
    headers: Mapping[str, str]
    body: bytes
    reusable: bool


class BadReply(OSError):
    """The peer sent something other than a complete reply."""


class NoReply(BadReply):
    """The peer closed the connection without a byte, as it may after an idle spell."""


class ReplyTooLarge(BadReply):
    """Asking again would not help."""


def remaining(deadline: float) -> float:
    if (seconds := deadline - time.monotonic()) <= 0:
        raise TimeoutError("timed out")
    return seconds


def _limit(connection: socket.socket, deadline: float) -> None:
    """Setting a timeout hands the interpreter to another thread, so a near one is kept."""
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
        self.reply: Reply | None = None
        self._headers: dict[str, str] = {}
        self._pieces: list[bytes] = []
        self._status = 0

    def on_message_begin(self) -> None:
        if self.reply:
            raise BadReply("a second reply")
        self._headers, self._pieces, self._status = {}, [], 0

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.decode("latin-1").lower()] = value.decode("latin-1").strip()

    def on_headers_complete(self) -> None:
        self._status = self.parser.get_status_code()

    def on_body(self, piece: bytes) -> None:
        self._pieces.append(piece)

    def on_message_complete(self) -> None:
        if self._status >= 200:
            reusable = self.parser.should_keep_alive()
            self.reply = Reply(self._status, self._headers, b"".join(self._pieces), reusable)

    def at_end_of_file(self) -> Reply:
        if self._status < 200 or self._headers.keys() & {"content-length", "transfer-encoding"}:
            raise BadReply("the reply was cut short")
        return Reply(self._status, self._headers, b"".join(self._pieces), reusable=False)


def exchange(connection: socket.socket, request: bytes, deadline: float) -> Reply:
    """Raises OSError. The request must not be a HEAD."""
    reading, received = _ReplyParser(), 0
    try:
        _limit(connection, deadline)
        connection.sendall(request)
        while reading.reply is None:
            _limit(connection, deadline)
            data = connection.recv(2**16)
            if not data:
                if not received:
                    raise ConnectionResetError
                return reading.at_end_of_file()
            received += len(data)
            if received > MAX_REPLY:
                raise ReplyTooLarge(f"the reply exceeds {MAX_REPLY} bytes")
            reading.parser.feed_data(data)
    except ConnectionError:
        if received:
            raise
        raise NoReply("closed the connection without a reply") from None
    except (httptools.HttpParserError, httptools.HttpParserUpgrade):
        raise BadReply("the reply is not valid HTTP") from None
    finally:
        del reading.parser  # The two hold each other, and with them the body, until a collection.
    return reading.reply
