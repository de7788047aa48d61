"""A WSGI app that does haproxy's job: pass a request to the metadata service, with its sender.

It runs on the event loop and never blocks. The server has already put the sender in the headers.
"""

import asyncio
import contextlib
import socket
import time
from collections.abc import Callable
from typing import Any

import webob

from metadata_proxy.http import client, upstream, wsgi
from metadata_proxy.http.client import HttpReply
from metadata_proxy.http.parsing import HttpRequest
from metadata_proxy.http.reply_budget import ReplyBudget, Reservation
from metadata_proxy.model.constants import METADATA_V4
from metadata_proxy.protocols.metadata import relay

_RELAYED_HEADERS = ("Content-Type", "Content-Encoding", "Retry-After")
# The metadata service may be restarting. haproxy also tries for three seconds.
_CONNECT_SECONDS, _RETRY_SECONDS = 3, 0.1
_MARGIN_SECONDS = 0.1


class SocketProxy:
    """`admits` applies the rate limit to the request of a peer."""

    def __init__(self, path: str, admits: Callable[[str], bool]) -> None:
        self._path, self._admits = path, admits
        self._budget = ReplyBudget()

    def open(self) -> None:
        """Call this on the event loop, before the first request."""
        self._pool = upstream.ConnectionPool()

    def __call__(self, environ: dict[str, Any], start: Callable[..., Any]) -> wsgi.WsgiResult:
        state: wsgi.RequestState = environ[wsgi.REQUEST_STATE]
        assert state.request
        if not state.request.headers:
            response = relay.try_again(state, OSError("the network is no longer served here"))
        elif self._admits(state.peer):
            return wsgi.Relay(self._relay(state.request, state))
        else:
            response = relay.refuse(
                state, OSError("over its rate limit"), 429, "Too many requests."
            )
        start(response.status, response.headerlist)
        return [response.body]

    async def _relay(self, request: HttpRequest, state: wsgi.RequestState) -> webob.Response:
        reservation = state.reservation = Reservation(self._budget, state.peer)
        deadline = state.deadline - _MARGIN_SECONDS
        try:
            try:
                reply = await self._ask(request, reservation, deadline)
            except client.NoReplyMemory as error:
                await relay.wait_for_memory(request.method, error, reservation, deadline)
                reply = await self._ask(request, reservation, deadline)
        except client.ReplyTooLarge as error:
            return relay.refuse(state, error, 502, "The document is too large.")
        except OSError as error:
            reservation.release()
            return relay.try_again(state, error)
        found = reply.headers
        headers = [
            (name, found[key]) for name in _RELAYED_HEADERS if (key := name.lower()) in found
        ]
        return webob.Response(None, reply.status, headers, reply.stream or [reply.body])

    async def _ask(
        self, request: HttpRequest, reservation: Reservation, deadline: float
    ) -> HttpReply:
        method = "GET" if request.method == "HEAD" else request.method
        lines = client.header_lines({**request.headers, "connection": "close"})
        data = client.encode(method, request.target, METADATA_V4, request.body, lines)
        connection = upstream.UpstreamConnection(await self._connect(), self._pool, reuse=False)
        return await connection.exchange(data, deadline, reservation.resize, method == "GET")

    async def _connect(self) -> socket.socket:
        end = time.monotonic() + _CONNECT_SECONDS
        while True:
            with contextlib.ExitStack() as on_failure:
                connection = on_failure.enter_context(socket.socket(socket.AF_UNIX))
                connection.setblocking(False)
                try:
                    connection.connect(self._path)
                except OSError as error:
                    if time.monotonic() > end:
                        raise OSError(f"cannot reach {self._path}: {error.strerror}") from None
                else:
                    on_failure.pop_all()
                    return connection
            await asyncio.sleep(_RETRY_SECONDS)
