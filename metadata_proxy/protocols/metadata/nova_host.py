"""The connections to one host of Nova's metadata API, and the requests that are sent on them."""

import collections
import contextlib
import socket
import ssl
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from metadata_proxy.http import client
from metadata_proxy.http.client import HttpReply, Reserve
from metadata_proxy.protocols.metadata.connector import Connector

TEMPORARY = frozenset({429, 500, 502, 503, 504})
# Firewalls and load balancers silently drop idle connections, on which a request would hang.
_IDLE_SECONDS = 15
_HANDSHAKE_SECONDS = 3

# Returns a request's bytes, given the value of its Host header.
Encode = Callable[[str], bytes]


@dataclass(frozen=True)
class NovaEndpoint:
    """Where Nova listens. `fallbacks` are the hosts that are used, in order, if `host` fails."""

    host: str
    port: int
    tls: ssl.SSLContext | None
    secret: str = field(repr=False)
    fallbacks: tuple[str, ...] = ()

    @property
    def hosts(self) -> tuple[str, ...]:
        return (self.host, *self.fallbacks)

    @property
    def authority(self) -> str:
        """HOST:PORT, or a list of them for messages if there are several hosts."""
        return ", ".join(
            f"[{h}]:{self.port}" if ":" in h else f"{h}:{self.port}" for h in self.hosts
        )

    def per_host(self) -> list["NovaEndpoint"]:
        return [replace(self, host=host, fallbacks=()) for host in self.hosts]


@dataclass(frozen=True)
class NovaRequest:
    method: str
    target: str
    body: bytes = field(repr=False)
    instance_id: str
    project_id: str
    address: str
    request_id: str


class MaybeDelivered(OSError):
    """A request that must not be repeated failed after Nova may have received it."""


class Cancellation:
    """Lets another thread end a request that is waiting for its reply."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._connection: socket.socket | None = None
        self._is_cancelled = False

    def cancel(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            self._is_cancelled = True
            if self._connection:
                # SSLSocket.shutdown would discard the TLS state that the other thread is using.
                socket.socket.shutdown(self._connection, socket.SHUT_RDWR)

    def exchange(
        self, connection: socket.socket, request: bytes, deadline: float, reserve: Reserve | None
    ) -> HttpReply:
        """Call `client.exchange`. A connection that returns a reply has not been shut down."""
        with self._lock:
            self._raise_if_cancelled()
            self._connection = connection
        try:
            return client.exchange(connection, request, deadline, reserve)
        finally:
            with self._lock:
                self._connection = None
                self._raise_if_cancelled()

    def _raise_if_cancelled(self) -> None:
        if self._is_cancelled:
            raise OSError("the request was cancelled")


class NovaHost:
    """Sends requests to one host, and keeps that host's idle connections. Thread-safe."""

    def __init__(self, endpoint: NovaEndpoint) -> None:
        self._endpoint, self.authority = endpoint, endpoint.authority
        self._connector = Connector(endpoint.host, endpoint.port)
        self._idle: collections.deque[tuple[float, socket.socket]] = collections.deque()

    def send(
        self,
        encode: Encode,
        deadline: float,
        reserve: Reserve | None,
        repeatable: bool,
        cancellation: Cancellation | None = None,
    ) -> HttpReply:
        """Send the request and return the reply, whatever its status. Raises OSError."""
        request = encode(self.authority)
        exchange = cancellation.exchange if cancellation else client.exchange

        def send_on(connection: socket.socket) -> HttpReply:
            try:
                reply = exchange(connection, request, deadline, reserve)
            except OSError:
                connection.close()
                raise
            if repeatable and reply.reusable:
                self._idle.append((time.monotonic(), connection))
            else:
                connection.close()
            return reply

        # An idle connection may turn out closed, so only a repeatable request can risk one.
        if repeatable and (connection := self._take_idle()):
            try:
                return send_on(connection)
            except client.NoReply:
                pass
        connection = self._connect(deadline)
        try:
            return send_on(connection)
        except OSError as error:
            if repeatable or isinstance(error, client.ReplyDeclined):
                raise
            raise MaybeDelivered(str(error)) from None

    def _take_idle(self) -> socket.socket | None:
        """Take the most recently used connection, after closing those idle for too long."""
        try:
            while time.monotonic() - self._idle[0][0] > _IDLE_SECONDS:
                self._idle.popleft()[1].close()
            return self._idle.pop()[1]
        except IndexError:
            return None

    def _connect(self, deadline: float) -> socket.socket:
        endpoint, connection = self._endpoint, self._connector.connect(deadline)
        try:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if endpoint.tls:
                connection.settimeout(min(_HANDSHAKE_SECONDS, client.remaining(deadline)))
                return endpoint.tls.wrap_socket(connection, server_hostname=endpoint.host)
        except OSError:
            connection.close()
            raise
        return connection
