"""Let the connections that guests have to OVN's stock agent end, before the rules cut them off.

That agent has a haproxy in a namespace for each network. An OpenFlow rule holds back new
connections meanwhile. Guests repeat their SYN after a second, and are then answered by this agent.
When this agent stops, a socket filter does the same for its own connections.
"""

import contextlib
import ctypes
import socket
import struct
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from metadata_proxy.model.constants import METADATA_V4, METADATA_V6
from metadata_proxy.privileged import CONTEXT, system

COOKIE = "0x6d70726f787a"

_OFCTL = ("ovs-ofctl", "--timeout=2", "-O", "OpenFlow13,OpenFlow14,OpenFlow15")
# The flows expire by themselves, in case the worker dies before it removes them.
_DRAIN_SECONDS, _EXPIRY_SECONDS = 5, 15
# The datapath's cache passes SYNs for a moment after the flows are added.
_CACHE_SECONDS, _POLL_SECONDS = 0.3, 0.05
# Socket states in /proc/net/tcp, from Linux's tcp_states.h.
_LISTEN, _ENDED = "0A", ("05", "06", "07")
_LISTENERS, _WORKER_SECONDS = 2, 2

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


@CONTEXT.entrypoint
def drain(bridge: str) -> int | None:
    """Hold back new connections, and wait for the open ones. Returns how many are still open.

    Returns None, and holds nothing back, if no stock agent's haproxy listens.
    """
    if _LISTEN not in _states():
        return None
    _drop(bridge, "tp_dst=80,tcp_flags=+syn-ack")
    time.sleep(_CACHE_SECONDS)
    deadline = time.monotonic() + _DRAIN_SECONDS
    while (count := sum(each not in (_LISTEN, *_ENDED) for each in _states())) and (
        time.monotonic() < deadline
    ):
        time.sleep(_POLL_SECONDS)
    # The userspace datapath also sees the frames that our rules take, until it has the drop flows.
    _drop(bridge, "tp_dst=80")
    return count


def _drop(bridge: str, match: str) -> None:
    flows = [
        f"table=0,priority=65001,cookie={COOKIE},hard_timeout={_EXPIRY_SECONDS},{destination},"
        f"{match},actions=drop\n"
        for destination in (f"tcp,nw_dst={METADATA_V4}", f"tcp6,ipv6_dst={METADATA_V6}")
    ]
    system.run(*_OFCTL, "add-flows", system.checked(bridge), "-", text="".join(flows))


@CONTEXT.entrypoint
def admit(bridge: str) -> None:
    system.run(*_OFCTL, "del-flows", system.checked(bridge), f"cookie={COOKIE}/-1")


@CONTEXT.entrypoint
def drop_syns(address: str) -> None:
    """Filter the listening sockets that the worker sends from this abstract unix address.

    Some kernels let only a process with CAP_NET_ADMIN put a filter on a TCP socket.
    """
    program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *op) for op in _DROP_SYN))
    header = struct.pack("HP", len(_DROP_SYN), ctypes.addressof(program))
    with socket.socket(socket.AF_UNIX) as worker, contextlib.ExitStack() as received:
        worker.settimeout(_WORKER_SECONDS)
        worker.connect(f"\0{address}")
        descriptors = socket.recv_fds(worker, 1, _LISTENERS)[1]
        for each in [received.enter_context(socket.socket(fileno=fd)) for fd in descriptors]:
            each.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, header)


def _states() -> Iterator[str]:
    """Yield the state of each socket on port 80 in the stock agent's namespaces."""
    for namespace in system.NAMESPACES.glob("ovnmeta-*"):
        rows = []
        # A namespace's file can outlive the namespace, and IPv6 may be off.
        with contextlib.suppress(OSError), system.inside(namespace.name):
            for table in "tcp", "tcp6":
                rows += Path("/proc/thread-self/net", table).read_text().splitlines()[1:]
        yield from (row[3] for row in map(str.split, rows) if row[1].endswith(":0050"))


ENTRY_POINTS: tuple[Callable[..., object], ...] = (drain, admit, drop_syns)
