"""The thread that reads guests' frames in the service namespace and sends the replies."""

import collections
import logging
import os
import select
import socket
import time
import weakref
from collections.abc import Callable

from metadata_proxy.agents import frame_handler
from metadata_proxy.agents.compute.guest_table import GuestTable
from metadata_proxy.agents.dhcp_recording import ExchangeRecorder
from metadata_proxy.agents.frame_handler import FrameHandler
from metadata_proxy.model.errors import MalformedPacket
from metadata_proxy.model.port_source import PATIENCE_SECONDS
from metadata_proxy.monitoring import metrics
from metadata_proxy.monitoring.batch import FLUSH_SECONDS
from metadata_proxy.protocols.link import frames

LOG = logging.getLogger(__name__)

_LONGEST_FRAME = 1514
_BATCH = 256
_BUSY_MILLISECONDS, _IDLE_MILLISECONDS = 5, 500


class PacketLoop:
    """Passes each frame to its tap's handler.

    While `sync_pending` returns true, DHCP requests are deferred briefly, so that they are answered
    from fresh data. `check_port` is told of each request's port, and returns true if that starts
    such a wait. The liveness check reads `last_iteration_at`.
    """

    def __init__(
        self,
        frame_socket: socket.socket,
        guest_table: GuestTable,
        sync_pending: Callable[[], bool],
        check_port: Callable[[str], bool],
    ) -> None:
        self._socket, self._guest_table = frame_socket, guest_table
        self._sync_pending, self._check_port = sync_pending, check_port
        self._delayed: collections.deque[tuple[float, bytes]] = collections.deque()
        self._deferred: dict[bytes, bytes] = {}
        self._deferred_at = 0.0
        self._counts: collections.Counter[str] = collections.Counter()
        self.recorder, self._flush_at = ExchangeRecorder(), 0.0
        self._has_failed = False
        self._declines_logged = weakref.WeakSet[FrameHandler]()
        self.last_iteration_at = time.monotonic()
        self._is_stopping, self._wakeup = False, os.pipe()

    def stop(self) -> None:
        """Make `run` leave new frames in the socket, and return once it has answered the rest."""
        self._is_stopping = True
        os.write(self._wakeup[1], b".")

    def run(self) -> None:
        self._socket.setblocking(False)
        poll = select.poll()
        poll.register(self._socket, select.POLLIN)
        poll.register(self._wakeup[0], select.POLLIN)
        while not self._is_stopping or self._delayed or self._deferred:
            timeout = FLUSH_SECONDS * 1000 if self.recorder.events else _IDLE_MILLISECONDS
            if self._is_stopping:
                time.sleep(_BUSY_MILLISECONDS / 1000)
            elif poll.poll(_BUSY_MILLISECONDS if self._delayed or self._deferred else timeout):
                self._read()
            now = self.last_iteration_at = time.monotonic()
            while self._delayed and self._delayed[0][0] <= now:
                self.send(self._delayed.popleft()[1])
            if self._deferred and (
                now > self._deferred_at + PATIENCE_SECONDS
                or self._is_stopping
                or not self._sync_pending()
            ):
                while self._deferred:
                    self._answer(self._deferred.popitem()[1])
            if self.recorder.events and now >= self._flush_at:
                self._flush_at = now + FLUSH_SECONDS
                self.recorder.flush()
            while self._counts:
                metrics.FRAMES.add(*self._counts.popitem())

    def _read(self) -> None:
        waiting = None
        for _ in range(_BATCH):
            try:
                frame = self._socket.recv(_LONGEST_FRAME)
            except BlockingIOError:
                return
            is_dhcp = frame[12:14] == frames.IPV4 or frame[20:21] == b"\x11"
            if is_dhcp and waiting is None:
                waiting = self._sync_pending()
            if is_dhcp and (handler := self._guest_table.handlers.get(frame[:6])):
                waiting = self._check_port(handler.guest.port.id) or waiting
            if is_dhcp and waiting:
                self._deferred_at = self._deferred_at if self._deferred else time.monotonic()
                self._deferred[frame[:14]] = frame
            else:
                self._answer(frame)

    def _answer(self, frame: bytes) -> None:
        if not (handler := self._guest_table.handlers.get(frame[:6])):
            self._counts["unknown"] += 1
            return
        try:
            kind, reply = handler.respond(frame)
        except Exception as error:
            # One bad frame must not end the thread that serves all guests, or fill the log.
            if not isinstance(error, MalformedPacket) and not self._has_failed:
                self._has_failed = True
                LOG.exception("Cannot answer a frame from port %s", handler.guest.port.id)
            kind, reply = "malformed", None
        self._counts[kind] += 1
        if kind in ("dhcp4", "dhcp6"):
            self.recorder.events.append(handler.last_exchange)
        if reply and frame_handler.is_renewal(reply):
            self._delayed.append((time.monotonic() + frame_handler.RENEWAL_DELAY, reply))
        elif reply:
            self.send(reply)
        elif handler.declined_by and handler not in self._declines_logged:
            self._declines_logged.add(handler)
            LOG.warning("Port %s declines its address: another machine has it", handler.declined_by)

    def send(self, reply: bytes) -> None:
        try:  # noqa: SIM105 (contextlib.suppress is too slow for each packet)
            self._socket.send(reply)
        except OSError:
            pass  # The guest asks again.
