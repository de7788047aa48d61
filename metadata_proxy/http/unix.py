"""Use unix sockets whose paths may exceed the kernel's limit, and call JSON routes on them."""

import contextlib
import json
import os
import socket
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from metadata_proxy.http import client

MAX_PATH = 107


@contextlib.contextmanager
def short_name(path: Path) -> Iterator[str]:
    """A name for `path` that fits in a socket address, valid inside the block."""
    if len(os.fsencode(path)) <= MAX_PATH:
        yield str(path)
        return
    folder = os.open(path.parent, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{folder}/{path.name}"
    finally:
        os.close(folder)


def is_listening(path: Path) -> bool:
    """Raises PermissionError if this user may not connect to the socket."""
    try:
        with socket.socket(socket.AF_UNIX) as probe, short_name(path) as name:
            probe.setblocking(False)
            probe.connect(name)
    except PermissionError:
        raise
    except OSError as error:
        return isinstance(error, BlockingIOError)  # It listens, but its backlog is full.
    return True


def has_listener(path: Path) -> bool:
    """Like `is_listening`, but a socket to which this user may not connect counts as unused."""
    try:
        return is_listening(path)
    except PermissionError:
        return False


def ask(path: Path, route: str, timeout: float, post: object = None) -> Any:
    """GET the route, or POST to it, and return the JSON of a 200 reply. Raises OSError."""
    deadline = time.monotonic() + timeout
    method, body = ("GET", b"") if post is None else ("POST", json.dumps(post).encode())
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(timeout)
        with short_name(path) as name:
            connection.connect(name)
        request = client.encode(method, route, "localhost", body)
        reply = client.exchange(connection, request, deadline)
    if reply.status != 200:
        raise client.BadReply(f"status {reply.status}: {reply.body.decode().strip()}")
    return json.loads(reply.body)
