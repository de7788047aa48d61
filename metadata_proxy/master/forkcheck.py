"""The master's check, before every fork, that a child can inherit no lock and no connection."""

import os
import socket
import stat


def hazard() -> str | None:
    if (threads := len(os.listdir("/proc/self/task"))) != 1:
        return f"it has {threads} threads"
    # The standard streams are whatever our starter chose.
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
