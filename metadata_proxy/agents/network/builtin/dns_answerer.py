"""Answer a DNS query from its network's ports, or forward it from inside that network."""

import asyncio
import ipaddress
import time
from collections.abc import Mapping

from dns import rdataclass, rdatatype

from metadata_proxy.agents.network import network_plan
from metadata_proxy.agents.network.builtin.served_network import ServedNetwork
from metadata_proxy.agents.network.builtin.settings import BuiltinSettings
from metadata_proxy.agents.network.builtin.upstream_sockets import UpstreamSockets
from metadata_proxy.model.guest import Guest
from metadata_proxy.model.port import DHCP_OWNER
from metadata_proxy.monitoring import metrics
from metadata_proxy.protocols.dns import answers, forwarding, packet, zones
from metadata_proxy.protocols.dns.answer_cache import AnswerCache
from metadata_proxy.protocols.dns.answers import DnsAnswer
from metadata_proxy.protocols.dns.forwarder_pool import ForwarderPool
from metadata_proxy.protocols.dns.forwarding import DeferredAnswer
from metadata_proxy.protocols.dns.limits import Quota
from metadata_proxy.protocols.dns.packet import DnsQuery
from metadata_proxy.protocols.dns.zones import OUTSIDE, Zone, ZoneMatch

_UDP_SOCKETS = 4
_IDLE_SECONDS = 60
# How long a network's first queries wait for the helper to open those sockets.
_FILL_SECONDS = 3
_CACHED_NETWORKS = 2048
_EMPTY = Zone()


class _Forwarders:
    """One network's forwarders, which exist only while it uses them."""

    def __init__(self, served: ServedNetwork, settings: BuiltinSettings, quota: Quota) -> None:
        self.served, self.place, self.used_at = served, served.place, time.monotonic()
        self.sockets = UpstreamSockets(network_plan.namespace(served.plan.network.id))
        self.pool = ForwarderPool(settings.dns.forwarders, quota, self.sockets, _UDP_SOCKETS)
        self.filled = asyncio.create_task(self.sockets.fill(self.pool.families))

    def is_outdated(self, served: ServedNetwork | None) -> bool:
        if served is not self.served or served.place != self.place:
            return True
        has_failed = self.filled.done() and not self.filled.result()
        return has_failed or time.monotonic() > self.used_at + _IDLE_SECONDS


class DnsAnswerer:
    """Implements Answerer. `connections` is the guests' quota of TCP connections to forwarders."""

    def __init__(
        self, networks: Mapping[str, ServedNetwork], settings: BuiltinSettings, connections: Quota
    ) -> None:
        self._networks, self._settings, self._connections = networks, settings, connections
        self._cache = AnswerCache(settings.dns.cache_bytes, _CACHED_NETWORKS)
        self._forwarders: dict[str, _Forwarders] = {}
        self._routes = ForwarderPool(settings.dns.forwarders, connections)  # It sends nothing.
        self._addresses = {str(ipaddress.ip_address(f.address)) for f in settings.dns.forwarders}

    def guest_at(self, peer: str) -> Guest | None:
        network_id, _, address = peer.partition(" ")
        served = self._networks.get(network_id)
        return served.guest_at(address) if served else None

    def answer(
        self, query: DnsQuery, guest: Guest, *, over_tcp: bool
    ) -> DnsAnswer | DeferredAnswer:
        if not (served := self._networks.get(guest.network.id)):
            return answers.refusal(query)
        if code := answers.rejection(query):
            return answers.refusal(query, code)
        match = ZoneMatch(OUTSIDE)
        if query.rdclass in (rdataclass.IN, rdataclass.ANY):
            record = self._settings.txt_record
            if record and query.name == record[0] and query.rdtype in (rdatatype.TXT, packet.ANY):
                records = [packet.record(rdatatype.TXT, record[1])]
                return DnsAnswer(packet.reply(query, 0, records, packet.AA), "local")
            zone = served.index.names.zone
            match = zones.look_up(query.name, guest.network.subnets, zone, _EMPTY)
        may_forward = bool(self._routes.chosen_for(query.name)) and not self._circles(served, guest)
        if found := answers.from_port(query, match) or answers.before_forwarding(
            query,
            match,
            has_zone=True,
            may_forward=may_forward,
            # The instance may be on another network too, whose resolver knows the name.
            has_other_resolver=True,
        ):
            return found
        return self._forward(served, query, guest, match, over_tcp)

    def _circles(self, served: ServedNetwork, guest: Guest) -> bool:
        """Whether the network's agents have forwarders' addresses, and so forward to each other."""
        if guest.port.owner != DHCP_OWNER:
            return False
        holders = map(served.index.by_address, self._addresses)
        return any(port and port.owner == DHCP_OWNER for port in holders)

    def _forward(
        self, served: ServedNetwork, query: DnsQuery, guest: Guest, match: ZoneMatch, over_tcp: bool
    ) -> DnsAnswer | DeferredAnswer:
        if not (own := self._forwarders.get(guest.network.id)):
            own = _Forwarders(served, self._settings, self._connections)
            self._forwarders[guest.network.id] = own
        own.used_at, filled = time.monotonic(), own.filled
        found = forwarding.answer(query, guest, match, True, over_tcp, self._cache, own.pool)
        if isinstance(found, DnsAnswer) or filled.done():
            return found

        async def once_filled() -> DnsAnswer:
            await asyncio.wait([filled], timeout=_FILL_SECONDS)
            return await found()

        return lambda: asyncio.create_task(once_filled())

    def tend(self) -> None:
        for key, own in [*self._forwarders.items()]:
            if own.is_outdated(self._networks.get(key)):
                self._forwarders.pop(key).sockets.close()
        self._cache.keep_only(self._networks)
        metrics.DNS_CACHE_BYTES.set(self._cache.size())
