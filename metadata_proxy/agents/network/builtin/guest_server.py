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

_STALLED_SECONDS = 5


class GuestServer:
    """DHCP and DNS share one thread. Metadata is served by the worker's main loop.

    Change `networks` only inside `changing`. `earlier_hosts` has the host name under which a
    network was saved, if that differs from ours and Neutron has not yet given us the network.
    """

    def __init__(self, settings: BuiltinSettings, host: str, keeper: SocketKeeper) -> None:
        self.settings, self.host = settings, host
        self.networks: dict[str, ServedNetwork] = {}
        self.earlier_hosts: dict[str, str] = {}
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        limits = DnsLimits(settings.dns, descriptors, settings.dns_rate)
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
        self._gate = threading.Condition()
        self._frozen_at: float | None = None
        self._is_draining = False
        self.is_reading = threading.Event()

    async def serve(self) -> None:
        self.dns.last_turn_at = time.monotonic()  # The wait for the previous worker was no stall.
        # This runs once every socket has a reader, and the requests that waited are answered.
        asyncio.get_running_loop().call_later(0, self.is_reading.set)
        await self.dns.serve_sets({self._dhcp_sockets: self._dhcp.listen})

    @contextlib.contextmanager
    def changing(self) -> Iterator[None]:
        """Blocks during a hand-over or a stop, since nobody would serve what is changed then."""
        with self._gate:
            self._gate.wait_for(lambda: not (self._frozen_at or self._is_draining))
            yield

    def freeze(self) -> None:
        with self._gate:
            self._frozen_at = time.monotonic()

    def thaw(self) -> None:
        with self._gate:
            self._frozen_at = None
            self._gate.notify_all()

    def restore(self, saved: network_file.SavedNetwork) -> ServedNetwork:
        settings, network = self.settings.network.dhcp_settings, saved.network
        (index := PortIndex(settings.domain)).update(saved.ports)
        plan = Plan(network, index.service_ports.values(), saved.host, settings, saved.duids)
        with self.changing():
            served = self.networks[network.id] = ServedNetwork(plan, index)
            if saved.host != self.host:
                self.earlier_hosts[network.id] = saved.host
        return served

    def encode(self, served: ServedNetwork) -> str:
        host = self.earlier_hosts.get(served.plan.network.id, self.host)
        return self._encoders.setdefault(served, network_file.Encoder()).encode(served, host)

    def silent_seconds(self) -> float:
        """How long ago the thread for DHCP and DNS last showed that it works, each second."""
        return time.monotonic() - self.dns.last_turn_at

    def silence(self) -> str | None:
        is_silent = self.silent_seconds() > _STALLED_SECONDS
        return "the thread that answers DHCP and DNS does not respond" if is_silent else None

    def stalled_handover(self) -> str | None:
        if (since := self._frozen_at) and time.monotonic() > since + _STALLED_SECONDS:
            return "changes wait for a hand-over between two workers, which has stalled"
        return None

    def update_activity(self) -> None:
        self._dhcp.recorder.flush()
        self.dns.recorder.flush()

    def drain(self, seconds: float) -> None:
        """Leave new requests in the sockets, and answer those that have been read."""
        with self._gate:
            self._is_draining = True
        self.dns.drain(seconds)
        time.sleep(2 * RENEWAL_DELAY)
        self.update_activity()
