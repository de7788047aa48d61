"""One client's connection: read one request, wait for its answer, send that, and close.

It uses its socket directly. An asyncio transport would copy a reply that the client is slow to
read, and would free the descriptor only on a later turn of the loop. The socket is registered with
the loop only when it has to be waited for, which a typical request never needs.
"""

import asyncio
import contextlib
import enum
import socket
import time
from collections.abc import Callable
from typing import Protocol

from metadata_proxy.http import tcp, wsgi
from metadata_proxy.http.deadlines import Deadlines
from metadata_proxy.http.fair_queue import QueueKey
from metadata_proxy.http.parsing import HttpRequest, RequestError, RequestParser
from metadata_proxy.http.streaming import StreamedBody
from metadata_proxy.http.wsgi import HttpResponse, RequestState

# How long a client may read nothing of its response. The stock agents' haproxy allows as long.
STALL_SECONDS = 32
# How long, and how many bytes, a client may keep sending after it has its response.
_LINGER_SECONDS, _LINGER_BYTES = 5, 2**20
_CHECK_SECONDS = 0.5
_READ_BYTES = 2**16
# These flags save the system call that would make each socket non-blocking.
_NOW = int(socket.MSG_DONTWAIT)
# The end of a response waits for the shutdown that follows, so that its packet carries the FIN.
_NOW_WITH_FIN = int(socket.MSG_DONTWAIT | socket.MSG_MORE)


class ConnectionState(enum.Enum):
    READING = enum.auto()
    WORKING = enum.auto()
    SENDING = enum.auto()
    CLOSED = enum.auto()


# Python 3.11 takes several times as long to find an enum's member as to find a global.
READING, WORKING, SENDING, CLOSED = ConnectionState


class ConnectionOwner(Protocol):
    """The server's callbacks for each step of a connection."""

    loop: asyncio.AbstractEventLoop
    deadlines: Deadlines

    def on_head(self, connection: "HttpConnection", head: HttpRequest) -> None: ...

    def on_request(self, connection: "HttpConnection", request: HttpRequest) -> None: ...

    def on_answer(self, connection: "HttpConnection", answer: HttpResponse) -> None: ...

    def on_idle(self, connection: "HttpConnection") -> None:
        """The connection has to wait for its client to send or to read."""

    def on_sent(self, connection: "HttpConnection") -> None:
        """The kernel has the whole response. The owner must call `linger` a moment later."""

    def on_close(self, connection: "HttpConnection") -> None: ...


