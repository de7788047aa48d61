"""How a worker passes its sockets and its state to the next worker, while requests wait in them.

The master keeps the sockets open, and gives every worker of the role the same in-memory state file.
The sockets are of use only together with the state that says what their waiting requests mean. The
file is empty while a worker may change that state, so a worker that crashes leaves none.

1. The successor locks one byte of the file, to ask for the state.
2. The owner stops changing its state, and writes it into the file. It goes on serving.
3. The successor loads the state, empties the file, and starts to serve. If it dies before it has
   emptied the file, the owner empties it and carries on.
4. The owner stops reading the sockets, and unlocks another byte, which the successor then locks.

A worker that exits with no successor in sight does step 2 alone. The locks are POSIX record locks:
they do not pass through a fork, and they end with their process.
"""

import array
import fcntl
import json
import os
import socket
import struct
import threading
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

# Linux passes at most 253 descriptors in one message.
SOCKETS_AT_ONCE = 250
MESSAGE_BYTES = 2**14

# The state's length comes first in the file but is written last, so a partial state counts as none.
_LENGTH = struct.Struct("!Q")
_SUCCESSOR_BYTE, _OWNER_BYTE = 0, 1
_CLOSING_THREADS = 64
_IDLE_SECONDS, _BUSY_SECONDS = 0.1, 0.01


class Dismissed(Exception):
    """The master has dismissed this worker before it took over."""


def inode(descriptor: int) -> int:
    """Identify a socket. The number is the same in every process that holds the socket."""
    return os.fstat(descriptor).st_ino


def has_state(state_file: int) -> bool:
    return any(os.pread(state_file, _LENGTH.size, 0))


def batches(items: Sequence[int]) -> list[Sequence[int]]:
    return [items[at : at + SOCKETS_AT_ONCE] for at in range(0, len(items), SOCKETS_AT_ONCE)]


def send(channel: socket.socket, message: bytes, descriptors: Sequence[int] = ()) -> None:
    rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors)
    channel.sendmsg([message], [rights] if descriptors else [])


def receive(channel: socket.socket) -> tuple[bytes, list[int]]:
    """Unlike socket.recv_fds, this keeps the descriptors from programs that the caller executes."""
    found = array.array("i")
    space = socket.CMSG_LEN(SOCKETS_AT_ONCE * found.itemsize)
    message, ancillary, _, _ = channel.recvmsg(MESSAGE_BYTES, space, socket.MSG_CMSG_CLOEXEC)
    for _, _, data in ancillary:
        found.frombytes(data)
    return message, found.tolist()


class Handover:
    """One worker's side of the protocol. `channel` leads to the master.

    The worker's main loop leaves once `is_replaced` is true, and then sets `stopped_accepting`.
    """

    def __init__(
        self, channel: socket.socket, state_file: int, is_dismissed: Callable[[], bool]
    ) -> None:
        self._channel, self._file, self._is_dismissed = channel, state_file, is_dismissed
        self._offer_lock, self._has_offered = threading.Lock(), False
        self._is_exiting = self._refuses = self.is_replaced = False
        self.stopped_accepting = threading.Event()

    def close(self) -> None:
        """Call this in a process that the worker forks."""
        self._channel.close()
        os.close(self._file)

    def keep(self, sockets: Iterable[socket.socket]) -> None:
        """Have the master keep these sockets open."""
        for batch in batches([each.fileno() for each in sockets]):
            send(self._channel, b"keep", batch)

    def discard(self, sockets: Iterable[socket.socket]) -> None:
        """Have the master close its copies of these sockets."""
        for batch in batches([inode(each.fileno()) for each in sockets]):
            send(self._channel, b"discard " + json.dumps(batch).encode())

    def close_for_good(self, sockets: Collection[socket.socket]) -> None:
        """Close sockets here and in the master, however many they are.

        The last close of a packet socket waits for the kernel for 10 ms or more. So the master
        closes first, and the waits here overlap.
        """
        self.discard(sockets)
        for each in self.kept_sockets().values():  # The reply shows that the master has done so.
            each.close()
        with ThreadPoolExecutor(_CLOSING_THREADS, "close") as pool:
            pool.map(socket.socket.close, sockets)

    def kept_sockets(self) -> dict[int, socket.socket]:
        """Fetch copies of the sockets that the master keeps, by inode."""
        ours, masters = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with masters:
            send(self._channel, b"send", [masters.fileno()])
        found: dict[int, socket.socket] = {}
        with ours:
            while batch := receive(ours)[1]:
                found |= {inode(each): socket.socket(fileno=each) for each in batch}
        return found

    def request(self) -> bytes:
        """Wait for the previous worker's state. It is empty if that worker has left none."""
        while not self._try_lock(_SUCCESSOR_BYTE):
            self._pause()
        while not (has_state(self._file) or self._try_lock(_OWNER_BYTE)):
            self._pause()
        if not has_state(self._file):
            return b""
        (length,) = _LENGTH.unpack(os.pread(self._file, _LENGTH.size, 0))
        return os.pread(self._file, length, _LENGTH.size)

    def _pause(self) -> None:
        if self._is_dismissed():
            raise Dismissed
        time.sleep(_BUSY_SECONDS)

    def take(self) -> None:
        """Commit to replacing the previous worker. Call it before reading from any socket."""
        # With no previous worker left, only this one can clean up if the agent is stopping.
        if self._is_dismissed() and not self._try_lock(_OWNER_BYTE):
            raise Dismissed
        os.ftruncate(self._file, 0)

    def become_owner(self) -> None:
        """Wait until the previous worker has stopped reading from the sockets, or has ended."""
        fcntl.lockf(self._file, fcntl.LOCK_EX, 1, _OWNER_BYTE)
        self._unlock(_SUCCESSOR_BYTE)

    def wait_until_replaced(self, freeze: Callable[[], bytes], thaw: Callable[[], None]) -> None:
        """Offer the state to each successor, until one takes it.

        `freeze` returns the state, which must then stay true until `thaw` is called.
        """
        while not self.is_replaced:
            time.sleep(_BUSY_SECONDS if self._has_offered else _IDLE_SECONDS)
            with self._offer_lock:
                is_wanted = not self._try_lock(_SUCCESSOR_BYTE)
                if self._has_offered and not has_state(self._file):
                    self.is_replaced = True
                elif is_wanted:
                    self._offer(freeze)
                elif self._has_offered and not self._is_exiting:
                    os.ftruncate(self._file, 0)
                    self._has_offered = False
                    thaw()
                self._unlock(_SUCCESSOR_BYTE)

    def leave_state(self, freeze: Callable[[], bytes]) -> None:
        """Leave the state for a worker that may start after this one has exited."""
        with self._offer_lock:
            self._is_exiting = True
            self._offer(freeze)

    def refuse_successors(self) -> bool:
        """Offer the state to nobody from now on. Returns False if it is on offer already."""
        with self._offer_lock:
            self._refuses = not self._has_offered
            return self._refuses

    def _offer(self, freeze: Callable[[], bytes]) -> None:
        if not (self._has_offered or self._refuses):
            state = freeze()
            if os.pwrite(self._file, state, _LENGTH.size) != len(state):
                raise OSError("the state does not fit in its file")
            os.pwrite(self._file, _LENGTH.pack(len(state)), 0)
            self._has_offered = True

    def release(self) -> None:
        """Let the successor become the owner. Call it once nothing reads from the sockets."""
        self._unlock(_OWNER_BYTE)

    def _try_lock(self, byte: int) -> bool:
        try:
            fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def _unlock(self, byte: int) -> None:
        fcntl.lockf(self._file, fcntl.LOCK_UN, 1, byte)
