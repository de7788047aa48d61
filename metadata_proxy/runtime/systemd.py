"""systemd's protocols for a service: sd_notify(3) and sd_listen_fds(3)."""

import collections
import os
import socket
import time

from gunicorn.systemd import SD_LISTEN_FDS_START, listen_fds

# systemd's timeout runs from the last ping, so rare pings would leave less of it for a stall.
_PING_SECONDS = 0.4


def inherited_listeners() -> list[socket.socket]:
    first = SD_LISTEN_FDS_START
    listeners = [socket.socket(fileno=number) for number in range(first, first + listen_fds())]
    for listener in listeners:
        listener.set_inheritable(False)
    return listeners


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

    def reloading(self) -> None:
        self.send("RELOADING=1", f"MONOTONIC_USEC={time.monotonic_ns() // 1000}")

    def ping_watchdog(self) -> None:
        self.flush()
        if self._watchdog_seconds and time.monotonic() >= self._next_ping and not self._unsent:
            self._next_ping = time.monotonic() + min(_PING_SECONDS, self._watchdog_seconds / 4)
            self.send("WATCHDOG=1")
