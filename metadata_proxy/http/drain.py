"""Shut down a worker's HTTP server gracefully, without letting a slow client delay others.

When a worker is replaced, its successor already accepts from the same listening sockets, so the
open connections get their usual time. When the whole agent stops or restarts, nothing else accepts
from direct listeners (host mode). So the worker first finishes its current requests while it still
accepts, and then ends the newer connections quickly.
"""

import time
from collections.abc import Awaitable, Callable

from metadata_proxy.http.connection import ConnectionState, HttpConnection
from metadata_proxy.http.server import HttpServer

# After SIGTERM, requests still open this much later get 503, so that all ends within 10 s.
DRAIN_SECONDS = 7.5
# The same, for a worker with a `prepare_stop`. It has more to do before and after the drain.
SHORT_DRAIN_SECONDS = 6.0

# Time for clients to read the last responses, after every request's deadline has passed.
_FLUSH_SECONDS = 5
# The part of DRAIN_SECONDS that is kept for the connections that direct listeners accept last.
_LAST_SECONDS = 2.0
# How long a direct connection may take to send its request, or to read its response, while the
# agent stops. Once the listeners stop accepting, all guests wait for these connections.
_STOPPING_SECONDS = 1.0
# How long a direct connection may take to send its request to a worker that has been replaced.
_READING_SECONDS = 5.0
_TICK_SECONDS = 0.02


async def drain(
    server: HttpServer,
    pause: Callable[[float], Awaitable[None]],
    is_stopping: Callable[[], bool],
    on_stopped_accepting: Callable[[], None] = lambda: None,
    stop_seconds: float = DRAIN_SECONDS,
) -> None:
    """Finish the open connections. `is_stopping` becomes true if the whole agent must exit."""
    stop_by = float("inf")

    def until_stop() -> float:
        nonlocal stop_by
        if is_stopping():
            stop_by = min(stop_by, time.monotonic() + stop_seconds)
        return stop_by - time.monotonic()

    if is_stopping():
        current = [each for listener, each in server.connections() if listener.direct]
        while until_stop() > _LAST_SECONDS and any(map(_is_in_progress, current)):
            await pause(_TICK_SECONDS)
    server.stop_accepting()
    on_stopped_accepting()
    seconds = max(listener.deadline for listener in server.http_listeners()) + _FLUSH_SECONDS
    end = time.monotonic() + seconds
    while connections := server.connections():
        is_over = time.monotonic() >= end or until_stop() <= 0
        for listener, connection in connections:
            if is_over or (listener.direct and _should_close(connection, is_stopping())):
                connection.turn_away("The agent is restarting")
                connection.close()
        if is_over:
            return
        await pause(_TICK_SECONDS)


def _is_in_progress(connection: HttpConnection) -> bool:
    if connection.state is ConnectionState.READING:
        return time.monotonic() - connection.since < _STOPPING_SECONDS
    if connection.state is ConnectionState.SENDING:
        return bool(connection.undelivered())
    return connection.state is ConnectionState.WORKING


def _should_close(connection: HttpConnection, is_stopping: bool) -> bool:
    seconds = time.monotonic() - connection.since
    if connection.state is ConnectionState.SENDING:
        return not connection.undelivered() or (is_stopping and seconds > _STOPPING_SECONDS)
    allowed = _STOPPING_SECONDS if is_stopping else _READING_SECONDS
    return connection.state is ConnectionState.READING and seconds > allowed
