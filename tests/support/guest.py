"""Guests' requests, written to the agent's unix socket the way haproxy writes them."""

import http.client
import socket
import threading
import time
from dataclasses import dataclass, field

META_DATA = "/openstack/latest/meta_data.json"


@dataclass(frozen=True)
class Answer:
    """A complete reply, or status 0 and the error when there was none."""

    status: int
    headers: http.client.HTTPMessage = field(repr=False)
    body: bytes
    started: float  # time.monotonic()
    seconds: float
    error: Exception | None = None


def request(
    address,
    path=META_DATA,
    *,
    network=None,
    router=None,
    method="GET",
    body=None,
    headers=(),
    version="1.1",
):
    """The bytes of a request. `headers` are the guest's own pairs; haproxy's follow them."""
    fields = [("host", "169.254.169.254"), *headers]
    if body is not None:
        fields.append(("content-length", len(body)))
    added = [
        ("x-neutron-network-id", network),
        ("x-neutron-router-id", router),
        ("x-forwarded-for", address),
        ("connection", "close"),
    ]
    fields += [(name, value) for name, value in added if value is not None]
    lines = [f"{method} {path} HTTP/{version}", *(f"{n}: {v}" for n, v in fields), "", ""]
    return "\r\n".join(lines).encode("latin-1") + (body or b"")


def connect(socket_path, timeout=30):
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.connect(str(socket_path))
    except OSError:
        connection.close()
        raise
    connection.settimeout(timeout)
    return connection


def read(connection, started=None, method="GET"):
    """Parse one reply with the standard library's client, which rejects incomplete ones."""
    started = started or time.monotonic()
    with http.client.HTTPResponse(connection, method=method) as reply:
        reply.begin()
        body = reply.read()
    return Answer(reply.status, reply.headers, body, started, time.monotonic() - started)


def send(socket_path, data, timeout=30):
    """Send raw bytes on a new connection and return the Answer."""
    started = time.monotonic()
    try:
        with connect(socket_path, timeout) as connection:
            connection.sendall(data)
            return read(connection, started, "HEAD" if data.startswith(b"HEAD ") else "GET")
    except (OSError, http.client.HTTPException) as error:
        return Answer(0, http.client.HTTPMessage(), b"", started, time.monotonic() - started, error)


def fetch(socket_path, address, path=META_DATA, *, timeout=30, **parts):
    """Build a request (see `request`), send it and return the Answer."""
    return send(socket_path, request(address, path, **parts), timeout)


class Load:
    """Calls `action()` from several threads until the block ends or `limit` seconds pass.

    Results collect in `outcomes`. An exception from `action` is raised when the block ends.
    """

    def __init__(self, action, threads=4, pause=0.01, limit=120):
        self.outcomes = []
        self._action, self._pause, self._limit = action, pause, limit
        self._errors = []
        self._stop = threading.Event()
        self._threads = [threading.Thread(target=self._run, daemon=True) for _ in range(threads)]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        for thread in self._threads:
            thread.join()
        if self._errors:
            raise self._errors[0]

    def _run(self):
        end = time.monotonic() + self._limit
        try:
            while time.monotonic() < end:
                self.outcomes.append(self._action())
                if self._stop.wait(self._pause):
                    return
        except Exception as error:
            self._errors.append(error)
