"""How guests and deployers' probes ask, and a way to Nova on which a request can be held."""

import contextlib
import http.client
import select
import socket
import socketserver
from concurrent.futures import ThreadPoolExecutor

from tests.interop.node import instance_of
from tests.support import guest, wait
from tests.support.compute_host import METADATA_V6, SERVER_V4
from tests.support.held_replies import HeldReplies

SERVERS = SERVER_V4, METADATA_V6

_HELD_PATH = "/openstack/2018-08-27/meta_data.json"


def ask(vm, server=SERVER_V4, path=guest.META_DATA, timeout=30):
    """Send one request. Return the instance id that it got, or else its status or error."""
    try:
        return instance_of(vm.fetch(path, server, timeout))
    except (OSError, http.client.HTTPException) as error:
        return error


def assert_served(vm):
    assert [ask(vm, server) for server in SERVERS] == [vm.port["device_id"]] * len(SERVERS)


def wait_served(vm, server=SERVER_V4, timeout=60):
    def is_served():
        return ask(vm, server, timeout=3) == vm.port["device_id"]

    wait.until(is_served, timeout, f"{vm.port['name']} to be served at {server}", interval=0.2)


def helms_probe(node):
    """The status of openstack-helm's request on `metadata_proxy_socket`, or 0 if it got none."""
    router = "pod-health-probe-check-ignore-errors"
    return guest.fetch(node.socket, SERVER_V4, "/", router=router).status


class _HoldingRelay(socketserver.BaseRequestHandler):
    def handle(self):
        with contextlib.suppress(OSError):
            data = self.request.recv(2**16)
            while data:
                if _HELD_PATH.encode() in data:
                    self.server.held.hold(data)
                # Nova would close a connection that had been idle for as long as the hold.
                with socket.create_connection(self.server.server_address) as nova:
                    nova.sendall(data)
                    data = self._relay(nova)

    def _relay(self, nova):
        """Copy both ways. Return the next request to hold, or nothing once either end closes."""
        other_end = {self.request: nova, nova: self.request}
        while True:
            [source, *_], _, _ = select.select([*other_end], [], [])
            if not (data := source.recv(2**16)) or _HELD_PATH.encode() in data:
                return data
            other_end[source].sendall(data)


class SlowNova:
    """Joins a node to the real Nova."""

    def __init__(self, node):
        self._relay = node.host.relay(node.lab.port("nova"))
        self._relay.RequestHandlerClass = _HoldingRelay

    @contextlib.contextmanager
    def holding_requests(self, vms):
        """Keep a request of each guest open during the block, then check its answer."""
        held = self._relay.held = HeldReplies()
        with ThreadPoolExecutor(len(vms)) as pool:
            answers = pool.map(lambda vm: ask(vm, path=_HELD_PATH, timeout=60), vms)
            try:
                wait.until(lambda: len(held.waiting) == len(vms), what="the requests to reach Nova")
                yield
            finally:
                held.release()
            assert [*answers] == [vm.port["device_id"] for vm in vms]
