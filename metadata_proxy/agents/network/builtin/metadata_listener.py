"""Accept guests' metadata requests in every namespace, and pass them to the metadata service."""

import logging
import time
import weakref
from collections.abc import Mapping

from metadata_proxy.agents.network.builtin.served_network import ServedNetwork
from metadata_proxy.agents.network.settings import HaproxyOptions
from metadata_proxy.http.fair_queue import QueueKey
from metadata_proxy.http.parsing import HttpRequest
from metadata_proxy.http.server import DirectAccess, HttpListener
from metadata_proxy.http.wsgi import HttpResponse, RequestState
from metadata_proxy.monitoring import metrics
from metadata_proxy.monitoring.logs.guest_log import GuestLog
from metadata_proxy.protocols.metadata.haproxy_headers import FORWARDED, NETWORK, ROUTER
from metadata_proxy.protocols.metadata.rate_limit import RateLimiter
from metadata_proxy.protocols.metadata.socket_proxy import SocketProxy
from metadata_proxy.runtime.socket_set import SocketSet

LOG = logging.getLogger(__name__)

_REQUESTS_AT_ONCE, _BACKLOG = 512, 1024


def http_listener(
    networks: Mapping[str, ServedNetwork], sockets: SocketSet, options: HaproxyOptions
) -> HttpListener:
    """A peer is "NETWORK_ID ADDRESS". The metadata service looks that up, as behind haproxy."""
    limiters = weakref.WeakKeyDictionary[ServedNetwork, RateLimiter]()
    log = GuestLog(LOG)

    def set_identity_headers(request: HttpRequest, peer: str) -> HttpRequest:
        """Replace all the guest's headers with ours, or with none if the network has gone."""
        network_id, _, address = peer.partition(" ")
        if not ((served := networks.get(network_id)) and (header := served.plan.identity_header)):
            return request._replace(headers={})
        name = NETWORK if header[0] == "Network" else ROUTER
        return request._replace(headers={name: header[1], FORWARDED: address})

    def admits(peer: str) -> bool:
        network_id, _, address = peer.partition(" ")
        if not (options.rate_limit and (served := networks.get(network_id))):
            return True
        if served not in limiters:
            limiters[served] = RateLimiter(options.rate_limit)
        return limiters[served].admits(address, time.monotonic())

    def record(state: RequestState, answer: HttpResponse) -> None:
        """The metadata service logs and counts the requests that reach it."""
        if state.refused_by:
            metrics.DROPS.add(f"metadata_{state.refused_by}")
        if why := state.notes.get("why"):
            if answer.status == 429:
                metrics.DROPS.add("metadata_rate")
            network_id, _, address = state.peer.partition(" ")
            text = "Network %s: %s got %d for metadata: %s"
            log.log(logging.WARNING, network_id, text, network_id, address, answer.status, why)

    app, seconds = SocketProxy(options.socket, admits), dict(options.timeouts)
    return HttpListener(
        (),
        app,
        threads=0,
        requests_at_once=_REQUESTS_AT_ONCE,
        deadline=seconds["server"],
        backlog=_BACKLOG,
        descriptor_share=1 / 8,
        record=record,
        direct=DirectAccess(
            lambda peer: QueueKey(*peer.split(" ")), set_identity_headers, seconds["http-request"]
        ),
        on_open=app.open,
        more_listeners=sockets,
    )
