"""The check before every fork that the master has no other thread and no network connection.

A child would inherit the thread's locks in a held state, and would share the connection.
"""

import os
import socket
import stat


def hazard() -> str | None:
    """Why forking now is unsafe, or None."""
    if (threads := len(os.listdir("/proc/self/task"))) != 1:
        return f"it has {threads} threads"
    # Skip the standard streams: whoever started the master may have made them sockets.
    for descriptor in (int(name) for name in os.listdir("/proc/self/fd") if int(name) > 2):
        if peer := _network_peer(descriptor):
            return f"it is connected to {peer}"
    return None


def _network_peer(descriptor: int) -> str | None:
    try:
        if not stat.S_ISSOCK(os.fstat(descriptor).st_mode):
            return None
        with socket.socket(fileno=os.dup(descriptor)) as copy:
            if copy.family not in (socket.AF_INET, socket.AF_INET6):
                return None
            host, port = copy.getpeername()[:2]
    except OSError:
        return None  # Not connected, or the descriptor of the listing itself.
    return f"{host} port {port}"