class HttpConnection:
    """The state machine of one connection. `since` is when it entered its current state."""

    def __init__(
        self,
        owner: ConnectionOwner,
        sock: socket.SocketType,
        peer: str,
        queue_key: QueueKey,
        seconds: float,
    ) -> None:
        self._owner, self._socket, self.peer = owner, sock, peer
        self.state, self.since = READING, time.monotonic()
        self.request_state = RequestState(self.since + seconds, queue_key, peer, self.since)
        self._parser: RequestParser | None = RequestParser()
        self._reading = self._writing = self._client_done = False
        self._head = b""  # The part of the response's head that is not sent yet.
        self._body: bytes | StreamedBody = b""
        self._sent = self._undelivered = self._discarded = 0
        self._progress_at = 0.0
        owner.deadlines.set(self, self.request_state.deadline)

    def start(self) -> None:
        self._read()
        if self.state is READING:
            self._watch_reads(self._read)
            self._owner.on_idle(self)

    def restart_deadline(self, seconds: float) -> None:
        self.request_state.arrived = time.monotonic()
        self.request_state.deadline = self.request_state.arrived + seconds
        self._owner.deadlines.set(self, self.request_state.deadline)

    def _read(self) -> None:
        if not (parser := self._parser) or (data := self._receive()) is None:
            return
        if not data:
            self.close()
            return
        had_head = parser.head
        try:
            request = parser.feed(data)
        except RequestError as refusal:
            self.answer(wsgi.plain(refusal.status, str(refusal)))
            return
        if parser.head and not had_head:
            self._owner.on_head(self, parser.head)
            if not request:
                if parser.expects_continue:
                    with contextlib.suppress(OSError):
                        self._socket.send(b"HTTP/1.1 100 Continue\r\n\r\n", _NOW)
                self._owner.on_idle(self)
        if request:
            self._enter(WORKING)
            self._owner.on_request(self, request)

    def on_deadline(self) -> None:
        if self.state is SENDING:
            self._check()
        elif self.request_state.request:
            self.turn_away("The answer is not available in time")
        else:
            self.answer(wsgi.plain(408, "The request did not arrive in time."))

    def turn_away(self, reason: str, limit: wsgi.LimitName | None = None) -> None:
        """Answer 503, unless a response is already being sent."""
        if self.state in (READING, WORKING):
            self.request_state.refused_by = limit
            self.request_state.notes.setdefault("why", f'"{reason}"')
            self.answer(wsgi.plain(503, f"{reason}; try again."))

    def answer(self, answer: HttpResponse) -> None:
        if self.state is not WORKING and self.state is not READING:
            return
        self._enter(SENDING)
        self._progress_at, request = self.since, self.request_state.request
        if self.request_state.reservation:
            self.request_state.reservation.sending_since = self.since
        self._owner.on_answer(self, answer)
        self._head = answer.head
        self._body = b"" if request and request.method == "HEAD" else answer.body
        self._owner.deadlines.set(self, self.since + _CHECK_SECONDS)
        self.write()

    def write(self) -> None:
        """Send what the socket takes of the response. Call it when a streamed body has grown."""
        head, body = self._head, self._body
        if self.state is not SENDING or not (head or body):
            return
        arrived = body.arrived() if isinstance(body, StreamedBody) else memoryview(body)
        flags = _NOW_WITH_FIN if len(arrived) == len(body) else _NOW
        try:
            count = self._socket.sendmsg((head, arrived[self._sent :]), (), flags)
        except BlockingIOError:
            count = 0
        except OSError:
            self.close()
            return
        if count >= len(head):
            self._sent += count - len(head)
        self._head = head[count:]
        if self._head or self._sent < len(body):
            self._watch_writes(bool(self._head) or self._sent < len(arrived))
            if head:
                self._owner.on_idle(self)
        elif self.request_state.request and not self.peer:
            self.close()  # A unix socket's peer has every byte by now.
        else:
            self._finish_sending()

    def _finish_sending(self) -> None:
        self._body, self._sent = b"", 0
        self._watch_writes(False)
        try:
            self._socket.shutdown(socket.SHUT_WR)
        except OSError:
            self.close()
        else:
            self._owner.on_sent(self)

    def linger(self) -> None:
        """Close once the client has. Closing with bytes unread would reset the connection."""
        if self.state is SENDING:
            self._discard()
        if self.state is SENDING and not self._client_done:
            self._watch_reads(self._discard)

    def _discard(self) -> None:
        if (data := self._receive()) is None:
            return
        self._discarded += len(data)
        if not data or self._discarded > _LINGER_BYTES:
            self._client_done = True
            self._watch_reads(None)
            if not self.undelivered():
                self._close()

    def _check(self) -> None:
        now, left = time.monotonic(), self.undelivered()
        reservation = self.request_state.reservation
        # While a streamed body waits for its upstream, the upstream's deadline applies.
        if left != self._undelivered or (self._body and not self._writing):
            self._undelivered, self._progress_at = left, now
        if left:
            give_up = now - self._progress_at > STALL_SECONDS
            give_up |= bool(reservation and reservation.revoked)
        else:
            give_up = self._client_done or now - self._progress_at > _LINGER_SECONDS
            if reservation:
                reservation.release()
        if give_up:
            self.close()
        else:
            self._owner.deadlines.set(self, now + _CHECK_SECONDS)

    def undelivered(self) -> int:
        """The number of response bytes that have not reached the client's kernel yet."""
        in_kernel = max(0, tcp.unacknowledged(self._socket) - 1) if self.peer else 0
        return in_kernel + len(self._head) + len(self._body) - self._sent

    def close(self) -> None:
        """Close now. If that cuts a response short, a TCP client gets a reset."""
        if self.state is not CLOSED:
            if self.peer and self.undelivered():
                tcp.reset_on_close(self._socket)
            self._close()

    def _close(self) -> None:
        self._enter(CLOSED)
        if self._writing:
            self._watch_writes(False)
        self._owner.deadlines.clear(self)
        self._socket.close()
        self._head, self._body, self._sent = b"", b"", 0
        self._owner.on_close(self)

    def _receive(self) -> bytes | None:
        """The bytes received: empty at end of file, None if there are none yet or on an error."""
        try:
            return self._socket.recv(_READ_BYTES, _NOW)
        except BlockingIOError:
            return None
        except OSError:
            self.close()
            return None

    def _enter(self, state: ConnectionState) -> None:
        self.state, self.since, self._parser = state, time.monotonic(), None
        if self._reading:
            self._watch_reads(None)

    def _watch_reads(self, callback: Callable[[], None] | None) -> None:
        if callback:
            self._owner.loop.add_reader(self._socket.fileno(), callback)
        elif self._reading:
            self._owner.loop.remove_reader(self._socket.fileno())
        self._reading = bool(callback)

    def _watch_writes(self, wanted: bool) -> None:
        if wanted and not self._writing:
            self._owner.loop.add_writer(self._socket.fileno(), self.write)
        elif self._writing and not wanted:
            self._owner.loop.remove_writer(self._socket.fileno())
        self._writing = wanted
