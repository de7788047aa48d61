"""End a worker's service so that no client is failed, and none can hold up the others.

Where the listeners are shared, a successor is already serving, so open connections get their
usual time. Direct listeners end with the worker, and its successor starts only afterwards. So the
worker goes on serving them until no request is under way, and then leaves quickly.
"""

import time
from collections.abc import Awaitable, Callable

from metadata_proxy.http.connection import ConnectionState, HttpConnection
from metadata_proxy.http.server import HttpServer

# After SIGTERM, requests still open this much later get 503, so that all ends within 10 s.
DRAIN_SECONDS = 7.5

# For the last replies to be read, once every request's deadline has passed.
_PARTING_SECONDS = 5
# Once direct listeners take no new connection, every guest waits for those that are left.
_LAST_SECONDS = 2.0
_LAST_READING_SECONDS, _LAST_SENDING_SECONDS = 0.5, 1.0
_HANDSHAKE_SECONDS = 0.1
_TICK_SECONDS = 0.02


async def drain(
    server: HttpServer, pause: Callable[[float], Awaitable[None]], is_stopping: Callable[[], bool]
) -> None:
    """`is_stopping` tells whether the whole agent is ending, which may begin at any time."""
    stop_by = float("inf")

    def until_stop() -> float:
        nonlocal stop_by
        if is_stopping():
            stop_by = min(stop_by, time.monotonic() + DRAIN_SECONDS)
        return stop_by - time.monotonic()

    if direct := [
        http_listener for http_listener in server.http_listeners() if http_listener.direct
    ]:
        end = time.monotonic() + max(http_listener.deadline for http_listener in direct)
        while time.monotonic() < end and until_stop() > _LAST_SECONDS and _is_serving(server):
            await pause(_TICK_SECONDS)
        seconds = _LAST_SECONDS
    else:
        seconds = (
            max(http_listener.deadline for http_listener in server.http_listeners())
            + _PARTING_SECONDS
        )
    server.stop_accepting()
    end = time.monotonic() + seconds
    if direct:
        await pause(_HANDSHAKE_SECONDS)
    while connections := server.connections():
        is_over = time.monotonic() >= end or until_stop() <= 0
        for http_listener, connection in connections:
            if is_over or (http_listener.direct and _has_had_its_time(connection)):
                connection.turn_away("The agent is restarting")
                connection.close()
        if is_over:
            return
        await pause(_TICK_SECONDS)


def _is_serving(server: HttpServer) -> bool:
    return any(
        each.state is ConnectionState.WORKING or each.undelivered()
        for http_listener, each in server.connections()
        if http_listener.direct
    )


def _has_had_its_time(connection: HttpConnection) -> bool:
    seconds = time.monotonic() - connection.since
    if connection.state is ConnectionState.SENDING:
        return seconds > _LAST_SENDING_SECONDS or not connection.undelivered()
    return connection.state is ConnectionState.READING and seconds > _LAST_READING_SECONDS
