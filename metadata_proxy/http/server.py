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
import resource
import socket
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import cast

from metadata_proxy.http import tcp, wsgi
from metadata_proxy.http.connection import Connection, State
from metadata_proxy.http.fair_queue import Admission, Lane
from metadata_proxy.http.limits import UNKNOWN, ConnectionTable, Limits
from metadata_proxy.http.parsing import Request
from metadata_proxy.http.wsgi import Answer, Exchange

LOG = logging.getLogger(__name__)

# Connections that are open get a turn of the loop after this many new ones.
_ACCEPTS_AT_ONCE = 32
_ACCEPT_AGAIN_SECONDS = 0.1


@dataclass(frozen=True)
class Direct:
    """For TCP listeners that clients reach with no proxy between, and that end with the process."""

    # Who is at a peer's address.
    lane: Callable[[str], Lane]
    # Amends a request, given the address that it came from.
    stamp: Callable[[Request, str], Request]
    # The time to send a request's head. The door's deadline counts from then.
    head_seconds: float


@dataclass(frozen=True)
class Door:
    """Listeners with their own app, threads and limits, so that one busy door holds up no other."""

    listeners: Sequence[socket.socket]
    app: wsgi.App
    threads: int
    deadline: float
    backlog: int = 128
    # The part of the process's limit on descriptors that its connections may use.
    descriptor_share: float = 1 / 16
    lane: Callable[[Request], Lane] = lambda request: Lane(request.target.partition("?")[0], "")
    record: Callable[[Exchange, Answer], None] = lambda exchange, answer: None
    direct: Direct | None = None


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
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        limits = Limits.within(int(descriptors * door.descriptor_share), door.threads)
        self.connections: ConnectionTable[Connection] = ConnectionTable(limits)
        self.running: dict[Connection, float] = {}  # With the time its thread should be done.
        self._admission: Admission[Connection] = Admission(limits.threads, limits.waiting)
        self._threads = 0
        self._to_do: queue.SimpleQueue[Connection] = queue.SimpleQueue()
        self._done: collections.deque[tuple[Connection, Answer]] = collections.deque()
        self._called = self._leaving = False

    def listen(self, listener: socket.socket) -> None:
        if self.door.direct or not self._leaving:
            self.loop.add_reader(listener.fileno(), self._accept, listener)

    def stop_accepting(self) -> None:
        self._leaving = True
        for listener in self.door.listeners:
            if self.door.direct:  # No other process will take what is in its backlog.
                tcp.drop_incoming(listener, True)
            else:
                self.loop.remove_reader(listener.fileno())

    def _accept(self, listener: socket.socket) -> None:
        for _ in range(_ACCEPTS_AT_ONCE):
            try:
                end, address = listener.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError as error:
                LOG.error("Cannot accept a connection, and will try again: %s", error)
                self.loop.remove_reader(listener.fileno())
                self.loop.call_later(_ACCEPT_AGAIN_SECONDS, self.listen, listener)
                return
            self._open(end, address[0] if isinstance(address, tuple) else "")

    def _open(self, end: socket.socket, peer: str) -> None:
        end.setblocking(False)
        lane, seconds = UNKNOWN, self.door.deadline
        if direct := self.door.direct:
            lane, seconds = direct.lane(peer), direct.head_seconds
            if self._leaving:
                tcp.drop_incoming(end, False)
        connection = Connection(self, end, peer, lane, seconds)
        self._count(connection)
        connection.start()

    def _count(self, connection: Connection) -> None:
        self.connections.put(connection, connection.exchange.lane, idle=True)
        if surplus := self.connections.surplus(connection.exchange.lane):
            surplus.turn_away("Too many connections are open")
            surplus.close()

    def on_head(self, connection: Connection, head: Request) -> None:
        if self.door.direct:
            connection.restart_deadline(self.door.deadline)
        else:
            connection.exchange.lane = self.door.lane(head)
            self._count(connection)

    def on_request(self, connection: Connection, request: Request) -> None:
        exchange, direct = connection.exchange, self.door.direct
        exchange.request = direct.stamp(request, connection.peer) if direct else request
        self.connections.put(connection, exchange.lane, idle=False)
        if self._admission.add(connection, exchange.lane):
            self._dispatch()
        else:
            connection.turn_away("Too many requests are waiting")

    def on_answer(self, connection: Connection, answer: Answer) -> None:
        exchange = connection.exchange
        self._admission.withdraw(connection, exchange.lane)
        self.connections.put(connection, exchange.lane, idle=True)
        self.door.record(exchange, answer)

    def on_close(self, connection: Connection) -> None:
        self.connections.remove(connection)
        if connection not in self.running and connection.exchange.reservation:
            connection.exchange.reservation.release()

    def _dispatch(self) -> None:
        while connection := self._admission.start_next():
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

    def _work(self, connection: Connection) -> None:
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
            self._admission.finish(connection.exchange.lane)
            if connection.state is State.WORKING:
                connection.answer(answer)
            elif connection.exchange.reservation:
                connection.exchange.reservation.release()
        self._dispatch()


class Server:
    """Use it inside a running event loop."""

    def __init__(self, doors: Sequence[Door]) -> None:
        self._halls = [_Hall(door) for door in doors]

    async def open(self) -> None:
        for hall in self._halls:
            for listener in hall.door.listeners:
                listener.setblocking(False)
                if listener.family != socket.AF_UNIX:  # Its connections inherit this.
                    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                listener.listen(hall.door.backlog)
                hall.listen(listener)

    def stop_accepting(self) -> None:
        """Other processes' copies of the listeners stay open."""
        for hall in self._halls:
            hall.stop_accepting()

    def doors(self) -> list[Door]:
        return [hall.door for hall in self._halls]

    def connections(self) -> list[tuple[Door, Connection]]:
        return [(hall.door, each) for hall in self._halls for each in hall.connections.lanes]

    def overdue_seconds(self) -> float:
        """How far the slowest thread is past its request's deadline."""
        now = time.monotonic()
        return max((now - due for h in self._halls for due in h.running.values()), default=0)
