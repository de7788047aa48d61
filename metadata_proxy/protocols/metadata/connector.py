"""Connect to a host by name within a deadline, however long the name takes to resolve.

getaddrinfo has no timeout and cannot be cancelled, so it runs in a thread of its own, one call at
a time. While it is slow or failing, the last good addresses are used.
"""

import socket
import threading
import time
from typing import Any, NamedTuple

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
    """Opens TCP connections to one host and port. Thread-safe."""

    def __init__(self, host: str, port: int) -> None:
        self._host, self._port = host, port
        self._addresses: list[_Address] = []
        self._unreachable: dict[_Address, float] = {}  # With the time of the last failure.
        self._error = ""
        self._resolving = False
        self._began = self._ended = float("-inf")
        self._changed = threading.Condition()

    def connect(self, deadline: float) -> socket.socket:
        """Connect, trying addresses that failed earlier last. Raises OSError."""
        *others, last = sorted(self._resolve(deadline), key=lambda a: self._unreachable.get(a, 0))
        for address in others:
            try:
                return self._connect_to(address, remaining(deadline) / 2)
            except OSError:
                continue
        return self._connect_to(last, remaining(deadline))

    def _connect_to(self, address: _Address, seconds: float) -> socket.socket:
        connection = socket.socket(address.family)
        try:
            connection.settimeout(min(_CONNECT_SECONDS, seconds))
            connection.connect(address.sockaddr)
        except OSError:
            connection.close()
            with self._changed:
                self._unreachable[address] = time.monotonic()
            raise
        return connection

    def _resolve(self, deadline: float) -> list[_Address]:
        with self._changed:
            now = time.monotonic()
            if not self._resolving and now - self._ended > _FRESH_SECONDS:
                try:
                    threading.Thread(target=self._look_up, name="resolve", daemon=True).start()
                    self._resolving, self._began = True, now
                except RuntimeError as error:  # The thread limit was reached, perhaps briefly.
                    self._error = str(error)
            until = (
                min(deadline, self._began + _RESOLVE_WAIT_SECONDS) if self._addresses else deadline
            )
            in_time = self._changed.wait_for(lambda: not self._resolving, until - now)
            if not self._addresses:
                reason = self._error if in_time else "no answer in time"
                raise OSError(f"cannot resolve the name: {reason}")
            return self._addresses

    def _look_up(self) -> None:
        found, problem = [], "it has no address"
        try:
            results = socket.getaddrinfo(self._host, self._port, type=socket.SOCK_STREAM)
            found = [_Address(family, sockaddr) for family, *_, sockaddr in results]
        except (OSError, ValueError) as error:
            problem = str(error)
        finally:
            with self._changed:
                self._addresses, self._error = found or self._addresses, problem
                self._unreachable = {
                    each: when
                    for each, when in self._unreachable.items()
                    if each in self._addresses
                }
                self._resolving, self._ended = False, time.monotonic()
                self._changed.notify_all()
