"""Answer on `metadata_proxy_socket`, where deployers probe the stock agent. It serves no metadata.

The stock agent listens on that path while both run, in a swap or a roll back. So the agent has a
socket of its own beside it, and makes the path a link to that while nothing else listens there.
"""

import contextlib
import errno
import logging
import os
import socket
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import webob

from metadata_proxy.http import unix
from metadata_proxy.http.server import HttpListener

LOG = logging.getLogger(__name__)

_CHECK_SECONDS, _REQUEST_SECONDS = 1, 2
# The stock agent's haproxy adds this to every guest's request.
_HAPROXY_HEADER = "X-OVN-Network-ID"


def own_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.probe")


def _app(environ: dict[str, Any], start_response: Callable[..., Any]) -> Iterable[bytes]:
    # A haproxy that the stock agent left may pass on a guest's request, and 404 would be final.
    status = 503 if _HAPROXY_HEADER in webob.Request(environ).headers else 404
    return list(webob.Response(status=status)(environ, start_response))


def http_listener(listener: socket.socket) -> HttpListener:
    return HttpListener([listener], _app, threads=1, deadline=_REQUEST_SECONDS)


def keep_linked(path: Path) -> None:
    """The thread that links the path. After the start, the path must be free in two checks.

    A stock agent that starts removes the path a moment before it binds it.
    """
    was_free, has_failed = True, False
    while True:
        is_free = False
        try:
            if (is_free := _is_free(path)) and was_free:
                path.unlink(missing_ok=True)
                path.symlink_to(own_path(path).name)
        except OSError as error:
            if not has_failed:
                LOG.warning("Probes of %s may fail: %s", path, error)
            has_failed = True
        was_free = is_free
        time.sleep(_CHECK_SECONDS)


def _is_free(path: Path) -> bool:
    """Whether no socket is bound to the path. Raises OSError if this user cannot tell.

    A datagram socket finds out without making a connection, which the stock agent would log.
    """
    try:
        with unix.short_name(path) as name, socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as own:
            own.connect(name)
    except (FileNotFoundError, ConnectionRefusedError):
        return True
    except OSError as error:
        if error.errno != errno.EPROTOTYPE:
            raise
    return False


def unlink(path: Path) -> None:
    with contextlib.suppress(OSError):
        if os.readlink(path) == own_path(path).name:
            path.unlink()
