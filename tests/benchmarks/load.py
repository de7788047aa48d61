"""A closed-loop load on a unix socket: a thread for each guest, a connection for each request."""

import collections
import socket
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

# Kernel timeouts on a blocking socket. With Python's own, connect() fails at once on a full
# backlog instead of waiting its turn, and that wait is part of what a guest sees.
TIMEOUT = struct.pack("ll", 60, 0)


@dataclass(frozen=True)
class Result:
    seconds: float  # Until the last answer, which comes after the load stops asking.
    statuses: collections.Counter
    latencies: list[float]


def _exchange(path, request):
    reply = b""
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, TIMEOUT)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, TIMEOUT)
            connection.connect(path)
            connection.sendall(request)
            while chunk := connection.recv(65536):
                reply += chunk
    except OSError as error:
        return type(error).__name__
    return reply[9:12].decode() or "no reply"


def run(socket_path, requests, seconds):
    """Repeat each of `requests` for `seconds`, all at once."""
    began, path = time.monotonic(), str(socket_path)

    def guest(request):
        outcomes = []
        while (sent := time.monotonic()) < began + seconds:
            outcomes.append((_exchange(path, request), time.monotonic() - sent))
        return outcomes

    with ThreadPoolExecutor(len(requests)) as pool:
        outcomes = [outcome for each in pool.map(guest, requests) for outcome in each]
    return Result(
        time.monotonic() - began,
        collections.Counter(status for status, _ in outcomes),
        [latency for _, latency in outcomes],
    )
