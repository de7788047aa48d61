"""One client's connection: read one request, wait for its answer, send that, and close.

It uses its socket directly. An asyncio transport would copy a reply that the client is slow to
read, and would free the descriptor only on a later turn of the loop.
"""

import asyncio
import contextlib
import enum
import socket
import time
from collections.abc import Callable
from typing import Protocol

from metadata_proxy.http import tcp, wsgi
from metadata_proxy.http.fair_queue import QueueKey
from metadata_proxy.http.parsing import HttpRequest, RequestError, RequestParser
from metadata_proxy.http.wsgi import HttpResponse, RequestState

# How long a client may read nothing of its response. The stock agents' haproxy allows as long.
STALL_SECONDS = 32
# How long, and how many bytes, a client may keep sending after it has its response.
_LINGER_SECONDS, _LINGER_BYTES = 5, 2**20
_CHECK_SECONDS = 0.5
_READ_BYTES = 2**16


class ConnectionState(enum.Enum):
    READING = enum.auto()
    WORKING = enum.auto()
    SENDING = enum.auto()
    CLOSED = enum.auto()


class ConnectionOwner(Protocol):
    """The server's callbacks for each step of a connection."""

    loop: asyncio.AbstractEventLoop

    def on_head(self, connection: "HttpConnection", head: HttpRequest) -> None: ...

    def on_request(self, connection: "HttpConnection", request: HttpRequest) -> None: ...

    def on_answer(self, connection: "HttpConnection", answer: HttpResponse) -> None: ...

    def on_close(self, connection: "HttpConnection") -> None: ...


class HttpConnection:
    """The state machine of one connection. `since` is when it entered its current state."""

    def __init__(
        self,
        owner: ConnectionOwner,
        sock: socket.socket,
        peer: str,
        queue_key: QueueKey,
        seconds: float,
    ) -> None:
        self._owner, self._loop, self._socket, self.peer = owner, owner.loop, sock, peer
        self.state, self.since = ConnectionState.READING, time.monotonic()
        self.request_state = RequestState(self.since + seconds, queue_key, peer)
        self._timer = self._loop.call_at(self.request_state.deadline, self.expire)
        self._parser: RequestParser | None = RequestParser()
        self._reading = self._writing = self._client_done = False
        self._unsent: list[memoryview] = []
        self._undelivered, self._progress_at, self._discarded = 0, 0.0, 0

    def start(self) -> None:
        """Read at once: the request has often arrived, so the socket need not be registered."""
        self._read()
        if self.state is ConnectionState.READING:
            self._watch_reads(self._read)

    def restart_deadline(self, seconds: float) -> None:
        self.request_state.arrived = time.monotonic()
        self.request_state.deadline = self.request_state.arrived + seconds
        self._set_timer(seconds, self.expire)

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
            if parser.expects_continue and not request:
                with contextlib.suppress(OSError):
                    self._socket.send(b"HTTP/1.1 100 Continue\r\n\r\n")
        if request and self.state is ConnectionState.READING:
            self._enter(ConnectionState.WORKING)
            self._owner.on_request(self, request)

    def expire(self) -> None:
        if self.request_state.request:
            self.turn_away("The answer is not available in time")
        else:
            self.answer(wsgi.plain(408, "The request did not arrive in time."))

    def turn_away(self, reason: str, limit: wsgi.LimitName | None = None) -> None:
        """Answer 503, unless a response is already being sent."""
        if self.state in (ConnectionState.READING, ConnectionState.WORKING):
            self.request_state.refused_by = limit
            self.request_state.notes.setdefault("why", f'"{reason}"')
            self.answer(wsgi.plain(503, f"{reason}; try again."))

    def answer(self, answer: HttpResponse) -> None:
        if self.state not in (ConnectionState.READING, ConnectionState.WORKING):
            return
        self._enter(ConnectionState.SENDING)
        self._progress_at, request = self.since, self.request_state.request
        if self.request_state.reservation:
            self.request_state.reservation.sending_since = self.since
        self._owner.on_answer(self, answer)
        self._unsent = [memoryview(b) for b in answer.encode(request.method if request else "")]
        self._set_timer(_CHECK_SECONDS, self._check)
        self._write()

    def _write(self) -> None:
        try:
            sent = self._socket.sendmsg(self._unsent)
        except BlockingIOError:
            sent = 0
        except OSError:
            self.close()
            return
        while self._unsent and sent >= len(self._unsent[0]):
            sent -= len(self._unsent.pop(0))
        if self._unsent:
            self._unsent[0] = self._unsent[0][sent:]
            self._watch_writes(True)
        elif self.request_state.request and not self.peer:
            self.close()  # A unix socket's peer has every byte by now.
        else:
            self._linger()

    def _linger(self) -> None:
        """Closing with bytes unread would reset the connection before the answer is read."""
        self._watch_writes(False)
        try:
            self._socket.shutdown(socket.SHUT_WR)
        except OSError:
            self.close()
        else:
            self._watch_reads(self._discard)

    def _discard(self) -> None:
        if (data := self._receive()) is None:
            return
        self._discarded += len(data)
        if not data or self._discarded > _LINGER_BYTES:
            self._client_done = True
            self._watch_reads(None)
            if not self.undelivered():
                self.close()

    def _check(self) -> None:
        now, left = time.monotonic(), self.undelivered()
        reservation = self.request_state.reservation
        if left != self._undelivered:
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
            self._set_timer(_CHECK_SECONDS, self._check)

    def undelivered(self) -> int:
        """The number of response bytes that have not reached the client's kernel yet."""
        in_kernel = max(0, tcp.unacknowledged(self._socket) - 1) if self.peer else 0
        return in_kernel + sum(map(len, self._unsent))

    def close(self) -> None:
        if self.state is ConnectionState.CLOSED:
            return
        if self.peer and self.undelivered():
            tcp.reset_on_close(self._socket)
        self._enter(ConnectionState.CLOSED)
        self._watch_writes(False)
        self._timer.cancel()
        self._socket.close()
        self._unsent = []
        self._owner.on_close(self)

    def _receive(self) -> bytes | None:
        """The bytes received: empty at end of file, None if there are none yet or on an error."""
        try:
            return self._socket.recv(_READ_BYTES)
        except BlockingIOError:
            return None
        except OSError:
            self.close()
            return None

    def _enter(self, state: ConnectionState) -> None:
        self.state, self.since, self._parser = state, time.monotonic(), None
        self._watch_reads(None)

    def _set_timer(self, seconds: float, callback: Callable[[], None]) -> None:
        self._timer.cancel()
        self._timer = self._loop.call_later(seconds, callback)

    def _watch_reads(self, callback: Callable[[], None] | None) -> None:
        if callback:
            self._loop.add_reader(self._socket.fileno(), callback)
        elif self._reading:
            self._loop.remove_reader(self._socket.fileno())
        self._reading = bool(callback)

    def _watch_writes(self, wanted: bool) -> None:
        if wanted and not self._writing:
            self._loop.add_writer(self._socket.fileno(), self._write)
        elif self._writing and not wanted:
            self._loop.remove_writer(self._socket.fileno())
        self._writing = wanted
