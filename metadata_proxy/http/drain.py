"""Shut down a worker's HTTP server gracefully, without letting a slow client delay others.

If the listening sockets are shared with other workers, the replacement worker is already serving,
so open connections get their usual time. Direct listeners (host mode) close with the worker, and
its replacement starts only afterwards. So the worker keeps serving those until no request is in
progress, and then exits quickly.
"""

import time
from collections.abc import Awaitable, Callable

from metadata_proxy.http.connection import ConnectionState, HttpConnection
from metadata_proxy.http.server import HttpServer

# After SIGTERM, requests still open this much later get 503, so that all ends within 10 s.
DRAIN_SECONDS = 7.5

# Time for clients to read the last responses, after every request's deadline has passed.
_FLUSH_SECONDS = 5
# Once direct listeners stop accepting, all guests wait for the open connections, so these are
# short.
_DIRECT_SECONDS = 2.0
_DIRECT_READING_SECONDS, _DIRECT_SENDING_SECONDS = 0.5, 1.0
_HANDSHAKE_SECONDS = 0.1
_TICK_SECONDS = 0.02


async def drain(
    server: HttpServer, pause: Callable[[float], Awaitable[None]], is_stopping: Callable[[], bool]
) -> None:
    """Finish the open connections. `is_stopping` becomes true if the whole agent must exit."""
    stop_by = float("inf")

    def until_stop() -> float:
        nonlocal stop_by
        if is_stopping():
            stop_by = min(stop_by, time.monotonic() + DRAIN_SECONDS)
        return stop_by - time.monotonic()

    if direct := [listener for listener in server.http_listeners() if listener.direct]:
        end = time.monotonic() + max(listener.deadline for listener in direct)
        while time.monotonic() < end and until_stop() > _DIRECT_SECONDS and _is_serving(server):
            await pause(_TICK_SECONDS)
        seconds = _DIRECT_SECONDS
    else:
        seconds = max(listener.deadline for listener in server.http_listeners()) + _FLUSH_SECONDS
    server.stop_accepting()
    end = time.monotonic() + seconds
    if direct:
        await pause(_HANDSHAKE_SECONDS)
    while connections := server.connections():
        is_over = time.monotonic() >= end or until_stop() <= 0
        for listener, connection in connections:
            if is_over or (listener.direct and _should_close(connection)):
                connection.turn_away("The agent is restarting")
                connection.close()
        if is_over:
            return
        await pause(_TICK_SECONDS)


def _is_serving(server: HttpServer) -> bool:
    return any(
        each.state is ConnectionState.WORKING or each.undelivered()
        for listener, each in server.connections()
        if listener.direct
    )


def _should_close(connection: HttpConnection) -> bool:
    seconds = time.monotonic() - connection.since
    if connection.state is ConnectionState.SENDING:
        return seconds > _DIRECT_SENDING_SECONDS or not connection.undelivered()
    return connection.state is ConnectionState.READING and seconds > _DIRECT_READING_SECONDS
