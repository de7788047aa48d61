"""The client for Nova's metadata API. Guests' requests, probes, `check` and `explain` all use it.

Its connections belong to one event loop. Guests' requests await `ask` on that loop. Probes run in
other threads, where `ping` and `ask_once` block until the loop has done their exchange.
"""

import asyncio
import concurrent.futures
import functools
import hashlib
import hmac
import math
import random
import time
from collections.abc import Awaitable

from metadata_proxy.http import client
from metadata_proxy.http.client import HttpReply, Reserve
from metadata_proxy.protocols.metadata import nova_failover
from metadata_proxy.protocols.metadata.nova_failover import Accept, NovaFailover
from metadata_proxy.protocols.metadata.nova_host import (
    TEMPORARY,
    Encode,
    MaybeDelivered,
    NovaEndpoint,
    NovaHost,
    NovaRequest,
)
from metadata_proxy.runtime.upstream_health import Unavailable, UpstreamHealth

__all__ = ["TEMPORARY", "NovaClient", "NovaEndpoint", "NovaRequest"]

# After an immediate second try, the pause between tries doubles, and is randomly lengthened.
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS, _JITTER_SECONDS = 0.02, 0.8, 0.1
# No try starts with less than this left until the deadline.
_SHORTEST_TRY_SECONDS = 0.2
# A timeout counts as an outage only if Nova had this long. Neutron may have used most of the time.
_OUTAGE_TRY_SECONDS = 1
# The loop ends a probe at its deadline. Its thread waits this much longer, if the loop is stuck.
_LOOP_GRACE_SECONDS = 1


@functools.lru_cache(1024)  # A boot is some thirty requests with the same headers.
def _identity_headers(secret: str | None, instance_id: str, project_id: str, address: str) -> str:
    """The headers that name the instance. Without a secret, their signature is a forged one."""
    signature = "0" * 64
    if secret is not None:
        signature = hmac.new(secret.encode(), instance_id.encode(), hashlib.sha256).hexdigest()
    return client.header_lines(
        {
            "Accept-Encoding": "identity",
            "X-Instance-ID": instance_id,
            "X-Tenant-ID": project_id,
            "X-Instance-ID-Signature": signature,
            "X-Forwarded-For": address,
        }
    )


def _encoder(method: str, request: NovaRequest, secret: str | None) -> Encode:
    lines = _identity_headers(secret, request.instance_id, request.project_id, request.address)
    # If Nova left a GET's body unread, it would parse that as the next guest's request.
    body = b"" if method == "GET" else request.body
    return lambda host: client.encode(method, request.target, host, body, lines, request.request_id)


class _NotRetryable(Unavailable):
    """Nova may have acted on the request, so it must not be sent again."""


class _Unrecorded(UpstreamHealth):
    """Discards outcomes, since one of several hosts says nothing about Nova as a whole."""

    def answered(self) -> None:
        pass

    def failed(self, reason: str, asked_at: float) -> Unavailable:
        return Unavailable(self.name, reason)


