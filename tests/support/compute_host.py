"""A compute host as a sealed network namespace, with bridges and guests. Needs root."""

import contextlib
import socket
import socketserver
import threading

from metadata_proxy.model.network import Network
from metadata_proxy.protocols.dhcp import server_addresses
from metadata_proxy.sources.neutron.parsing import parse_port
from tests.support import dhcp_clients, guest, wait
from tests.support.dhcp_clients import DEVICE, Guest, Namespace
from tests.support.dhcp_probe import Wire

PACKAGES = ("nftables", *dhcp_clients.PACKAGES)
SERVER_V4, SERVER_MAC = "169.254.169.254", "02:00:a9:fe:a9:fe"
SERVER_V6, METADATA_V6 = f"fe80::a9fe:a9fd%{DEVICE}", f"fe80::a9fe:a9fe%{DEVICE}"


def tap_name(port):
    return f"tap{port['id'][:11]}"


def own_server(port):
    """The link-local address at which host mode answers a port whose subnet has no DHCP port."""
    return server_addresses.link_local_address(parse_port(port), Network("", ()), SERVER_V4)


class Vm(Guest):
    """The guest behind a port's tap."""

    def __init__(self, port, host, bridge):
        super().__init__(port["mac_address"], host, bridge, tap_name(port))
        self.port, self.wire = port, Wire(self.name, DEVICE)

    def configure(self, address=None):
        """Do what a client's script does with a lease, by default of the port's first address."""
        self.use(f"{address or self.port['fixed_ips'][0]['ip_address']}/24")
        self.ip(f"route replace 169.254.0.0/16 dev {DEVICE}")
        return self

    def connect(self, server, port, timeout=30):
        with self.inside():
            return socket.create_connection((server, port), timeout)

    def fetch(self, path=guest.META_DATA, server=SERVER_V4, timeout=30, **parts):
        with self.connect(server, 80, timeout) as connection:
            connection.sendall(guest.request(None, path, **parts))
            return guest.read(connection)

    def unplug(self):
        """The kernel removes a namespace's devices only some time later, so the tap goes first."""
        try:
            if self.path.exists():
                # The kernel may be removing the device right now, with its peer's namespace.
                self.run("sh", "-c", f"ip link delete {DEVICE} || ! ip link show {DEVICE}")
        finally:
            self.remove()

    def __exit__(self, *_):
        self.unplug()


class _Relayed(socketserver.BaseRequestHandler):
    def handle(self):
        with contextlib.suppress(OSError), socket.socket() as outer:
            outer.connect(self.server.server_address)
            for each in self.request, outer:
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            back = threading.Thread(target=_copy, args=(outer, self.request), daemon=True)
            back.start()
            _copy(self.request, outer)
            back.join()


def _copy(source, sink):
    with contextlib.suppress(OSError):
        while data := source.recv(2**16):
            sink.sendall(data)
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_WR)


class Relay(socketserver.ThreadingTCPServer):
    """Joins a port on a namespace's loopback to the same port on this machine's."""

    allow_reuse_address = daemon_threads = True
    request_queue_size = 1024

    def __init__(self, namespace, port, address="127.0.0.1"):
        with namespace.inside():
            super().__init__((address, port), _Relayed)
        self._open = set()
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def process_request(self, request, client_address):
        self._open.add(request)
        super().process_request(request, client_address)

    def close_request(self, request):
        self._open.discard(request)
        super().close_request(request)

    def close(self):
        """Refuse new connections and cut the open ones."""
        self.shutdown()
        self.server_close()
        self.cut()

    def open_connections(self):
        return set(self._open)

    def cut(self):
        for connection in list(self._open):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


class ComputeHost(Namespace):
    """A context manager. Run an agent in it behind `prefix`. Its guests and relays go with it."""

    def __init__(self):
        super().__init__()
        self._owned = contextlib.ExitStack()

    def __exit__(self, *_):
        try:
            self._owned.close()
        finally:
            self.remove()

    def relay(self, port, address="127.0.0.1"):
        """Let processes here reach a port on this machine's loopback, until the relay is closed."""
        return self._owned.enter_context(contextlib.closing(Relay(self, port, address)))

    def bridge(self, network_id):
        """The name of the network's bridge, which is made on first use."""
        if (name := f"brq{network_id[:11]}") not in self.devices():
            self.ip(f"link add {name} up type bridge mcast_snooping 0")
        return name

    def plug(self, port, *, bridged=True):
        """A new guest behind the port's tap."""
        bridge = self.bridge(port["network_id"]) if bridged else None
        return self._owned.enter_context(Vm(port, self, bridge))

    def rules(self):
        return self.run("nft", "list", "ruleset")

    def wait_captured(self, *vms, timeout=30):
        """Wait until an agent redirects these guests' current taps. No frame is sent."""
        with self.inside():
            indexes = [socket.if_nametoindex(vm.outer) for vm in vms]
        marks = [
            (f'iif != "{vm.outer}"', f"iif != {n} ") for vm, n in zip(vms, indexes, strict=True)
        ]

        def hooked():
            rules = self.rules()
            return all(by_name in rules or by_index in rules for by_name, by_index in marks)

        wait.until(hooked, timeout, "the taps' rules", interval=0.05)
