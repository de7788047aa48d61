"""Serve metadata on the link-local addresses. The tap identifies the guest, not any header."""

import functools
import socket
from collections.abc import Callable, Mapping, Sequence

from metadata_proxy.agents.compute.guest_entry import GuestEntry
from metadata_proxy.http.fair_queue import QueueKey
from metadata_proxy.http.limits import UNKNOWN
from metadata_proxy.http.parsing import HttpRequest
from metadata_proxy.http.server import DirectAccess, HttpListener
from metadata_proxy.model.identity import MetadataClient
from metadata_proxy.model.instance_lookup import InstanceLookup
from metadata_proxy.monitoring.activity import GuestKey
from metadata_proxy.protocols.metadata.app import MetadataApp
from metadata_proxy.protocols.metadata.haproxy_headers import FORWARDED, NETWORK
from metadata_proxy.protocols.metadata.listener import guest_listener
from metadata_proxy.protocols.metadata.nova_client import NovaClient
from metadata_proxy.protocols.metadata.nova_readiness import NovaReadiness
from metadata_proxy.protocols.metadata.settings import MetadataSettings

_PEER = "x-peer"
# As long as the stock agents' haproxy waits for a request's head.
_HEAD_SECONDS = 30


def _parse(headers: Mapping[str, str]) -> MetadataClient:
    return _client(headers.get(NETWORK, ""), headers.get(FORWARDED, ""), headers[_PEER])


@functools.lru_cache(1024)  # A boot is some thirty requests with the same result.
def _client(network: str, address: str, peer: str) -> MetadataClient:
    return MetadataClient("network", network, address, ip_or_mac=peer, by_mac=False)


def http_listeners(
    listeners: Sequence[socket.socket],
    entry_at: Callable[[str], GuestEntry | None],
    lookup: InstanceLookup,
    nova: NovaClient,
    settings: MetadataSettings,
) -> tuple[list[HttpListener], NovaReadiness]:
    """Put all sockets in one HttpListener, so that a guest's limits cover both IPv4 and IPv6."""

    def queue_key(peer: str) -> QueueKey:
        if not (entry := entry_at(peer)):
            return UNKNOWN
        return QueueKey(entry.handler.guest.port.network_id, entry.handler.guest.port.id)

    def guest_at(peer: str) -> GuestKey | None:
        return GuestKey.of_guest(entry.handler.guest) if (entry := entry_at(peer)) else None

    def set_identity_headers(request: HttpRequest, peer: str) -> HttpRequest:
        """Replace all the guest's headers with ours."""
        headers = {_PEER: peer}
        if entry := entry_at(peer):
            network_id = entry.handler.guest.port.network_id
            headers |= {NETWORK: network_id, FORWARDED: entry.address_at(peer)}
        return HttpRequest(request.method, request.target, headers, request.body)

    readiness = NovaReadiness(nova)
    app = MetadataApp(lookup, nova, readiness.record, _parse)
    direct = DirectAccess(queue_key, set_identity_headers, _HEAD_SECONDS)
    return [guest_listener(listeners, app, settings, direct, guest_at)], readiness
