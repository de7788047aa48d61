"""The HTTP listener for guests' metadata requests, with its limits and access log."""

import socket
from collections.abc import Callable, Sequence

from metadata_proxy.http.server import DirectAccess, HttpListener
from metadata_proxy.http.wsgi import HttpResponse, RequestState
from metadata_proxy.monitoring.activity import GuestKey
from metadata_proxy.protocols.metadata import haproxy_headers
from metadata_proxy.protocols.metadata.access_log import AccessLog
from metadata_proxy.protocols.metadata.app import MetadataApp
from metadata_proxy.protocols.metadata.request_counter import RequestCounter
from metadata_proxy.protocols.metadata.settings import MetadataSettings


def guest_listener(
    listeners: Sequence[socket.socket],
    app: MetadataApp,
    settings: MetadataSettings,
    direct: DirectAccess | None = None,
    guest_at: Callable[[str], GuestKey | None] | None = None,
) -> HttpListener:
    """Host mode passes `direct`, and `guest_at` to name the guest behind a source address."""
    counter, access_log = RequestCounter(guest_at), AccessLog(keys_are_ports=bool(direct))

    def record(state: RequestState, answer: HttpResponse) -> None:
        counter.count(state, answer.status)
        access_log.record(state, answer)

    def on_close() -> None:
        access_log.flush()
        app.nova.close_idle()

    return HttpListener(
        listeners,
        app,
        threads=0,
        requests_at_once=settings.requests_at_once,
        deadline=settings.deadline,
        backlog=settings.backlog,
        # In host mode the same process also needs descriptors for DNS.
        descriptor_share=1 / 4 if direct else 1 / 2,
        queue_key=lambda request: haproxy_headers.queue_key(request.headers),
        record=record,
        direct=direct,
        on_open=app.nova.open,
        on_close=on_close,
    )
