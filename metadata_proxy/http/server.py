"""Serve WSGI apps from one event loop, which does all the waiting for clients and upstreams.

An app sees only complete requests and never touches a socket. The guests' app runs on the loop;
apps that block, such as the status routes, get a few threads. The loop answers a request itself
when its deadline passes. A connection carries one request: haproxy opens a new connection each
time, so a second request could only be a smuggled one.
"""

import asyncio
import functools
import logging
import resource
import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from metadata_proxy.http import wsgi
from metadata_proxy.http.connection import CLOSED, WORKING, HttpConnection
from metadata_proxy.http.deadlines import Deadlines
from metadata_proxy.http.fair_queue import FairQueue, QueueKey
from metadata_proxy.http.limits import UNKNOWN, ConnectionLimits, ConnectionTable
from metadata_proxy.http.parsing import HttpRequest
from metadata_proxy.http.streaming import StreamedBody
from metadata_proxy.http.threads import LoopWaker, RouteThreads
from metadata_proxy.http.wsgi import HttpResponse, RequestState
from metadata_proxy.runtime.socket_set import SocketSet

LOG = logging.getLogger(__name__)

# After accepting this many connections, let the loop serve the open ones.
_ACCEPTS_AT_ONCE = 32
_ACCEPT_AGAIN_SECONDS = 0.1
# By this long after its response, a client has usually closed, and need not be waited for.
_LINGER_AFTER_SECONDS = 0.01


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
    """Listening sockets with their own app and limits, isolated from other listeners.

    An app that blocks needs `threads`. One that never blocks has none, and runs on the event loop,
    for up to `requests_at_once` requests.
    """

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
    requests_at_once: int = 0
    # Both are called on the event loop: before the first request, and after the last.
    on_open: Callable[[], None] = lambda: None
    on_close: Callable[[], None] = lambda: None
    # Listening sockets that come and go. A client's address is then given as "TAG ADDRESS".
    more_listeners: SocketSet | None = None


@dataclass(frozen=True)
class WorkerApp:
    """What a worker serves. `liveness_error` returns a reason to replace the process, or None."""

    http_listeners: Sequence[HttpListener]
    liveness_error: Callable[[], str | None] = lambda: None
    stop: Callable[[bool], None] = lambda final: None
    # In a restart, this runs on a thread before the listeners stop accepting.
    prepare_restart: Callable[[], None] = lambda: None
    # The same, for a stop that no restart follows.
    prepare_stop: Callable[[], None] | None = None


