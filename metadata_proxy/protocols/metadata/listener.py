"""The HTTP listener for guests' metadata requests, with its limits and access log."""

import socket
from collections.abc import Sequence

from metadata_proxy.http.server import DirectAccess, HttpListener
from metadata_proxy.protocols.metadata import haproxy_headers
from metadata_proxy.protocols.metadata.access_log import AccessLog
from metadata_proxy.protocols.metadata.app import MetadataApp
from metadata_proxy.protocols.metadata.settings import MetadataSettings


def guest_listener(
    listeners: Sequence[socket.socket],
    app: MetadataApp,
    settings: MetadataSettings,
    direct: DirectAccess | None = None,
) -> HttpListener:
    return HttpListener(
        listeners,
        app,
        threads=settings.threads,
        deadline=settings.deadline,
        backlog=settings.backlog,
        # In host mode the same process also needs descriptors for DNS.
        descriptor_share=1 / 4 if direct else 1 / 2,
        queue_key=lambda request: haproxy_headers.queue_key(request.headers),
        record=AccessLog(keys_are_ports=bool(direct)).record,
        direct=direct,
    )
