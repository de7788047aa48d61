"""A closed-loop load: a thread for each guest, a connection for each request."""

import collections
import contextlib
import itertools
import socket
import struct
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

# Kernel timeouts on a blocking socket. With Python's own, connect() fails at once on a full
# backlog instead of waiting its turn, and that wait is part of what a guest sees.
TIMEOUT = struct.pack("ll", 60, 0)


@dataclass(frozen=True)
class Client:
    """`server` is a unix socket's path, or an address and port as seen from inside `place`."""

    server: str | tuple[str, int]
    requests: list[bytes]
    place: Callable = contextlib.nullcontext


@dataclass(frozen=True)
class Result:
    seconds: float  # Until the last answer, which comes after the load stops asking.
    statuses: collections.Counter
    latencies: list[float]

    @property
    def rate(self):
        return self.statuses["200"] / self.seconds

    @property
    def failed(self):
        return self.statuses.total() - self.statuses["200"]


def _exchange(server, request):
    reply = b""
    try:
        with socket.socket(socket.AF_UNIX if isinstance(server, str) else socket.AF_INET) as link:
            link.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, TIMEOUT)
            link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, TIMEOUT)
            link.connect(server)
            link.sendall(request)
            while chunk := link.recv(65536):
                reply += chunk
    except OSError as error:
        return type(error).__name__
    return reply[9:12].decode() or "no reply"


def run(clients, seconds=None, limit=None):
    """Run all clients at once. Each sends its requests in order, once or for `seconds`.

    A client stops early once it has sent `limit` requests.
    """
    began = time.monotonic()

    def guest(client):
        outcomes = []
        with client.place():
            requests = itertools.cycle(client.requests) if seconds else client.requests
            for request in itertools.islice(requests, limit):
                if (sent := time.monotonic()) > began + (seconds or 600):
                    break
                outcomes.append((_exchange(client.server, request), time.monotonic() - sent))
        return outcomes

    with ThreadPoolExecutor(len(clients)) as pool:
        outcomes = [outcome for each in pool.map(guest, clients) for outcome in each]
    return Result(
        time.monotonic() - began,
        collections.Counter(status for status, _ in outcomes),
        [latency for _, latency in outcomes],
    )