class _ListenerState:
    """The connections and the request queue of one HttpListener."""

    def __init__(self, http_listener: HttpListener) -> None:
        self.http_listener = http_listener
        self.loop, self.deadlines = asyncio.get_running_loop(), Deadlines()
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        limits = ConnectionLimits.within(
            int(descriptors * http_listener.descriptor_share),
            http_listener.threads or http_listener.requests_at_once,
        )
        self.connections: ConnectionTable[HttpConnection] = ConnectionTable(limits)
        self.running: dict[HttpConnection, asyncio.Task[None]] = {}
        self._fair_queue: FairQueue[HttpConnection] = FairQueue(limits.running, limits.waiting)
        self._waker = LoopWaker()
        self._threads = RouteThreads(self._waker) if http_listener.threads else None
        self._sent: list[HttpConnection] = []
        self._streaming: dict[HttpConnection, HttpResponse] = {}  # These are not recorded yet.
        self._listeners = http_listener.more_listeners or SocketSet()
        for each in http_listener.listeners:
            self._listeners.add(each, "")

    def start_accepting(self) -> None:
        self._listeners.attach(self._listen)

    def _listen(self, listener: socket.socket, tag: str) -> None:
        listener.setblocking(False)
        if listener.family != socket.AF_UNIX:  # Its connections inherit this.
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        listener.listen(self.http_listener.backlog)
        self.loop.add_reader(listener.fileno(), self._accept, listener, tag and f"{tag} ")

    def stop_accepting(self) -> None:
        self._listeners.detach()

    def _accept(self, listener: socket.socket, prefix: str) -> None:
        family, kind = listener.family, listener.type
        for _ in range(_ACCEPTS_AT_ONCE):
            try:
                # accept() wraps this call, and takes longer than the call itself.
                descriptor, address = listener._accept()  # type: ignore[attr-defined]
            except (BlockingIOError, ConnectionError):
                return
            except OSError as error:
                LOG.error("Cannot accept a connection, and will try again: %s", error)
                self.loop.remove_reader(listener.fileno())
                self.loop.call_later(_ACCEPT_AGAIN_SECONDS, self._listeners.resume, listener)
                return
            sock = socket.SocketType(family, kind, 0, descriptor)
            self._open(sock, prefix + address[0] if isinstance(address, tuple) else "")

    def _open(self, sock: socket.SocketType, peer: str) -> None:
        queue_key, seconds = UNKNOWN, self.http_listener.deadline
        if direct := self.http_listener.direct:
            queue_key, seconds = direct.queue_key(peer), direct.head_seconds
        HttpConnection(self, sock, peer, queue_key, seconds).start()

    def _track(self, connection: HttpConnection, idle: bool) -> None:
        """Count the connection, and close another if that exceeds a limit."""
        queue_key = connection.request_state.queue_key
        self.connections.put(connection, queue_key, idle=idle)
        if self.connections.surplus(queue_key):
            self._linger()  # Connections whose clients have closed must not evict a live one.
            if surplus := self.connections.surplus(queue_key):
                surplus.turn_away("Too many connections are open", "connections")
                surplus.close()

    def on_head(self, connection: HttpConnection, head: HttpRequest) -> None:
        if self.http_listener.direct:
            connection.restart_deadline(self.http_listener.deadline)
        else:
            connection.request_state.queue_key = self.http_listener.queue_key(head)

    def on_request(self, connection: HttpConnection, request: HttpRequest) -> None:
        request_state, direct = connection.request_state, self.http_listener.direct
        request_state.request = (
            direct.set_identity_headers(request, connection.peer) if direct else request
        )
        self._track(connection, False)
        if self._fair_queue.start_now(request_state.queue_key):
            self.running[connection] = self.loop.create_task(self._serve(connection))
        elif self._fair_queue.add(connection, request_state.queue_key):
            self._dispatch()
        else:
            connection.turn_away("Too many requests are waiting", "queue")

    def on_answer(self, connection: HttpConnection, answer: HttpResponse) -> None:
        self._fair_queue.withdraw(connection, connection.request_state.queue_key)
        if not isinstance(answer.body, StreamedBody):  # That is recorded once it has ended.
            self.http_listener.record(connection.request_state, answer)

    def on_idle(self, connection: HttpConnection) -> None:
        self._track(connection, True)

    def on_sent(self, connection: HttpConnection) -> None:
        if not self._sent:
            self.loop.call_later(_LINGER_AFTER_SECONDS, self._linger)
        self._sent.append(connection)
        if not self.connections.mark_idle(connection):
            self._track(connection, True)

    def _linger(self) -> None:
        sent, self._sent = self._sent, []
        for connection in sent:
            connection.linger()

    def on_close(self, connection: HttpConnection) -> None:
        self.connections.remove(connection)
        if connection not in self.running and connection.request_state.reservation:
            connection.request_state.reservation.release()

    def _dispatch(self) -> None:
        while connection := self._fair_queue.start_next():
            self.running[connection] = self.loop.create_task(self._serve(connection))

    async def _serve(self, connection: HttpConnection) -> None:
        state = connection.request_state
        try:
            answer = await self._call_app(state)
            if isinstance(answer.body, StreamedBody):
                await self._stream(connection, answer, answer.body)
            else:
                connection.answer(answer)
        except Exception:
            LOG.exception("A request failed", extra={"request_id": state.id})
            connection.answer(wsgi.plain(503, "The request failed; try again."))
        finally:
            del self.running[connection]
            self._fair_queue.finish(state.queue_key)
        if state.reservation and connection.state is CLOSED:
            state.reservation.release()
        self._dispatch()

    async def _call_app(self, state: RequestState) -> HttpResponse:
        assert state.request
        app, environ = self.http_listener.app, wsgi.environ_of(state.request, state)
        if self._threads:
            result = await self._threads.run(functools.partial(wsgi.call, app, environ))
        else:
            result = wsgi.call(app, environ)
        while isinstance(result, wsgi.CallAgain):
            await self._waker.wait(result.after)
            result = wsgi.call(app, environ)
        return wsgi.from_webob(await result.response) if isinstance(result, wsgi.Relay) else result

    async def _stream(
        self, connection: HttpConnection, answer: HttpResponse, body: StreamedBody
    ) -> None:
        """Pass the body on as it arrives. If it is cut short, so is the client's connection."""
        if connection.state is not WORKING:  # The server has answered in the app's place.
            body.ended.cancel()
            return
        connection.answer(answer)
        self._streaming[connection] = answer
        body.on_progress = connection.write
        error = await body.ended
        body.on_progress = None
        if error:
            connection.close()
        self._record_stream(connection, is_complete=not error)
        connection.write()

    def _record_stream(self, connection: HttpConnection, *, is_complete: bool) -> None:
        if answer := self._streaming.pop(connection, None):
            answer = answer if is_complete else HttpResponse(502, answer.head, b"")
            self.http_listener.record(connection.request_state, answer)

    def close(self) -> None:
        """Record the bodies that are still streamed, since their tasks will not run again."""
        for connection, answer in list(self._streaming.items()):
            body = answer.body
            is_complete = isinstance(body, StreamedBody) and body.tell() == len(body)
            if not is_complete:
                connection.request_state.notes.setdefault("why", '"The agent is restarting"')
            self._record_stream(connection, is_complete=is_complete)
        self.http_listener.on_close()


class HttpServer:
    """Serves several HttpListeners. Create it inside a running event loop."""

    def __init__(self, http_listeners: Sequence[HttpListener]) -> None:
        self._states = [_ListenerState(http_listener) for http_listener in http_listeners]

    async def open(self) -> None:
        for state in self._states:
            state.http_listener.on_open()
            state.start_accepting()

    def stop_accepting(self) -> None:
        """Accept no more connections in this process. Other workers keep accepting."""
        for state in self._states:
            state.stop_accepting()

    def close(self) -> None:
        """Let the apps end their idle upstream connections and flush their logs."""
        for state in self._states:
            state.close()

    def http_listeners(self) -> list[HttpListener]:
        return [state.http_listener for state in self._states]

    def connections(self) -> list[tuple[HttpListener, HttpConnection]]:
        return [
            (state.http_listener, each)
            for state in self._states
            for each in state.connections.queue_keys
        ]

    def overdue_seconds(self) -> float:
        """How far the slowest running request is past its deadline."""
        deadlines = [each.request_state.deadline for s in self._states for each in s.running]
        return time.monotonic() - min(deadlines) if deadlines else 0
