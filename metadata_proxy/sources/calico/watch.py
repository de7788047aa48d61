"""Follow the changes to the keys under one prefix.

etcd can end a watch without closing its stream, and a frozen or restored server sends nothing at
all. So a watch only speeds things up, and the source also compares its keys from time to time.
"""

import collections
import contextlib
import http.client
import json
import socket
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from metadata_proxy.runtime.upstream_health import Unavailable
from metadata_proxy.sources.calico import client
from metadata_proxy.sources.calico.client import FAULTS, EtcdClient, KeyValue, Server, Session


class Change(NamedTuple):
    entry: KeyValue
    is_deleted: bool


class Watch:
    """A thread reads the stream, and calls `wake` after each change and at the stream's end."""

    def __init__(
        self,
        etcd: EtcdClient,
        server: Server,
        prefix: str,
        after_revision: int,
        seconds: float,
        wake: Callable[[], None],
    ) -> None:
        """Raises Unavailable."""
        self._etcd, self.server, self._wake = etcd, server, wake
        self._changes: collections.deque[Change] = collections.deque()
        self._fault: Exception | None = None
        request = {**client.prefix_range(prefix), "start_revision": after_revision + 1}
        try:
            with contextlib.ExitStack() as undo:
                session = Session(etcd, server, seconds, time.monotonic() + seconds)
                undo.callback(session.close)
                stream = session.post("/v3/watch", {"create_request": request}, etcd.token)
                undo.enter_context(stream)
                self._read_line(stream)
                session.socket.settimeout(None)
                self._socket, self._opened = session.socket, undo.pop_all()
        except FAULTS as error:
            raise self._ended(error) from None
        self._thread = threading.Thread(None, self._run, "etcd watch", [stream], daemon=True)
        self._thread.start()

    def _ended(self, error: Exception) -> Unavailable:
        self._etcd.note_failure(self.server)
        return Unavailable("etcd", f"{self.server}: {client.describe(error)}")

    def _run(self, stream: http.client.HTTPResponse) -> None:
        try:
            while True:
                self._read_line(stream)
        except FAULTS as error:
            self._fault = error
            self._wake()

    def _read_line(self, stream: http.client.HTTPResponse) -> None:
        try:
            line = stream.readline(client.MAX_REPLY_BYTES)
        except http.client.IncompleteRead:
            line = b""
        if not line or "error" in (message := json.loads(line)):
            raise OSError("it has ended the watch")
        if (result := message["result"]).get("canceled"):
            reason = "compacted" if "compact_revision" in result else result.get("cancel_reason")
            raise OSError(f"it has cancelled the watch: {reason!r:.200}")
        for event in result.get("events", ()):
            self._changes.append(Change(KeyValue.parse(event["kv"]), event.get("type") == "DELETE"))
        self._wake()

    def take(self) -> Iterator[Change]:
        """Yield the changes since the last call. Raises Unavailable if the watch has ended."""
        while self._changes:
            yield self._changes.popleft()
        if self._fault:
            raise self._ended(self._fault)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        self._opened.close()