class NovaClient:
    """Asks Nova. With several hosts, each method fails over, and `peer` fails only if all do."""

    def __init__(self, endpoint: NovaEndpoint, peer: UpstreamHealth | None = None) -> None:
        self.peer = peer or UpstreamHealth("nova")
        self._endpoint, self.authority = endpoint, endpoint.authority
        self._loop: asyncio.AbstractEventLoop | None = None
        self._hosts: NovaHost | NovaFailover
        self._per_host: list[NovaClient] = []
        if endpoint.fallbacks:
            each = endpoint.per_host()
            self._per_host = [NovaClient(one, _Unrecorded("nova")) for one in each]
            self._hosts = NovaFailover(list(zip(map(NovaHost, each), self._per_host, strict=True)))
        else:
            self._hosts = NovaHost(endpoint)

    def open(self) -> None:
        """Bind the client to the running event loop. Call this before any request."""
        self._loop = asyncio.get_running_loop()
        for each in self._per_host:
            each.open()

    def close_idle(self) -> None:
        """Close the kept-alive connections. Call this on the loop."""
        self._hosts.close_idle()
        for each in self._per_host:
            each.close_idle()

    async def ask(
        self,
        nova_request: NovaRequest,
        deadline: float,
        reserve: Reserve | None = None,
        may_stream: bool = False,
    ) -> HttpReply:
        """Retry temporary failures until the deadline. Raises Unavailable or ReplyDeclined."""
        method = "GET" if nova_request.method == "HEAD" else nova_request.method
        request = _encoder(method, nova_request, self._endpoint.secret)
        pause = backoff = 0.0
        while True:
            try:
                return await self._attempt(request, deadline, reserve, method == "GET", may_stream)
            except _NotRetryable:
                raise
            except Unavailable:
                if time.monotonic() + pause + _SHORTEST_TRY_SECONDS > deadline:
                    raise
            await asyncio.sleep(pause)
            backoff = min(2 * backoff or _FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS)
            pause = backoff + random.uniform(0, _JITTER_SECONDS)

    def ping(self, timeout: float) -> HttpReply | None:
        """Get Nova's version list, which needs no identity. None if the reply cannot be read."""
        request, accept = nova_failover.encode_ping, nova_failover.lists_versions
        started = time.monotonic()
        try:
            reply = self._probe(request, timeout, accept)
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
        request = _encoder("GET", nova_request, None if forged else self._endpoint.secret)
        accept = _is_not_temporary if forged else nova_failover.is_final
        try:
            return self._probe(request, timeout, accept)
        except OSError as error:
            reason = f"{self.authority} gives no answer about an instance: {error}"
            raise Unavailable("nova", reason) from None

    def _probe(self, request: Encode, timeout: float, accept: Accept) -> HttpReply:
        """Send a GET from a thread other than the loop's, and wait for it. Raises OSError."""
        assert self._loop, "the client is not open"
        deadline = time.monotonic() + timeout

        async def send() -> HttpReply:
            return await self._send(request, deadline, None, True, False, accept)

        if self._loop.is_closed():
            raise OSError("the worker is stopping")
        future = asyncio.run_coroutine_threadsafe(send(), self._loop)
        if not concurrent.futures.wait([future], max(0, timeout) + _LOOP_GRACE_SECONDS).done:
            raise TimeoutError("timed out")
        if future.cancelled():
            raise OSError("the worker is stopping")
        return future.result()

    async def _attempt(
        self,
        request: Encode,
        deadline: float,
        reserve: Reserve | None,
        repeatable: bool,
        may_stream: bool,
    ) -> HttpReply:
        started = time.monotonic()
        try:
            reply = await self._send(request, deadline, reserve, repeatable, may_stream)
        except client.ReplyDeclined:
            raise
        except MaybeDelivered as error:
            raise _NotRetryable("nova", self._failed(error, started, deadline).reason) from None
        except OSError as error:
            raise self._failed(error, started, deadline) from None
        # A 500 may concern only one instance, and shows that Nova itself is up.
        if reply.status not in TEMPORARY or reply.status == 500:
            self.peer.answered()
        else:
            self.peer.failed(f"status {reply.status}", started)
        if reply.status in TEMPORARY:
            raise (Unavailable if repeatable else _NotRetryable)("nova", f"status {reply.status}")
        return reply

    def _send(
        self,
        request: Encode,
        deadline: float,
        reserve: Reserve | None,
        repeatable: bool,
        may_stream: bool,
        accept: Accept = nova_failover.is_final,
    ) -> Awaitable[HttpReply]:
        if isinstance(self._hosts, NovaHost):
            return self._hosts.send(request, deadline, reserve, repeatable, may_stream)
        return self._hosts.send(request, deadline, reserve, repeatable, may_stream, accept)

    def _failed(self, error: OSError, started: float, deadline: float = math.inf) -> Unavailable:
        # With several hosts, the error already names each host.
        reason = str(error) if self._endpoint.fallbacks else f"{self.authority}: {error}"
        is_time_up = time.monotonic() + _SHORTEST_TRY_SECONDS > deadline
        if is_time_up and deadline - started < _OUTAGE_TRY_SECONDS:
            return Unavailable("nova", reason)
        return self.peer.failed(reason, started)


def _is_not_temporary(reply: HttpReply) -> bool:
    return reply.status not in TEMPORARY
