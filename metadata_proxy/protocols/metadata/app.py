"""The guests' WSGI app: find who is asking, ask Nova as that instance, relay the answer."""

import dataclasses
import logging
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import webob

from metadata_proxy.http import client, wsgi
from metadata_proxy.http.reply_budget import ReplyBudget, Reservation
from metadata_proxy.model.identity import InstanceNotFound, MetadataClient
from metadata_proxy.model.instance_lookup import InstanceLookup
from metadata_proxy.monitoring import metrics
from metadata_proxy.protocols.metadata import haproxy_headers
from metadata_proxy.protocols.metadata.nova_client import NovaClient, NovaRequest
from metadata_proxy.runtime.upstream_health import Unavailable

LOG = logging.getLogger(__name__)

_RELAYED_HEADERS = ("Content-Type", "Content-Encoding")
# The app gives up this long before the HTTP server does, so that the log can name the cause.
_MARGIN_SECONDS = 0.1
# A request stops waiting for reply memory this long before its deadline, to ask Nova again.
_REFETCH_SECONDS = 1


class MetadataApp:
    """The WSGI app. `on_status` gets Nova's status for each request, or None if Nova failed."""

    def __init__(
        self,
        lookup: InstanceLookup,
        nova: NovaClient,
        on_status: Callable[[NovaRequest, int | None], None],
        parse: Callable[[Mapping[str, str]], MetadataClient] = haproxy_headers.parse,
    ) -> None:
        self._lookup, self._nova, self._on_status, self._parse = lookup, nova, on_status, parse
        self._budget = ReplyBudget()
        self._next_secret_warning = 0.0

    def __call__(self, environ: dict[str, Any], start: Callable[..., Any]) -> Iterable[bytes]:
        state: wsgi.RequestState = environ[wsgi.REQUEST_STATE]
        try:
            response = self._relay(webob.Request(environ), state)
        except haproxy_headers.MalformedRequest as error:
            response = _refuse(state, error, 400, f"Bad request: {error}.")
        except InstanceNotFound as error:
            response = _refuse(state, error, 404, "No instance has this address.")
        except client.ReplyTooLarge as error:
            response = _refuse(state, error, 502, "The document is too large.")
        except (Unavailable, client.NoReplyMemory) as error:
            response = _refuse(state, error, 503, "Metadata is not available; try again.")
            response.headers["Retry-After"] = "1"
            if isinstance(error, client.NoReplyMemory):
                state.refused_by = "reply_memory"
        if state.reservation and state.reservation.size > len(response.body):
            state.reservation.resize(len(response.body))
        # WebOb would drop the body of a HEAD, but the server needs it to state Content-Length.
        start(response.status, response.headerlist)
        return [response.body]

    def _relay(self, request: webob.Request, state: wsgi.RequestState) -> webob.Response:
        assert state.request
        guest = self._parse(state.request.headers)
        if state.request.method in ("GET", "HEAD"):
            guest = dataclasses.replace(guest, only_reads=True)
        try:
            request.path_info  # noqa: B018 - Nova would answer 500 if this raises.
        except UnicodeDecodeError:
            raise haproxy_headers.MalformedRequest("the path is not UTF-8") from None
        deadline = state.deadline - _MARGIN_SECONDS
        started = time.monotonic()
        try:
            identity = self._lookup.identify(guest, state.id, deadline).result()
        finally:
            identified = time.monotonic()
            metrics.LOOKUP_SECONDS.observe(identified - started)
        state.notes.update(instance=identity.instance_id, lookup=identity.lookup_id)
        state.identity = identity
        reservation = state.reservation = Reservation(self._budget, identity.port_id)
        nova_request = NovaRequest(
            method=request.method,
            target=request.environ["RAW_URI"],
            body=state.request.body,  # WebOb would copy a long one to a temporary file.
            instance_id=identity.instance_id,
            project_id=identity.project_id,
            address=guest.address,
            request_id=state.id,
        )
        try:
            reply = self._ask(nova_request, deadline, reservation)
        except Unavailable:
            self._on_status(nova_request, None)
            raise
        finally:
            metrics.NOVA_SECONDS.observe(time.monotonic() - identified)
        self._on_status(nova_request, reply.status)
        if reply.status == 403:
            self._warn_of_secret()
        headers = [
            (n, reply.headers[n.lower()]) for n in _RELAYED_HEADERS if n.lower() in reply.headers
        ]
        return webob.Response(status=reply.status, headerlist=headers, app_iter=[reply.body])

    def _ask(
        self, nova_request: NovaRequest, deadline: float, reservation: Reservation
    ) -> client.HttpReply:
        try:
            return self._nova.ask(nova_request, deadline, reservation.resize)
        except client.NoReplyMemory as error:
            # Waiting with the reply half read would hold one of Nova's workers.
            reservation.release()
            is_repeatable = nova_request.method in ("GET", "HEAD")
            if not (is_repeatable and reservation.resize(error.size, deadline - _REFETCH_SECONDS)):
                raise
        return self._nova.ask(nova_request, deadline, reservation.resize)

    def _warn_of_secret(self) -> None:
        if time.monotonic() >= self._next_secret_warning:
            self._next_secret_warning = time.monotonic() + 60
            LOG.error("Nova answers 403: check that metadata_proxy_shared_secret equals Nova's")


def _refuse(state: wsgi.RequestState, cause: Exception, status: int, text: str) -> webob.Response:
    cause.__traceback__ = None  # It and its future form a cycle that would keep the request's body.
    state.notes["why"] = f'"{cause}"'
    return webob.Response(f"{text}\n", status, content_type="text/plain")
