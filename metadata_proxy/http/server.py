"""Serve WSGI apps from threads, while one event loop does all the waiting for clients.

A thread sees only complete requests and never touches a socket, so a slow client cannot block one.
The loop answers a request itself when its deadline passes. A connection carries one request:
haproxy opens a new connection each time, so a second request could only be a smuggled one.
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
from metadata_proxy.http.connection import ConnectionState, HttpConnection
from metadata_proxy.http.fair_queue import FairQueue, QueueKey
from metadata_proxy.http.limits import UNKNOWN, ConnectionLimits, ConnectionTable
from metadata_proxy.http.parsing import HttpRequest
from metadata_proxy.http.wsgi import HttpResponse, RequestState

LOG = logging.getLogger(__name__)

# After accepting this many connections, let the loop serve the open ones.
_ACCEPTS_AT_ONCE = 32
_ACCEPT_AGAIN_SECONDS = 0.1


def _key_by_path(request: HttpRequest) -> QueueKey:
    return QueueKey(request.target.partition("?")[0], "")


@dataclass(frozen=True)
class DirectAccess:
    """Settings for TCP listeners that guests reach without haproxy, as in host mode."""

    # Identifies the client from its source address.
    queue_key: Callable[[str], QueueKey]
    # Returns the request with the identity headers of its source address.
    set_identity_headers: Callable[[HttpRequest, str], HttpRequest]
    # The time allowed for a request's headers. The listener's deadline starts when they arrive.
    head_seconds: float


@dataclass(frozen=True)
class HttpListener:
    """Listening sockets with their own app, threads and limits, isolated from other listeners."""

    listeners: Sequence[socket.socket]
    app: wsgi.WsgiApp
    threads: int
    deadline: float
    backlog: int = 128
    # The part of the process's limit on descriptors that its connections may use.
    descriptor_share: float = 1 / 16
    queue_key: Callable[[HttpRequest], QueueKey] = _key_by_path
    record: Callable[[RequestState, HttpResponse], None] = lambda request_state, answer: None
    direct: DirectAccess | None = None


@dataclass(frozen=True)
class WorkerApp:
    """What a worker serves. `liveness_error` returns a reason to replace the process, or None."""

    http_listeners: Sequence[HttpListener]
    liveness_error: Callable[[], str | None] = lambda: None
    stop: Callable[[bool], None] = lambda final: None


class _ListenerState:
    """The connections, request queue and threads of one HttpListener."""

    def __init__(self, http_listener: HttpListener) -> None:
        self.http_listener = http_listener
        self.loop = asyncio.get_running_loop()
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        limits = ConnectionLimits.within(
            int(descriptors * http_listener.descriptor_share), http_listener.threads
        )
        self.connections: ConnectionTable[HttpConnection] = ConnectionTable(limits)
        self.running: dict[HttpConnection, float] = {}  # With each request's deadline.
        self._fair_queue: FairQueue[HttpConnection] = FairQueue(limits.threads, limits.waiting)
        self._threads = 0
        self._to_do: queue.SimpleQueue[HttpConnection] = queue.SimpleQueue()
        self._done: collections.deque[tuple[HttpConnection, HttpResponse]] = collections.deque()
        self._loop_notified = self._draining = False

    def listen(self, listener: socket.socket) -> None:
        if self.http_listener.direct or not self._draining:
            self.loop.add_reader(listener.fileno(), self._accept, listener)

    def stop_accepting(self) -> None:
        self._draining = True
        for listener in self.http_listener.listeners:
            if self.http_listener.direct:  # No other process would accept its backlog.
                tcp.drop_incoming(listener, True)
            else:
                self.loop.remove_reader(listener.fileno())

    def _accept(self, listener: socket.socket) -> None:
        for _ in range(_ACCEPTS_AT_ONCE):
            try:
                sock, address = listener.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError as error:
                LOG.error("Cannot accept a connection, and will try again: %s", error)
                self.loop.remove_reader(listener.fileno())
                self.loop.call_later(_ACCEPT_AGAIN_SECONDS, self.listen, listener)
                return
            self._open(sock, address[0] if isinstance(address, tuple) else "")

    def _open(self, sock: socket.socket, peer: str) -> None:
        sock.setblocking(False)
        queue_key, seconds = UNKNOWN, self.http_listener.deadline
        if direct := self.http_listener.direct:
            queue_key, seconds = direct.queue_key(peer), direct.head_seconds
            if self._draining:
                tcp.drop_incoming(sock, False)
        connection = HttpConnection(self, sock, peer, queue_key, seconds)
        self._track(connection)
        connection.start()

    def _track(self, connection: HttpConnection) -> None:
        self.connections.put(connection, connection.request_state.queue_key, idle=True)
        if surplus := self.connections.surplus(connection.request_state.queue_key):
            surplus.turn_away("Too many connections are open", "connections")
            surplus.close()

    def on_head(self, connection: HttpConnection, head: HttpRequest) -> None:
        if self.http_listener.direct:
            connection.restart_deadline(self.http_listener.deadline)
        else:
            connection.request_state.queue_key = self.http_listener.queue_key(head)
            self._track(connection)

    def on_request(self, connection: HttpConnection, request: HttpRequest) -> None:
        request_state, direct = connection.request_state, self.http_listener.direct
        request_state.request = (
            direct.set_identity_headers(request, connection.peer) if direct else request
        )
        self.connections.put(connection, request_state.queue_key, idle=False)
        if self._fair_queue.add(connection, request_state.queue_key):
            self._dispatch()
        else:
            connection.turn_away("Too many requests are waiting", "queue")

    def on_answer(self, connection: HttpConnection, answer: HttpResponse) -> None:
        request_state = connection.request_state
        self._fair_queue.withdraw(connection, request_state.queue_key)
        self.connections.put(connection, request_state.queue_key, idle=True)
        self.http_listener.record(request_state, answer)

    def on_close(self, connection: HttpConnection) -> None:
        self.connections.remove(connection)
        if connection not in self.running and connection.request_state.reservation:
            connection.request_state.reservation.release()

    def _dispatch(self) -> None:
        while connection := self._fair_queue.start_next():
            self.running[connection] = connection.request_state.deadline
            # A ThreadPoolExecutor's futures would add a tenth to the cost of a request.
            self._to_do.put(connection)
            if self._threads < len(self.running):
                # If no new thread can be started, the work stays queued for an existing one.
                with contextlib.suppress(RuntimeError):
                    threading.Thread(target=self._run_thread, name="request", daemon=True).start()
                    self._threads += 1

    def _run_thread(self) -> None:
        while True:
            self._work(self._to_do.get())

    def _work(self, connection: HttpConnection) -> None:
        state = connection.request_state
        try:
            answer = wsgi.call(self.http_listener.app, cast(HttpRequest, state.request), state)
        except Exception:
            LOG.exception("A request failed", extra={"request_id": state.id})
            answer = wsgi.plain(503, "The request failed; try again.")
        self._done.append((connection, answer))
        if not self._loop_notified:  # Waking the loop takes system calls, so answers share one.
            self._loop_notified = True
            self.loop.call_soon_threadsafe(self._finish)

    def _finish(self) -> None:
        self._loop_notified = False
        while self._done:
            connection, answer = self._done.popleft()
            del self.running[connection]
            self._fair_queue.finish(connection.request_state.queue_key)
            if connection.state is ConnectionState.WORKING:
                connection.answer(answer)
            elif connection.request_state.reservation:
                connection.request_state.reservation.release()
        self._dispatch()


class HttpServer:
    """Serves several HttpListeners. Create it inside a running event loop."""

    def __init__(self, http_listeners: Sequence[HttpListener]) -> None:
        self._states = [_ListenerState(http_listener) for http_listener in http_listeners]

    async def open(self) -> None:
        for state in self._states:
            for listener in state.http_listener.listeners:
                listener.setblocking(False)
                if listener.family != socket.AF_UNIX:  # Its connections inherit this.
                    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                listener.listen(state.http_listener.backlog)
                state.listen(listener)

    def stop_accepting(self) -> None:
        """Accept no more connections in this process. Other workers keep accepting."""
        for state in self._states:
            state.stop_accepting()

    def http_listeners(self) -> list[HttpListener]:
        return [state.http_listener for state in self._states]

    def connections(self) -> list[tuple[HttpListener, HttpConnection]]:
        return [
            (state.http_listener, each)
            for state in self._states
            for each in state.connections.queue_keys
        ]

    def overdue_seconds(self) -> float:
        """How far the slowest thread is past its request's deadline."""
        now = time.monotonic()
        return max(
            (now - due for state in self._states for due in state.running.values()), default=0
        )
