"""The sockets that the master keeps open from one worker to the next, and across a restart.

The master neither reads them nor knows what they are for. `runtime.handover` is the workers' side.
"""

import contextlib
import json
import os
import socket
import stat
from collections.abc import Callable, Collection, Mapping, Sequence

from metadata_proxy.agents.worker_spec import AlreadyInUse
from metadata_proxy.runtime import handover, kernel, systemd
from metadata_proxy.runtime.handover import Handover

# The limit for one role. FileDescriptorStoreMax in the systemd unit must be higher.
MAX_SOCKETS = 16_000

_MESSAGES_AT_ONCE = 256
_FEW_PACKET_SOCKETS = 16


def store_name(key: str) -> str:
    """A role's name in systemd's file descriptor store. 1 is the version of this protocol."""
    return f"{systemd.STORE_PREFIX}1-{key}"


def for_roles(keys: Collection[str], stored: Mapping[str, list[int]]) -> dict[str, "KeptSockets"]:
    """Give each role what the previous master stored for it, or raise if a role has gone."""
    ours = {store_name(key): key for key in keys}
    for name in stored.keys() - ours.keys():
        for descriptor in stored[name]:
            os.close(descriptor)
        if name.split("-", 2)[-1] not in keys:
            raise AlreadyInUse(
                f"the previous run left its sockets and rules for {name}, which this config does "
                "not use; exiting, so that the systemd unit removes the rules and starts again"
            )
    return {key: KeptSockets(stored.get(name, ())) for name, key in ours.items()}


def _is_packet_socket(descriptor: int) -> bool:
    with contextlib.suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as copy:
        return copy.family == socket.AF_PACKET
    return False


class KeptSockets:
    """One role's sockets and state file. `stored` is what an earlier master left with systemd."""

    def __init__(self, stored: Sequence[int] = ()) -> None:
        self._sockets: dict[int, int] = {}
        files = [each for each in stored if stat.S_ISREG(os.fstat(each).st_mode)]
        self._state_file = files[0] if files else kernel.memory_file("handover")
        self._keep([each for each in stored if each != self._state_file])
        self._masters_end, self._workers_end = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._masters_end.setblocking(False)

    def in_worker(self, is_dismissed: Callable[[], bool]) -> Handover:
        """Call this in a worker of the role, after the fork."""
        self._masters_end.close()
        self._close_sockets()
        return Handover(self._workers_end, self._state_file, is_dismissed)

    def close(self) -> None:
        """Call this in every other child, after the fork."""
        self.in_worker(bool).close()

    def answer_workers(self) -> None:
        """Carry out the workers' requests, without waiting."""
        for _ in range(_MESSAGES_AT_ONCE):
            try:
                message, descriptors = handover.receive(self._masters_end)
            except BlockingIOError:
                return
            verb, _space, argument = message.partition(b" ")
            if verb == b"keep":
                self._keep(descriptors)
                continue
            # A worker that misses a socket starts afresh, so a failed request needs no reply.
            with contextlib.suppress(OSError, ValueError, TypeError, RecursionError):
                if verb == b"discard":
                    for inode in self._sockets.keys() & json.loads(argument):
                        os.close(self._sockets.pop(inode))
                elif verb == b"send" and descriptors:
                    self._send(descriptors[0])
            for descriptor in descriptors:
                os.close(descriptor)

    def _keep(self, descriptors: Sequence[int]) -> None:
        for descriptor in descriptors:
            inode = handover.inode(descriptor)
            if inode in self._sockets or len(self._sockets) >= MAX_SOCKETS:
                os.close(descriptor)
            else:
                self._sockets[inode] = descriptor

    def _send(self, descriptor: int) -> None:
        with socket.socket(fileno=os.dup(descriptor)) as worker:
            worker.setblocking(False)
            for batch in handover.batches([*self._sockets.values()]):
                handover.send(worker, b".", batch)

    def no_worker_left(self) -> None:
        """Close the sockets, unless the last worker has left its state.

        No worker can use them without the state. If they stayed open, clients would connect and
        wait for an answer that never comes.
        """
        self.answer_workers()
        if handover.has_state(self._state_file):
            return
        # Closing a packet socket takes 10 ms or more, so many are left for the next worker.
        slow = {key: each for key, each in self._sockets.items() if _is_packet_socket(each)}
        spared = slow if len(slow) > _FEW_PACKET_SOCKETS else {}
        for inode in self._sockets.keys() - spared.keys():
            os.close(self._sockets.pop(inode))

    def _close_sockets(self) -> None:
        while self._sockets:
            os.close(self._sockets.popitem()[1])

    def for_next_master(self) -> list[int]:
        """The descriptors to store with systemd. There are none if no worker has left its state."""
        has_state = handover.has_state(self._state_file)
        return [self._state_file, *self._sockets.values()] if has_state else []
