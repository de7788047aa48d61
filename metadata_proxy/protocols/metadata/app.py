"""The guests' WSGI app: find who is asking, ask Nova as that instance, relay the answer."""

import dataclasses
import logging
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol

import webob

from metadata_proxy.http import client, wsgi
from metadata_proxy.http.reply_budget import ReplyBudget, Reservation
from metadata_proxy.model.identity import Identity, InstanceNotFound, MetadataClient
from metadata_proxy.monitoring import metrics
from metadata_proxy.protocols.metadata import proxy_headers
from metadata_proxy.protocols.metadata.nova import NovaClient, NovaRequest
from metadata_proxy.runtime.upstream_health import Unavailable

LOG = logging.getLogger(__name__)

_RELAYED_HEADERS = ("Content-Type", "Content-Encoding")
# Gives the app time to name the cause before the server answers in its place.
_MARGIN_SECONDS = 0.1
# A request that waits for memory keeps this long for asking Nova again.
_REFETCH_SECONDS = 1


class Identify(Protocol):
    def __call__(
        self, metadata_client: MetadataClient, request_id: str, deadline: float
    ) -> Identity: ...


class MetadataApp:
    """`saw` is told Nova's status for each question, or None if Nova kept failing."""

    def __init__(
        self,
        identify: Identify,
        nova: NovaClient,
        saw: Callable[[NovaRequest, int | None], None],
        parse: Callable[[Mapping[str, str]], MetadataClient] = proxy_headers.parse,
    ) -> None:
        self._identify, self._nova, self._saw, self._parse = identify, nova, saw, parse
        self._budget = ReplyBudget()
        self._next_secret_warning = 0.0

    def __call__(self, environ: dict[str, Any], start: Callable[..., Any]) -> Iterable[bytes]:
        request_state: wsgi.RequestState = environ[wsgi.REQUEST_STATE]
        try:
            response = self._relay(webob.Request(environ), request_state)
        except proxy_headers.MalformedRequest as error:
            response = _refuse(request_state, error, 400, f"Bad request: {error}.")
        except InstanceNotFound as error:
            response = _refuse(request_state, error, 404, "No instance has this address.")
        except client.ReplyTooLarge as error:
            response = _refuse(request_state, error, 502, "The document is too large.")
        except (Unavailable, client.NoReplyMemory) as error:
            response = _refuse(request_state, error, 503, "Metadata is not available; try again.")
            response.headers["Retry-After"] = "1"
        if request_state.reservation and request_state.reservation.size > len(response.body):
            request_state.reservation.resize(len(response.body))
        # Calling the response would empty it for a HEAD, whose length the server must state.
        start(response.status, response.headerlist)
        return [response.body]

    def _relay(self, request: webob.Request, request_state: wsgi.RequestState) -> webob.Response:
        assert request_state.request
        guest = self._parse(request_state.request.headers)
        if request_state.request.method in ("GET", "HEAD"):
            guest = dataclasses.replace(guest, only_reads=True)
        try:
            request.path_info  # noqa: B018 - Nova does the same first, and would crash.
        except UnicodeDecodeError:
            raise proxy_headers.MalformedRequest("the path is not UTF-8") from None
        deadline = request_state.deadline - _MARGIN_SECONDS
        started = time.monotonic()
        try:
            identity = self._identify(guest, request_state.id, deadline)
        finally:
            identified = time.monotonic()
            metrics.LOOKUP_SECONDS.observe(identified - started)
        request_state.notes.update(instance=identity.instance_id, lookup=identity.lookup_id)
        request_state.port_id = identity.port_id
        reservation = request_state.reservation = Reservation(self._budget, identity.port_id)
        question = NovaRequest(
            method=request.method,
            target=request.environ["RAW_URI"],
            body=request_state.request.body,  # WebOb would copy a long one to a temporary file.
            instance_id=identity.instance_id,
            project_id=identity.project_id,
            address=guest.address,
            request_id=request_state.id,
        )
        try:
            reply = self._ask(question, deadline, reservation)
        except Unavailable:
            self._saw(question, None)
            raise
        finally:
            metrics.NOVA_SECONDS.observe(time.monotonic() - identified)
        self._saw(question, reply.status)
        if reply.status == 403:
            self._warn_of_secret()
        headers = [
            (n, reply.headers[n.lower()]) for n in _RELAYED_HEADERS if n.lower() in reply.headers
        ]
        return webob.Response(status=reply.status, headerlist=headers, app_iter=[reply.body])

    def _ask(
        self, question: NovaRequest, deadline: float, reservation: Reservation
    ) -> client.HttpReply:
        try:
            return self._nova.ask(question, deadline, reservation.resize)
        except client.NoReplyMemory as error:
            # Waiting with the reply half read would hold one of Nova's workers.
            reservation.release()
            is_repeatable = question.method in ("GET", "HEAD")
            if not (is_repeatable and reservation.resize(error.size, deadline - _REFETCH_SECONDS)):
                raise
        return self._nova.ask(question, deadline, reservation.resize)

    def _warn_of_secret(self) -> None:
        if time.monotonic() >= self._next_secret_warning:
            self._next_secret_warning = time.monotonic() + 60
            LOG.error("Nova answers 403: check that metadata_proxy_shared_secret equals Nova's")


def _refuse(
    request_state: wsgi.RequestState, cause: Exception, status: int, text: str
) -> webob.Response:
    request_state.notes["why"] = f'"{cause}"'
    return webob.Response(f"{text}\n", status, content_type="text/plain")
