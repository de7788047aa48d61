"""Connect to a host by name within a deadline, however long the name takes to resolve.

getaddrinfo has no timeout and cannot be cancelled, so it runs in a thread of its own, one call at
a time. While it is slow or failing, the last good addresses are used.
"""

import asyncio
import contextlib
import errno
import ipaddress
import os
import socket
import threading
import time
from typing import Any, NamedTuple

from metadata_proxy.http import upstream
from metadata_proxy.http.client import remaining

# The connect timeout for each of the host's addresses.
_CONNECT_SECONDS = 3
_FRESH_SECONDS = 1
# How long a lookup is awaited when there are older addresses to fall back on.
_RESOLVE_WAIT_SECONDS = 0.25


class _Address(NamedTuple):
    family: int
    sockaddr: tuple[Any, ...]


class Connector:
    """Opens non-blocking TCP connections to one host and port, on the event loop."""

    def __init__(self, host: str, port: int) -> None:
        self._host, self._port = host, port
        self._addresses: list[_Address] = []
        self._unreachable: dict[_Address, float] = {}  # With the time of the last failure.
        self._error = ""
        self._resolving: asyncio.Future[None] | None = None
        self._began = self._ended = float("-inf")

    async def connect(self, deadline: float) -> socket.socket:
        """Connect, trying addresses that failed earlier last. Raises OSError."""
        addresses = await self._resolve(deadline)
        *others, last = sorted(addresses, key=lambda each: self._unreachable.get(each, 0))
        for address in others:
            with contextlib.suppress(OSError):
                return await self._connect_to(address, remaining(deadline) / 2)
        return await self._connect_to(last, remaining(deadline))

    async def _connect_to(self, address: _Address, seconds: float) -> socket.socket:
        connection = socket.socket(address.family)
        try:
            connection.setblocking(False)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if (code := connection.connect_ex(address.sockaddr)) == errno.EINPROGRESS:
                deadline = time.monotonic() + min(_CONNECT_SECONDS, seconds)
                await upstream.ready(connection, deadline, to_write=True)
                code = connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
            if code:
                raise OSError(code, os.strerror(code))
        except BaseException as error:
            connection.close()
            if isinstance(error, OSError):
                self._unreachable[address] = time.monotonic()
            raise
        return connection

    async def _resolve(self, deadline: float) -> list[_Address]:
        now = time.monotonic()
        if not self._resolving and now - self._ended > _FRESH_SECONDS:
            self._start_lookup()
        until = min(deadline, self._began + _RESOLVE_WAIT_SECONDS) if self._addresses else deadline
        if self._resolving and until > now:
            await asyncio.wait([self._resolving], timeout=until - now)
        if not self._addresses:
            reason = "no answer in time" if self._resolving else self._error
            raise OSError(f"cannot resolve the name: {reason}")
        return self._addresses

    def _start_lookup(self) -> None:
        if _is_address(self._host):
            self._finish_lookup(*self._look_up())
            return
        loop = asyncio.get_running_loop()

        def look_up() -> None:
            outcome = self._look_up()
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(self._finish_lookup, *outcome)

        try:
            threading.Thread(target=look_up, name="resolve", daemon=True).start()
            self._resolving, self._began = loop.create_future(), time.monotonic()
        except RuntimeError as error:  # The thread limit was reached, perhaps briefly.
            self._error = str(error)

    def _look_up(self) -> tuple[list[_Address], str]:
        """The addresses, and the reason if there are none. It blocks unless the host is numeric."""
        try:
            results = socket.getaddrinfo(self._host, self._port, type=socket.SOCK_STREAM)
        except Exception as error:
            return [], str(error)
        return [_Address(family, address) for family, *_, address in results], "it has no address"

    def _finish_lookup(self, found: list[_Address], problem: str) -> None:
        self._addresses, self._error = found or self._addresses, problem
        self._unreachable = {
            each: when for each, when in self._unreachable.items() if each in self._addresses
        }
        if self._resolving:
            self._resolving.set_result(None)
        self._resolving, self._ended = None, time.monotonic()


def _is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True
