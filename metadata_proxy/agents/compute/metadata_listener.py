"""Serve metadata on the link-local addresses. The tap identifies the guest, not any header."""

import functools
import socket
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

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
# Each remembered sender keeps its entry in memory, even after its guest has gone.
_MAX_SENDERS = 256


def _parse(headers: Mapping[str, str]) -> MetadataClient:
    return _client(headers.get(NETWORK, ""), headers.get(FORWARDED, ""), headers[_PEER])


@functools.lru_cache(1024)  # A boot is some thirty requests with the same result.
def _client(network: str, address: str, peer: str) -> MetadataClient:
    return MetadataClient("network", network, address, ip_or_mac=peer, by_mac=False)


class _TapSender(NamedTuple):
    """What the listener derives from a private source address and its guest's entry."""

    entry: GuestEntry | None
    queue_key: QueueKey
    guest: GuestKey | None
    headers: Mapping[str, str]


class _TapSenders:
    """Finds an address's sender. A result is reused only while its entry is the current one."""

    def __init__(self, entry_at: Callable[[str], GuestEntry | None]) -> None:
        self._entry_at = entry_at
        self._known: dict[str, _TapSender] = {}

    def at(self, peer: str) -> _TapSender:
        entry, sender = self._entry_at(peer), self._known.get(peer)
        if sender and sender.entry is entry:
            return sender
        if not entry:
            return _TapSender(None, UNKNOWN, None, {_PEER: peer})
        if len(self._known) >= _MAX_SENDERS:
            self._known.clear()
        guest = entry.handler.guest
        network_id = guest.port.network_id
        headers = {_PEER: peer, NETWORK: network_id, FORWARDED: entry.address_at(peer)}
        key = QueueKey(network_id, guest.port.id)
        sender = self._known[peer] = _TapSender(entry, key, GuestKey.of_guest(guest), headers)
        return sender


def http_listeners(
    listeners: Sequence[socket.socket],
    entry_at: Callable[[str], GuestEntry | None],
    lookup: InstanceLookup,
    nova: NovaClient,
    settings: MetadataSettings,
) -> tuple[list[HttpListener], NovaReadiness]:
    """Put all sockets in one HttpListener, so that a guest's limits cover both IPv4 and IPv6."""
    sender_at = _TapSenders(entry_at).at

    def set_identity_headers(request: HttpRequest, peer: str) -> HttpRequest:
        """Replace all the guest's headers with ours."""
        return HttpRequest(request.method, request.target, sender_at(peer).headers, request.body)

    readiness = NovaReadiness(nova)
    app = MetadataApp(lookup, nova, readiness.record, _parse)
    direct = DirectAccess(
        lambda peer: sender_at(peer).queue_key, set_identity_headers, _HEAD_SECONDS
    )
    listener = guest_listener(listeners, app, settings, direct, lambda peer: sender_at(peer).guest)
    return [listener], readiness
