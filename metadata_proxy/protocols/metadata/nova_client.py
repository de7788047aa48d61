"""The client that forwards guests' requests to Nova's metadata API, over keep-alive connections."""

import functools
import hashlib
import hmac
import time

import tenacity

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


@functools.lru_cache(4096)
def _signature(secret: str, instance_id: str) -> str:
    return hmac.new(secret.encode(), instance_id.encode(), hashlib.sha256).hexdigest()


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
        self._hosts: NovaHost | NovaFailover
        if endpoint.fallbacks:
            each = endpoint.per_host()
            self._hosts = NovaFailover(
                [(NovaHost(one), NovaClient(one, _Unrecorded("nova"))) for one in each]
            )
        else:
            self._hosts = NovaHost(endpoint)

    def ask(
        self, nova_request: NovaRequest, deadline: float, reserve: Reserve | None = None
    ) -> HttpReply:
        """Retry temporary failures until the deadline. Raises Unavailable or ReplyDeclined."""
        method = "GET" if nova_request.method == "HEAD" else nova_request.method
        # If Nova left a GET's body unread, it would parse that as the next guest's request.
        body = b"" if method == "GET" else nova_request.body
        request = _encoder(method, nova_request.target, self._headers(nova_request), body)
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
        request, accept = nova_failover.encode_ping, nova_failover.lists_versions
        started = time.monotonic()
        try:
            reply = self._send(request, started + timeout, None, repeatable=True, accept=accept)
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
        request = _encoder("GET", nova_request.target, headers)
        accept = _is_not_temporary if forged else nova_failover.is_final
        try:
            return self._send(
                request, time.monotonic() + timeout, None, repeatable=True, accept=accept
            )
        except OSError as error:
            reason = f"{self.authority} gives no answer about an instance: {error}"
            raise Unavailable("nova", reason) from None

    def _headers(self, nova_request: NovaRequest) -> dict[str, str]:
        return {
            "Accept-Encoding": "identity",
            "X-Instance-ID": nova_request.instance_id,
            "X-Tenant-ID": nova_request.project_id,
            "X-Instance-ID-Signature": _signature(self._endpoint.secret, nova_request.instance_id),
            "X-Forwarded-For": nova_request.address,
            "X-OpenStack-Request-ID": nova_request.request_id,
        }

    def _attempt(
        self, request: Encode, deadline: float, reserve: Reserve | None, *, repeatable: bool
    ) -> HttpReply:
        started = time.monotonic()
        try:
            reply = self._send(request, deadline, reserve, repeatable)
        except client.ReplyDeclined:
            raise
        except MaybeDelivered as error:
            raise _NotRetryable("nova", self._failed(error, started).reason) from None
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
        self,
        request: Encode,
        deadline: float,
        reserve: Reserve | None,
        repeatable: bool,
        accept: Accept = nova_failover.is_final,
    ) -> HttpReply:
        if isinstance(self._hosts, NovaHost):
            return self._hosts.send(request, deadline, reserve, repeatable)
        return self._hosts.send(request, deadline, reserve, repeatable, accept)

    def _failed(self, error: OSError, started: float) -> Unavailable:
        # With several hosts, the error already names each host.
        reason = str(error) if self._endpoint.fallbacks else f"{self.authority}: {error}"
        return self.peer.failed(reason, started)


def _encoder(method: str, target: str, headers: dict[str, str], body: bytes = b"") -> Encode:
    return lambda authority: client.encode(method, target, {"Host": authority, **headers}, body)


def _is_not_temporary(reply: HttpReply) -> bool:
    return reply.status not in TEMPORARY
