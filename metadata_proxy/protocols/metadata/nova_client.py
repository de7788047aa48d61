"""The client that forwards guests' requests to Nova's metadata API, over keep-alive connections."""

import collections
import functools
import hashlib
import hmac
import socket
import ssl
import time
from dataclasses import dataclass, field

import tenacity

from metadata_proxy.http import client
from metadata_proxy.http.client import HttpReply, Reserve
from metadata_proxy.protocols.metadata.connector import Connector
from metadata_proxy.runtime.upstream_health import Unavailable, UpstreamHealth

TEMPORARY = frozenset({429, 500, 502, 503, 504})
# Firewalls and load balancers silently drop idle connections, on which a request would hang.
_IDLE_SECONDS = 15
_HANDSHAKE_SECONDS = 3


@dataclass(frozen=True)
class NovaEndpoint:
    host: str
    port: int
    tls: ssl.SSLContext | None
    secret: str = field(repr=False)

    @property
    def authority(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True)
class NovaRequest:
    method: str
    target: str
    body: bytes = field(repr=False)
    instance_id: str
    project_id: str
    address: str
    request_id: str


@functools.lru_cache(4096)
def _signature(secret: str, instance_id: str) -> str:
    return hmac.new(secret.encode(), instance_id.encode(), hashlib.sha256).hexdigest()


class _NotRetryable(Unavailable):
    """Nova may have acted on the request, so it must not be sent again."""


class NovaClient:
    def __init__(self, endpoint: NovaEndpoint) -> None:
        self.peer = UpstreamHealth("nova")
        self._endpoint, self.authority = endpoint, endpoint.authority
        self._connector = Connector(endpoint.host, endpoint.port)
        self._idle: collections.deque[tuple[float, socket.socket]] = collections.deque()

    def ask(
        self, nova_request: NovaRequest, deadline: float, reserve: Reserve | None = None
    ) -> HttpReply:
        """Retry temporary failures until the deadline. Raises Unavailable or ReplyDeclined."""
        method = "GET" if nova_request.method == "HEAD" else nova_request.method
        # If Nova left a GET's body unread, it would parse that as the next guest's request.
        body = b"" if method == "GET" else nova_request.body
        request = client.encode(method, nova_request.target, self._headers(nova_request), body)
        try:
            # Make the first attempt without tenacity, whose setup takes longer than most requests.
            return self._attempt(request, deadline, reserve, repeatable=method == "GET")
        except Unavailable as error:
            if type(error) is not Unavailable or deadline - time.monotonic() < 0.2:
                raise
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(lambda error: type(error) is Unavailable),
            wait=tenacity.wait_random(0, 0.1) + tenacity.wait_exponential(0.02, max=0.8),
            stop=tenacity.stop_before_delay(deadline - time.monotonic() - 0.1),
            reraise=True,
        )
        return retrying(self._attempt, request, deadline, reserve, repeatable=method == "GET")

    def ping(self, timeout: float) -> HttpReply | None:
        """Get Nova's version list, which needs no identity. None if the reply cannot be read."""
        request = client.encode("GET", "/", {"Host": self.authority})
        started = time.monotonic()
        try:
            reply = self._send(request, started + timeout, None, repeatable=True)
        except (client.NotHttp, client.ReplyDeclined):
            return None
        except OSError as error:
            raise self._failed(error, started) from None
        if reply.status in TEMPORARY:
            raise self.peer.failed(f"status {reply.status}", started)
        self.peer.answered()
        return reply

    def ask_once(
        self, nova_request: NovaRequest, timeout: float, *, forged: bool = False
    ) -> HttpReply:
        """Send one GET for a probe, and return any status without retrying. Raises Unavailable."""
        headers = self._headers(nova_request)
        if forged:
            headers["X-Instance-ID-Signature"] = "0" * 64
        request = client.encode("GET", nova_request.target, headers)
        try:
            return self._send(request, time.monotonic() + timeout, None, repeatable=True)
        except OSError as error:
            reason = f"{self.authority} gives no answer about an instance: {error}"
            raise Unavailable("nova", reason) from None

    def _headers(self, nova_request: NovaRequest) -> dict[str, str]:
        return {
            "Host": self._endpoint.authority,
            "Accept-Encoding": "identity",
            "X-Instance-ID": nova_request.instance_id,
            "X-Tenant-ID": nova_request.project_id,
            "X-Instance-ID-Signature": _signature(self._endpoint.secret, nova_request.instance_id),
            "X-Forwarded-For": nova_request.address,
            "X-OpenStack-Request-ID": nova_request.request_id,
        }

    def _attempt(
        self, request: bytes, deadline: float, reserve: Reserve | None, *, repeatable: bool
    ) -> HttpReply:
        started = time.monotonic()
        try:
            reply = self._send(request, deadline, reserve, repeatable)
        except client.ReplyDeclined:
            raise
        except OSError as error:
            raise self._failed(error, started) from None
        # A 500 may concern only one instance, and shows that Nova itself is up.
        if reply.status not in TEMPORARY or reply.status == 500:
            self.peer.answered()
        else:
            self.peer.failed(f"status {reply.status}", started)
        if reply.status in TEMPORARY:
            raise (Unavailable if repeatable else _NotRetryable)("nova", f"status {reply.status}")
        return reply

    def _send(
        self, request: bytes, deadline: float, reserve: Reserve | None, repeatable: bool
    ) -> HttpReply:
        # An idle connection may turn out closed, so only a repeatable request can risk one.
        if repeatable and (connection := self._take_idle()):
            try:
                return self._exchange(connection, request, deadline, reserve, keep=True)
            except client.NoReply:
                pass
        connection, started = self._connect(deadline), time.monotonic()
        try:
            return self._exchange(connection, request, deadline, reserve, keep=repeatable)
        except OSError as error:
            if repeatable or isinstance(error, client.ReplyDeclined):
                raise
            raise _NotRetryable("nova", self._failed(error, started).reason) from None

    def _failed(self, error: OSError, started: float) -> Unavailable:
        return self.peer.failed(f"{self._endpoint.authority}: {error}", started)

    def _exchange(
        self,
        connection: socket.socket,
        request: bytes,
        deadline: float,
        reserve: Reserve | None,
        *,
        keep: bool,
    ) -> HttpReply:
        try:
            reply = client.exchange(connection, request, deadline, reserve)
        except OSError:
            connection.close()
            raise
        if keep and reply.reusable:
            self._idle.append((time.monotonic(), connection))
        else:
            connection.close()
        return reply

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
