"""The HTTP listener for guests' metadata requests, with its limits and access log."""

import socket
from collections.abc import Sequence

from metadata_proxy.http.server import Direct, Door
from metadata_proxy.protocols.metadata import proxy_headers
from metadata_proxy.protocols.metadata.access_log import AccessLog
from metadata_proxy.protocols.metadata.app import App
from metadata_proxy.protocols.metadata.settings import MetadataSettings


def guests_door(
    listeners: Sequence[socket.socket],
    app: App,
    own: MetadataSettings,
    direct: Direct | None = None,
) -> Door:
    return Door(
        listeners,
        app,
        threads=own.threads,
        deadline=own.deadline,
        backlog=own.backlog,
        # In host mode the same process holds the sockets of DNS.
        descriptor_share=1 / 4 if direct else 1 / 2,
        lane=lambda request: proxy_headers.lane(request.headers),
        record=AccessLog(lanes_are_ports=bool(direct)).record,
        direct=direct,
    )
