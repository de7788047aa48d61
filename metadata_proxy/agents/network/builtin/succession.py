"""How a built-in worker gets the previous worker's networks and sockets, and passes them on.

The successor answers guests as soon as it has the state. It talks to Neutron, and changes the node,
only once the previous worker has exited, since the two would share one queue of notifications.
"""

import contextlib
import json
import logging
import socket
import threading
from collections.abc import Callable
from typing import Any

from metadata_proxy.agents.network.builtin import network_file
from metadata_proxy.agents.network.builtin.guest_server import GuestServer
from metadata_proxy.agents.worker_locks import WorkerLocks
from metadata_proxy.runtime.handover import Handover

LOG = logging.getLogger(__name__)

# Raise this when the state's JSON, or what a kind of socket is bound to, changes incompatibly.
LAYOUT = 1

# How long a worker waits for the answers to its open DNS queries before it exits. Without a
# successor, new requests wait meanwhile. With one, changes from Neutron do.
_DRAIN_SECONDS = 2
# How long it then waits for the disk. A successor gets the state anyway, and saves it again.
_SAVE_SECONDS, _FINAL_SAVE_SECONDS = 1, 3


class NetworkSuccession:
    def __init__(self, protocol: Handover, locks: WorkerLocks, server: GuestServer) -> None:
        self._handover, self._locks, self._server = protocol, locks, server
        self._unused: list[socket.socket] = []

    def inherit(self) -> None:
        """Load what the previous worker serves. `Handover.take` then commits to replacing it."""
        data, kept = self._handover.request(), self._handover.kept_sockets()
        try:
            if data:
                self._adopt(json.loads(data), kept)
        except Exception as error:  # No content of the state may keep the worker from starting.
            LOG.warning("Cannot take over all of the previous worker's networks: %r", error)
        # Their networks are served from disk instead, once that worker has gone.
        self._unused = [*kept.values()]

    def _adopt(self, state: dict[str, Any], kept: dict[int, socket.socket]) -> None:
        if state["layout"] != LAYOUT:
            raise ValueError(f"their layout is {state['layout']}, and this release has {LAYOUT}")
        for raw in state["networks"]:
            try:
                self._server.restore(network_file.parse(raw))
            except Exception as error:  # One network must not cost the others their sockets.
                LOG.warning("Cannot take over one of the previous worker's networks: %r", error)
        for network_id, number, place, inodes in state["sockets"]:
            if served := self._server.networks.get(network_id):
                found = {kind: kept.pop(inode) for kind, inode in inodes.items() if inode in kept}
                self._server.sockets.add((network_id, number), (*place,), found, are_kept=True)
                served.place = place[0]

    def run(self, on_owned: Callable[[], None]) -> None:
        """The thread that waits for the previous worker to exit, and then for a successor."""
        self._handover.become_owner()
        self._locks.acquire()
        for each in self._unused:
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)  # This frees a listener's port at once.
        # The loop's system calls would each wait for the GIL behind the sync's threads.
        self._server.is_reading.wait()
        on_owned()
        if self._unused:
            self._handover.close_for_good(self._unused)
        self._handover.wait_until_replaced(self._freeze, self._server.thaw)
        self._server.dns.stop_reading()

    def _freeze(self) -> bytes:
        server = self._server
        server.freeze()
        networks = ", ".join(map(server.encode, server.networks.values()))
        head = json.dumps({"layout": LAYOUT, "sockets": server.sockets.export()})
        return f'{head[:-1]}, "networks": [{networks}]}}'.encode()

    def stop(self, final: bool) -> None:
        self._server.drain(_DRAIN_SECONDS)
        # Even if the previous worker has not exited yet, the networks are now ours to pass on.
        if not final:
            self._handover.leave_state(self._freeze)
        # A disk that stalls must not hold up the exit.
        saving = threading.Thread(target=self._server.saver.save, name="save", daemon=True)
        saving.start()
        saving.join(_FINAL_SAVE_SECONDS if final else _SAVE_SECONDS)
        if final and not self._handover.is_replaced:
            self._handover.close_for_good(self._server.sockets.take_all())
