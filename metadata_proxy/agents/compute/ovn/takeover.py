"""Take guests over from the stock agent, and give them back, without cutting a connection.

In both directions, new connections are held back by dropping their SYN, until the open ones have
ended. A guest repeats the SYN after a second, and the other agent answers it.
"""

import ctypes
import logging
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterable

from metadata_proxy.agents.compute.ovn.localport_plugger import LocalportPlugger
from metadata_proxy.agents.compute.tap_server import TapServer
from metadata_proxy.privileged import service_namespace, stock_connections

LOG = logging.getLogger(__name__)

_SWITCH_OVER_SECONDS, _POLL_SECONDS = 5, 0.02
# The time for the handshakes that are under way to finish.
_HANDSHAKE_SECONDS = 0.1

_SO_ATTACH_FILTER = 26
# Classic BPF, for a packet that starts at its TCP header: drop it if it has SYN without ACK.
_LOAD_BYTE, _AND, _JUMP_IF_EQUAL, _RETURN = 0x30, 0x54, 0x15, 0x06
_FLAGS_OFFSET, _SYN, _ACK = 13, 0x02, 0x10
_DROP_SYN = (
    (_LOAD_BYTE, 0, 0, _FLAGS_OFFSET),
    (_AND, 0, 0, _SYN | _ACK),
    (_JUMP_IF_EQUAL, 0, 1, _SYN),
    (_RETURN, 0, 0, 0),
    (_RETURN, 0, 0, 2**32 - 1),
)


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
    program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *op) for op in _DROP_SYN))
    header = struct.pack("HP", len(_DROP_SYN), ctypes.addressof(program))
    for listener in listeners:
        listener.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, header)
    time.sleep(_HANDSHAKE_SECONDS)
