"""Take guests over from the stock agent, and give them back, without cutting a connection.

In both directions, new connections are held back by dropping their SYN, until the open ones have
ended. A guest repeats the SYN after a second, and the other agent answers it.
"""

import logging
import secrets
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

from metadata_proxy.agents.compute.ovn.localport_plugger import LocalportPlugger
from metadata_proxy.agents.compute.tap_server import TapServer
from metadata_proxy.privileged import service_namespace, stock_connections

LOG = logging.getLogger(__name__)

_SWITCH_OVER_SECONDS, _POLL_SECONDS = 5, 0.02
# The time for the handshakes that are under way to finish.
_HANDSHAKE_SECONDS = 0.2
_HELPER_SECONDS = 1


def take_over(
    server: TapServer,
    plugger: LocalportPlugger,
    has_ports: threading.Event,
    bridge: Callable[[], str],
) -> None:
    """Set `server.may_redirect`, once the stock agent has no open connection."""
    has_ports.wait()
    try:
        left_open = stock_connections.drain(held := bridge())
    except OSError as error:
        LOG.warning("Cannot wait for the stock agent's open requests: %s", error)
        left_open = None
    server.may_redirect.set()
    server.rules.changed.set()
    plugger.changed.set()
    if left_open is None:
        return
    if left_open:
        LOG.warning("Cutting off %d connections to the stock agent that did not end", left_open)
    deadline = time.monotonic() + _SWITCH_OVER_SECONDS
    while time.monotonic() < deadline and not (
        server.has_all_rules() and plugger.is_plugged.is_set()
    ):
        time.sleep(_POLL_SECONDS)
    try:
        # Otherwise the stock agent would see our connections too, and reset them.
        service_namespace.update_drop_flows()
        stock_connections.admit(held)
    except OSError as error:
        LOG.warning("Ports without a tap must wait until a flow expires: %s", error)


def hold_back_connections(listeners: Iterable[socket.socket]) -> None:
    """Drop new SYNs for good. Connections that were never accepted would otherwise be reset."""
    name, pool = f"metadata-proxy-{secrets.token_hex()}", ThreadPoolExecutor(1, "hold back")
    with socket.create_server(f"\0{name}", family=socket.AF_UNIX) as door:
        door.settimeout(_HELPER_SECONDS)
        call = pool.submit(stock_connections.drop_syns, name)
        pool.shutdown(wait=False)  # A stuck helper must not delay the stop.
        with door.accept()[0] as helper:
            credentials = helper.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            if struct.unpack("3i", credentials)[1] != 0:
                raise OSError("another process than the helper asked for the listening sockets")
            socket.send_fds(helper, [b"."], [each.fileno() for each in listeners])
        call.result(_HELPER_SECONDS)
    time.sleep(_HANDSHAKE_SECONDS)
