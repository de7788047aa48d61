"""The connections to one host of Nova's metadata API, and the requests that are sent on them."""

import ssl
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from metadata_proxy.http import client, upstream
from metadata_proxy.http.client import HttpReply, Reserve
from metadata_proxy.http.upstream import ConnectionPool, UpstreamConnection
from metadata_proxy.protocols.metadata.connector import Connector

TEMPORARY = frozenset({429, 500, 502, 503, 504})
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


@dataclass(slots=True)
class NovaRequest:
    """A request, and the instance as which it is sent."""

    method: str
    target: str
    body: bytes = field(repr=False)
    instance_id: str
    project_id: str
    address: str
    request_id: str


class MaybeDelivered(OSError):
    """A request that must not be repeated failed after Nova may have received it."""


class NovaHost:
    """Sends requests to one host, and keeps that host's idle connections. It runs on the loop."""

    def __init__(self, endpoint: NovaEndpoint) -> None:
        self._endpoint, self.authority = endpoint, endpoint.authority
        self._connector = Connector(endpoint.host, endpoint.port)
        self._pool = ConnectionPool()

    async def send(
        self,
        encode: Encode,
        deadline: float,
        reserve: Reserve | None,
        repeatable: bool,
        may_stream: bool = False,
    ) -> HttpReply:
        """Send the request and return the reply, whatever its status. Raises OSError."""
        request = encode(self.authority)
        client.remaining(deadline)
        # An idle connection may turn out closed, so only a repeatable request can risk one.
        if repeatable and (connection := self._pool.take()):
            try:
                return await connection.exchange(request, deadline, reserve, may_stream)
            except client.NoReply:
                pass
        connection = await self._connect(deadline, reuse=repeatable)
        try:
            return await connection.exchange(request, deadline, reserve, may_stream)
        except OSError as error:
            if repeatable or isinstance(error, client.ReplyDeclined):
                raise
            raise MaybeDelivered(str(error)) from None

    def close_idle(self) -> None:
        self._pool.close_idle()

    async def _connect(self, deadline: float, *, reuse: bool) -> UpstreamConnection:
        endpoint, sock = self._endpoint, await self._connector.connect(deadline)
        if endpoint.tls:
            deadline = min(deadline, time.monotonic() + _HANDSHAKE_SECONDS)
            sock = await upstream.start_tls(sock, endpoint.tls, endpoint.host, deadline)
        return UpstreamConnection(sock, self._pool, reuse=reuse)
