"""Carry out the app's instruction to relay: ask Nova, and turn its reply into a response."""

import asyncio
import functools
import logging
import time
from collections.abc import Callable

import webob

from metadata_proxy.http import client
from metadata_proxy.http.reply_budget import ReplyBudget, Reservation
from metadata_proxy.http.wsgi import RequestState
from metadata_proxy.monitoring import metrics
from metadata_proxy.protocols.metadata.nova_client import NovaClient, NovaRequest
from metadata_proxy.runtime.upstream_health import Unavailable

LOG = logging.getLogger(__name__)

_RELAYED_HEADERS = (("Content-Type", "content-type"), ("Content-Encoding", "content-encoding"))
# A request stops waiting for reply memory this long before its deadline, to ask Nova again.
_REFETCH_SECONDS = 1


class NovaRelay:
    """`on_status` gets Nova's status for each request, or None if Nova failed."""

    def __init__(
        self, nova: NovaClient, on_status: Callable[[NovaRequest, int | None], None]
    ) -> None:
        self._nova, self._on_status = nova, on_status
        self._budget = ReplyBudget()
        self._next_secret_warning = 0.0

    async def run(
        self, request: NovaRequest, port_id: str, state: RequestState, deadline: float
    ) -> webob.Response:
        reservation = state.reservation = Reservation(self._budget, port_id)
        began, may_stream = time.monotonic(), request.method == "GET"
        try:
            try:
                reply = await self._nova.ask(request, deadline, reservation.resize, may_stream)
            except client.NoReplyMemory as error:
                await wait_for_memory(request.method, error, reservation, deadline)
                reply = await self._nova.ask(request, deadline, reservation.resize, may_stream)
        except (Unavailable, client.ReplyDeclined) as error:
            reservation.release()
            metrics.NOVA_SECONDS.observe(time.monotonic() - began)
            return self._failure(request, state, error)
        if (stream := reply.stream) is None:
            self._record(request, reply.status, began)
        elif stream.ended.done():
            self._streamed(request, state, began, stream.ended)
        else:
            stream.ended.add_done_callback(functools.partial(self._streamed, request, state, began))
        if reservation.size and reservation.size > len(stream or reply.body):
            reservation.resize(len(stream or reply.body))
        found = reply.headers
        headers = [(name, found[key]) for name, key in _RELAYED_HEADERS if key in found]
        return webob.Response(None, reply.status, headers, stream or [reply.body])

    def _streamed(
        self,
        request: NovaRequest,
        state: RequestState,
        began: float,
        ended: asyncio.Future[OSError | None],
    ) -> None:
        """A streamed reply counts as served only once its last byte has arrived."""
        if not ended.cancelled():
            if error := ended.result():
                state.notes["why"] = f'"nova: failed within the document: {error}"'
            self._record(request, None if error else 200, began)

    def _record(self, request: NovaRequest, status: int | None, began: float) -> None:
        metrics.NOVA_SECONDS.observe(time.monotonic() - began)
        self._on_status(request, status)
        if status == 403 and time.monotonic() >= self._next_secret_warning:
            self._next_secret_warning = time.monotonic() + 60
            LOG.error("Nova answers 403: check that metadata_proxy_shared_secret equals Nova's")

    def _failure(
        self, request: NovaRequest, state: RequestState, error: Exception
    ) -> webob.Response:
        if isinstance(error, client.ReplyTooLarge):
            return refuse(state, error, 502, "The document is too large.")
        if isinstance(error, client.NoReplyMemory):
            state.refused_by = "reply_memory"
        else:
            self._on_status(request, None)
        return try_again(state, error)


async def wait_for_memory(
    method: str, error: client.NoReplyMemory, reservation: Reservation, deadline: float
) -> None:
    """Wait before asking again, or raise `error`. A half-read reply would hold a Nova worker."""
    reservation.release()
    is_repeatable = method in ("GET", "HEAD")
    if not (is_repeatable and await reservation.wait_for(error.size, deadline - _REFETCH_SECONDS)):
        raise error


def refuse(state: RequestState, cause: Exception, status: int, text: str) -> webob.Response:
    cause.__traceback__ = None  # It and its future form a cycle that would keep the request's body.
    state.notes["why"] = f'"{cause}"'
    return webob.Response(f"{text}\n", status, content_type="text/plain")


def try_again(state: RequestState, cause: Exception) -> webob.Response:
    response = refuse(state, cause, 503, "Metadata is not available; try again.")
    response.headers["Retry-After"] = "1"
    return response
