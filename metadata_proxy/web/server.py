"""Serve WSGI apps from threads, while one event loop does all the waiting for clients.

A thread sees only complete requests, and never touches a socket, so no slow client can hold
one. The loop answers a request itself when its deadline passes. A connection carries one
request: haproxy opens a new one each time, and a second could only have been smuggled.
"""

import asyncio
import collections
import contextlib
import logging
import queue
import socket
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import cast

from metadata_proxy.web import wsgi
from metadata_proxy.web.admission import Admission, Lane
from metadata_proxy.web.parsing import Refusal, Request, RequestParser
from metadata_proxy.web.wsgi import Answer, Exchange

LOG = logging.getLogger(__name__)

MAX_CONNECTIONS = 4096
# How long a client has to take its answer, or to stop sending after a refusal.
_PARTING_SECONDS = 5


@dataclass(frozen=True)
class Door:
    """A listener with its own app and threads, so that one busy door holds up no other."""

    listener: socket.socket
    app: wsgi.App
    threads: int
    deadline: float
    backlog: int = 128
    lane: Callable[[Request], Lane] = lambda request: Lane(request.target.partition("?")[0], "")
    record: Callable[[Exchange, Answer], None] = lambda exchange, answer: None
    # For a TCP listener: amends a request, given the address that it came from.
    stamp: Callable[[Request, str], Request] | None = None


@dataclass(frozen=True)
class Service:
    """What a WSGI worker runs. `trouble` gives a reason to replace the process, if there is one."""

    doors: Sequence[Door]
    trouble: Callable[[], str | None] = lambda: None
    stop: Callable[[bool], None] = lambda for_good: None


class _Hall:
    """Everything that is going on behind one door."""

    def __init__(self, door: Door) -> None:
        self.door = door
        self.loop = asyncio.get_running_loop()
        self.connections: set[_Connection] = set()
        self.idle: dict[_Connection, None] = {}  # Waiting for the client; oldest first.
        self.running: dict[_Connection, float] = {}  # With the time its thread should be done.
        self.admission: Admission[_Connection] = Admission(door.threads)
        self._threads = 0
        self._to_do: queue.SimpleQueue[_Connection] = queue.SimpleQueue()
        self._done: collections.deque[tuple[_Connection, Answer]] = collections.deque()
        self._called = False

    def dispatch(self) -> None:
        while connection := self.admission.start_next():
            self.running[connection] = connection.exchange.deadline
            # A ThreadPoolExecutor's futures would add a tenth to the cost of a request.
            self._to_do.put(connection)
            if self._threads < len(self.running):
                # If no new thread can be started, the work stays queued for an existing one.
                with contextlib.suppress(RuntimeError):
                    threading.Thread(target=self._keep_working, name="request", daemon=True).start()
                    self._threads += 1

    def _keep_working(self) -> None:
        while True:
            self._work(self._to_do.get())

    def _work(self, connection: "_Connection") -> None:
        exchange = connection.exchange
        try:
            answer = wsgi.call(self.door.app, cast(Request, exchange.request), exchange)
        except Exception:
            LOG.exception("A request failed", extra={"request_id": exchange.id})
            answer = wsgi.plain(503, "The request failed; try again.")
        self._done.append((connection, answer))
        if not self._called:  # Waking the loop takes system calls, so answers share one.
            self._called = True
            self.loop.call_soon_threadsafe(self._finish)

    def _finish(self) -> None:
        self._called = False
        while self._done:
            connection, answer = self._done.popleft()
            del self.running[connection]
            self.admission.finish(connection.lane)
            connection.answer(answer)
        self.dispatch()


class _Connection(asyncio.Protocol):
    def __init__(self, hall: _Hall) -> None:
        self._hall = hall
        self._parser: RequestParser | None = RequestParser()
        self._continued = self._answered = False
        self.exchange = Exchange(time.monotonic() + hall.door.deadline)
        self.lane = Lane("", "")

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        hall = self._hall
        self._transport = cast(asyncio.Transport, transport)
        self._timer = hall.loop.call_at(self.exchange.deadline, self.expire)
        if len(hall.connections) >= MAX_CONNECTIONS and hall.idle:
            next(iter(hall.idle)).evict()
        hall.connections.add(self)
        hall.idle[self] = None

    def data_received(self, data: bytes) -> None:
        if self._parser is None:
            return
        try:
            request = self._parser.feed(data)
        except Refusal as refusal:
            self.answer(wsgi.plain(refusal.status, str(refusal)))
            return
        if request:
            self._admit(request)
        elif self._parser.expects_continue and not self._continued:
            self._continued = True
            self._transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def _admit(self, request: Request) -> None:
        hall = self._hall
        self._parser = None
        del hall.idle[self]
        self._transport.pause_reading()
        if hall.door.stamp:
            peer = self._transport.get_extra_info("peername") or ["::"]
            request = hall.door.stamp(request, peer[0])
        self.exchange.request = request
        self.lane = hall.door.lane(request)
        if hall.admission.add(self, self.lane):
            hall.dispatch()
        else:
            self._turn_away("Too many requests are waiting")

    def expire(self) -> None:
        if self._answered:
            self._transport.abort()
        elif self.exchange.request:
            self._turn_away("The answer is not available in time")
        else:
            self.answer(wsgi.plain(408, "The request did not arrive in time."))

    def evict(self) -> None:
        self._turn_away("Too many connections are open")
        del self._hall.idle[self]
        self._transport.abort()

    def _turn_away(self, reason: str) -> None:
        self.exchange.notes.setdefault("why", f'"{reason}"')
        self.answer(wsgi.plain(503, f"{reason}; try again."))

    def answer(self, answer: Answer) -> None:
        if self._answered:
            return
        hall, request = self._hall, self.exchange.request
        self._answered, self._parser = True, None
        hall.admission.withdraw(self, self.lane)
        hall.door.record(self.exchange, answer)
        if self not in hall.connections:
            return
        hall.idle[self] = None
        self._timer.cancel()
        self._transport.write(answer.encode(request.method if request else ""))
        if not request or self._transport.get_write_buffer_size():
            self._timer = hall.loop.call_later(_PARTING_SECONDS, self.expire)
        if request:
            self._transport.close()
            return
        # Closing with bytes unread would reset the connection before the refusal is read.
        try:
            self._transport.write_eof()
        except OSError:
            self._transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        self._hall.connections.discard(self)
        self._hall.idle.pop(self, None)


class Server:
    """Use it inside a running event loop."""

    def __init__(self, doors: Sequence[Door]) -> None:
        self._halls = [_Hall(door) for door in doors]
        self._listening: list[asyncio.Server] = []

    async def open(self) -> None:
        for hall in self._halls:
            door = hall.door
            self._listening.append(
                await hall.loop.create_server(
                    lambda hall=hall: _Connection(hall),  # type: ignore[misc]
                    sock=door.listener,
                    backlog=door.backlog,
                )
            )

    def stop_accepting(self) -> None:
        """Other processes' copies of the listeners stay open."""
        for hall in self._halls:
            # Server.close() would fail the connections that are accepted but not yet set up.
            hall.loop.remove_reader(hall.door.listener.fileno())

    def expire_all(self) -> None:
        for hall in self._halls:
            for connection in list(hall.connections):
                connection.expire()

    def busy(self) -> bool:
        return any(hall.connections for hall in self._halls)

    def overdue_seconds(self) -> float:
        """How far the slowest thread is past its request's deadline."""
        now = time.monotonic()
        return max((now - due for h in self._halls for due in h.running.values()), default=0)
