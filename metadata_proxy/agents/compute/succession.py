"""How a compute worker gets the service namespace, and later passes it on.

The worker inherits the namespace, its sockets and its rules if it can tell what every redirect ID
in them stands for. Otherwise it creates a new namespace, and the requests in the old one are lost.
"""

import contextlib
import logging
import socket
import threading
import time
from collections.abc import Callable, Mapping

from metadata_proxy.agents.compute import handover_state, taps
from metadata_proxy.agents.compute.handover_state import HandoverState
from metadata_proxy.agents.compute.taps import Tap
from metadata_proxy.agents.worker_locks import WorkerLocks
from metadata_proxy.privileged import nft_rules, service_namespace, socket_passing
from metadata_proxy.runtime import handover
from metadata_proxy.runtime.handover import Handover

LOG = logging.getLogger(__name__)

_STALLED_SECONDS = 5
_OWNERSHIP_SECONDS = 2


def open_service_sockets() -> dict[str, socket.socket]:
    """Have the privileged helper create the service namespace, and receive its sockets by name."""
    received = socket_passing.receive(service_namespace.create)
    return dict(zip(service_namespace.SOCKETS, received, strict=False))


def _device_indexes() -> dict[str, int]:
    return {name: socket.if_nametoindex(name) for name in (nft_rules.FRAMES, nft_rules.STACK)}


class Succession:
    """`is_owner` is set while this worker alone may change the rules, the pins and guests.json."""

    def __init__(self, protocol: Handover, locks: WorkerLocks) -> None:
        self._handover, self._locks = protocol, locks
        self.is_owner = threading.Event()
        self.has_owned = threading.Event()
        self._waiting_since = time.monotonic()
        self.sockets: dict[str, socket.socket] = {}
        self.devices: dict[str, int] = {}

    def inherit(self, read_pins: Callable[[], Mapping[Tap, str]]) -> HandoverState | None:
        """Return the previous worker's state, while that worker goes on serving.

        If there is no usable state, wait until that worker has stopped, and return None.
        """
        data, kept = self._handover.request(), self._handover.kept_sockets()
        if data:
            try:
                return self._adopt(handover_state.decode(data, read_pins()), kept)
            except Exception as error:  # No content of the state may keep the worker from starting.
                LOG.warning("Cannot take over the previous worker's sockets: %r", error)
        self._handover.take()
        self._become_owner(self.is_owner.set)
        self._handover.discard(kept.values())
        for each in kept.values():
            # This resets the waiting connections, while the old rules can still tell their guests.
            with each, contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
        return None

    def _adopt(self, state: HandoverState, kept: Mapping[int, socket.socket]) -> HandoverState:
        if state.epoch != taps.epoch() or state.devices != _device_indexes():
            raise ValueError("their devices have been replaced")
        if handover_state.is_running_out(state.table.last_redirect_id):
            raise ValueError("their private addresses are running out")
        if not kept.keys() >= {*state.sockets.values()}:
            raise ValueError("some of them have been closed")
        self.sockets = {name: kept[inode] for name, inode in state.sockets.items()}
        self.devices = dict(state.devices)
        return state

    def open_sockets(self) -> None:
        """Commit to the inherited sockets, or create the namespace if there are none."""
        self._waiting_since = time.monotonic()
        if self.sockets:
            self._handover.take()
        else:
            self.sockets, self.devices = open_service_sockets(), _device_indexes()
            self._handover.keep(self.sockets.values())

    def sockets_of(self, kind: str) -> list[socket.socket]:
        """The IPv4 and IPv6 sockets of one kind: dns-udp, dns-tcp or http."""
        return [each for name, each in self.sockets.items() if name.startswith(kind)]

    def inodes(self) -> dict[str, int]:
        return {name: handover.inode(each.fileno()) for name, each in self.sockets.items()}

    def _become_owner(self, thaw: Callable[[], None]) -> None:
        self._handover.become_owner()
        self._locks.acquire()
        thaw()
        self.has_owned.set()

    def run(
        self, freeze: Callable[[], bytes], thaw: Callable[[], None], retire: Callable[[], None]
    ) -> None:
        """Own the namespace until a successor takes it. `retire` must stop every reader."""
        if not self.has_owned.is_set():
            self._become_owner(thaw)
        self._handover.wait_until_replaced(freeze, thaw)
        self._handover.stopped_accepting.wait()
        retire()
        self._locks.release()
        self._handover.release()

    def wait_for_ownership(self) -> bool:
        """Whether the namespace is this worker's to remove. A new worker may have to wait."""
        return self.has_owned.wait(_OWNERSHIP_SECONDS) and not self.is_replaced

    def refuse_successors(self) -> bool:
        """Returns whether no other worker has or will get these sockets."""
        return self.has_owned.is_set() and self._handover.refuse_successors()

    def pause(self) -> None:
        self._waiting_since = time.monotonic()
        self.is_owner.clear()

    def problem(self) -> str | None:
        """Report a hand-over that has stalled, since new guests get no rules meanwhile."""
        if self.is_owner.is_set() or time.monotonic() < self._waiting_since + _STALLED_SECONDS:
            return None
        return "new guests wait for a hand-over between two workers, which has stalled"

    def leave_state(self, freeze: Callable[[], bytes]) -> None:
        if self.has_owned.is_set():
            self._handover.leave_state(freeze)

    @property
    def is_replaced(self) -> bool:
        return self._handover.is_replaced
