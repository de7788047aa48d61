"""What all networks share in the built-in mode: their table, their sockets and the event loops."""

import asyncio
import contextlib
import resource
import threading
import time
import weakref
from collections.abc import Iterator

from metadata_proxy.agents.frame_handler import RENEWAL_DELAY
from metadata_proxy.agents.network.builtin import metadata_listener, network_file
from metadata_proxy.agents.network.builtin.dhcp_listener import DhcpListener
from metadata_proxy.agents.network.builtin.dns_answerer import DnsAnswerer
from metadata_proxy.agents.network.builtin.guest_sockets import GuestSockets, SocketKeeper
from metadata_proxy.agents.network.builtin.port_index import PortIndex
from metadata_proxy.agents.network.builtin.served_network import Plan, ServedNetwork
from metadata_proxy.agents.network.builtin.settings import BuiltinSettings
from metadata_proxy.protocols.dns.limits import DnsLimits
from metadata_proxy.protocols.dns.server import DnsServer
from metadata_proxy.runtime.socket_set import SocketSet


class GuestServer:
    """DHCP and DNS share one thread. Metadata is served by the worker's main loop.

    Change `networks` only inside `changing`.
    """

    def __init__(self, settings: BuiltinSettings, host: str, keeper: SocketKeeper) -> None:
        self.settings, self.host = settings, host
        self.networks: dict[str, ServedNetwork] = {}
        limits = DnsLimits(settings.dns, resource.getrlimit(resource.RLIMIT_NOFILE)[0])
        answerer = DnsAnswerer(self.networks, settings, limits.upstream_connections)
        self.dns = DnsServer(answerer.guest_at, answerer, limits)
        self._dhcp_sockets, http = SocketSet(), SocketSet()
        readers = {"frames": self._dhcp_sockets, "dhcp4": self._dhcp_sockets}
        for version in 4, 6:
            readers |= {f"dns-udp{version}": self.dns.datagrams, f"http{version}": http}
            readers[f"dns-tcp{version}"] = self.dns.streams
        self.sockets = GuestSockets(readers, keeper)
        self._dhcp = DhcpListener(self.networks, self.sockets)
        proxy_options = settings.network.haproxy
        self.http_listener = metadata_listener.http_listener(self.networks, http, proxy_options)
        self.saver = network_file.Saver()
        self._encoders = weakref.WeakKeyDictionary[ServedNetwork, network_file.Encoder]()
        self._may_change = threading.Lock()

    def run(self) -> None:
        asyncio.run(self.dns.serve_sets({self._dhcp_sockets: self._dhcp.listen}))

    @contextlib.contextmanager
    def changing(self) -> Iterator[None]:
        """Blocks during a hand-over: the next worker would not serve what is changed then."""
        with self._may_change:
            yield

    def freeze(self) -> None:
        self._may_change.acquire()

    def thaw(self) -> None:
        self._may_change.release()

    def restore(self, saved: network_file.SavedNetwork) -> ServedNetwork:
        settings = self.settings.network.dhcp_settings
        (index := PortIndex(settings.domain)).update(saved.ports)
        plan = Plan(saved.network, index.service_ports.values(), self.host, settings, saved.duids)
        with self.changing():
            served = self.networks[saved.network.id] = ServedNetwork(plan, index)
        return served

    def encode(self, served: ServedNetwork) -> str:
        return self._encoders.setdefault(served, network_file.Encoder()).encode(served)

    def silent_seconds(self) -> float:
        """How long ago the thread for DHCP and DNS last showed that it works, each second."""
        return time.monotonic() - self.dns.last_turn_at

    def update_activity(self) -> None:
        self._dhcp.recorder.flush()
        self.dns.recorder.flush()

    def drain(self, seconds: float) -> None:
        """Leave new requests in the sockets, and answer those that have been read."""
        self.dns.drain(seconds)
        time.sleep(2 * RENEWAL_DELAY)
        self.update_activity()
