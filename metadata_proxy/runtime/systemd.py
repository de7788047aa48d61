"""systemd's protocols for a service: sd_notify(3) and sd_listen_fds(3)."""

import collections
import os
import socket
import time
from collections.abc import Sequence

from gunicorn.systemd import SD_LISTEN_FDS_START, listen_fds

from metadata_proxy.runtime import handover

# systemd's timeout runs from the last ping, so rare pings would leave less of it for a stall.
_PING_SECONDS = 0.4
_STORE_SECONDS = 2

# The start of every name that we give to descriptors in the file descriptor store.
STORE_PREFIX = "handover-"


def inherited_descriptors() -> tuple[list[socket.socket], dict[str, list[int]]]:
    """Return a socket unit's listeners, and the contents of the file descriptor store by name.

    The DHCP unit unsets LISTEN_PID, so that after a roll back an earlier release ignores the store.
    """
    if "LISTEN_FDNAMES" in os.environ:
        os.environ.setdefault("LISTEN_PID", str(os.getpid()))
    count, names = listen_fds(), os.environ.pop("LISTEN_FDNAMES", "").split(":")
    listeners, stored = [], collections.defaultdict(list)
    for descriptor, name in enumerate([*names, *[""] * count][:count], SD_LISTEN_FDS_START):
        os.set_inheritable(descriptor, False)
        if name.startswith(STORE_PREFIX):
            stored[name].append(descriptor)
        else:
            listeners.append(socket.socket(fileno=descriptor))
    return listeners, dict(stored)


class SystemdNotifier:
    """Sends notifications. It unsets NOTIFY_SOCKET, so that child processes cannot send any."""

    def __init__(self) -> None:
        address = os.environ.pop("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self._watchdog_seconds = int(os.environ.pop("WATCHDOG_USEC", 0)) / 1e6
        os.environ.pop("WATCHDOG_PID", None)
        self._next_ping = 0.0
        self._unsent: collections.deque[bytes] = collections.deque(maxlen=64)

    def send(self, *lines: str) -> None:
        if self._address:
            self._unsent.append("\n".join(lines).encode(errors="backslashreplace"))
            self.flush()

    def flush(self) -> None:
        """Send what is queued. If systemd's socket is full, keep the rest for the next call."""
        while self._unsent:
            try:
                with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
                    sender.sendto(self._unsent[0], socket.MSG_DONTWAIT, self._address)
            except BlockingIOError:
                return
            except OSError:
                pass  # Nobody listens.
            self._unsent.popleft()

    @property
    def is_supervised(self) -> bool:
        return bool(self._address)

    def store(self, name: str, descriptors: Sequence[int]) -> None:
        """Put descriptors in the file descriptor store. This waits briefly, and raises OSError."""
        self.flush()
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            sender.settimeout(_STORE_SECONDS)
            sender.connect(self._address)
            for batch in handover.batches(descriptors):
                # Without FDPOLL=0, systemd would close a socket that has an error pending.
                handover.send(sender, f"FDSTORE=1\nFDNAME={name}\nFDPOLL=0".encode(), batch)

    def remove_from_store(self, name: str) -> None:
        self.send("FDSTOREREMOVE=1", f"FDNAME={name}")

    def reloading(self) -> None:
        self.send("RELOADING=1", f"MONOTONIC_USEC={time.monotonic_ns() // 1000}")

    def ping_watchdog(self) -> None:
        self.flush()
        if self._watchdog_seconds and time.monotonic() >= self._next_ping and not self._unsent:
            self._next_ping = time.monotonic() + min(_PING_SECONDS, self._watchdog_seconds / 4)
            self.send("WATCHDOG=1")
