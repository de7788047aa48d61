"""The guests' WSGI app: find who is asking, and have the request relayed to Nova as that instance.

It runs on the event loop and never blocks. It leaves the waiting to the server, by returning the
instructions of `http.wsgi`.
"""

import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any

import webob

from metadata_proxy.http import wsgi
from metadata_proxy.model.identity import Identity, InstanceNotFound, MetadataClient
from metadata_proxy.model.instance_lookup import InstanceLookup
from metadata_proxy.monitoring import metrics
from metadata_proxy.protocols.metadata import haproxy_headers, relay
from metadata_proxy.protocols.metadata.nova_client import NovaClient, NovaRequest
from metadata_proxy.runtime.upstream_health import Unavailable

# The environ's key for a lookup that the server is awaiting, with the time at which it began.
_LOOKUP = "metadata_proxy.lookup"
# The app gives up this long before the HTTP server does, so that the log can name the cause.
_MARGIN_SECONDS = 0.1


class MetadataApp:
    """The WSGI app. `on_status` gets Nova's status for each request, or None if Nova failed."""

    def __init__(
        self,
        lookup: InstanceLookup,
        nova: NovaClient,
        on_status: Callable[[NovaRequest, int | None], None],
        parse: Callable[[Mapping[str, str]], MetadataClient] = haproxy_headers.parse,
    ) -> None:
        self._lookup, self._parse, self.nova = lookup, parse, nova
        self._relay = relay.NovaRelay(nova, on_status)

    def __call__(self, environ: dict[str, Any], start: Callable[..., Any]) -> wsgi.WsgiResult:
        state: wsgi.RequestState = environ[wsgi.REQUEST_STATE]
        try:
            return self._instruct(webob.Request(environ), state)
        except haproxy_headers.MalformedRequest as error:
            response = relay.refuse(state, error, 400, f"Bad request: {error}.")
        except InstanceNotFound as error:
            response = relay.refuse(state, error, 404, "No instance has this address.")
        except Unavailable as error:
            response = relay.try_again(state, error)
        # WebOb would drop the body of a HEAD, but the server needs it to state Content-Length.
        start(response.status, response.headerlist)
        return [response.body]

    def _instruct(
        self, request: webob.Request, state: wsgi.RequestState
    ) -> wsgi.CallAgain | wsgi.Relay:
        assert state.request
        guest, method = self._parse(state.request.headers), request.method
        if "%" in (target := request.environ["RAW_URI"]):  # Otherwise the path is ASCII.
            try:
                request.path_info  # noqa: B018 - Nova would answer 500 if this raises.
            except UnicodeDecodeError:
                raise haproxy_headers.MalformedRequest("the path is not UTF-8") from None
        deadline = state.deadline - _MARGIN_SECONDS
        identity = self._identify(request.environ, guest, state.id, deadline)
        if isinstance(identity, Future):
            return wsgi.CallAgain(identity)
        state.notes["instance"], state.notes["lookup"] = identity.instance_id, identity.lookup_id
        state.identity = identity
        nova_request = NovaRequest(
            method,
            target,
            state.request.body,  # WebOb would copy a long one to a temporary file.
            identity.instance_id,
            identity.project_id,
            guest.address,
            state.id,
        )
        return wsgi.Relay(self._relay.run(nova_request, identity.port_id, state, deadline))

    def _identify(
        self, environ: dict[str, Any], guest: MetadataClient, request_id: str, deadline: float
    ) -> Identity | Future[Identity]:
        """Return the identity, or a lookup whose result the app's next call takes."""
        lookup, began = environ.pop(_LOOKUP, None) or (None, time.monotonic())
        only_reads = environ["REQUEST_METHOD"] in ("GET", "HEAD")
        try:
            if lookup:
                identity: Identity | None = lookup.result(0)
            else:
                identity = self._lookup.identify_now(guest, only_reads)
            if identity:
                return identity
            started = self._lookup.identify(guest, request_id, deadline)
            environ[_LOOKUP] = started, began
            return started
        finally:
            if _LOOKUP not in environ:
                metrics.LOOKUP_SECONDS.observe(time.monotonic() - began)
