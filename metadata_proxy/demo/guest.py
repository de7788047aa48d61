"""A guest: a network namespace behind a veth, whose other end is named as Nova names a tap."""

import contextlib
import http.client
from pathlib import Path

from metadata_proxy.demo import dhcp_client
from metadata_proxy.demo.dhcp_client import DemoLease
from metadata_proxy.model.constants import METADATA_V4
from metadata_proxy.privileged import system

_DEVICE = "eth0"


class DemoTapGuest:
    def __init__(self, name: str, tap: str, mac: str) -> None:
        self._namespace, self._mac = name, mac
        peer = f"peer name {_DEVICE} address {mac} netns {name}"
        system.ip([f"netns add {name}", f"link add {tap} type veth {peer}"])

    def take_lease(self, folder: Path) -> DemoLease:
        """Take a lease, and configure its address and routes."""
        with system.inside(self._namespace):
            system.ip([f"link set {_DEVICE} up"])
            lease = dhcp_client.take_lease(_DEVICE, self._mac, folder)
            routes = [f"route add {to} via {hop} dev {_DEVICE}" for to, hop in lease.routes]
            system.ip([f"address add {lease.address} dev {_DEVICE}", *routes])
        return lease

    def get(self, path: str) -> tuple[int, bytes]:
        """Send a GET to the metadata address, over the lease's routes."""
        connection = http.client.HTTPConnection(METADATA_V4, timeout=10)
        with system.inside(self._namespace), contextlib.closing(connection):
            connection.request("GET", path)
            reply = connection.getresponse()
            return reply.status, reply.read()
