"""Start, adopt and stop a daemon. A pidfd tracks it, so a reused PID is not mistaken for it."""

import contextlib
import logging
import os
import select
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from metadata_proxy.agents.network.dnsmasq import programs
from metadata_proxy.privileged import daemons
from metadata_proxy.runtime import kernel

LOG = logging.getLogger(__name__)

START_SECONDS = 30
_STOP_SECONDS = 3
_START_ATTEMPTS = 3
# After this many quick exits in a row, each further start is delayed.
_MAX_QUICK_EXITS, _SHORT_LIFE_SECONDS, _PAUSE_SECONDS = 30, 5, 10


class ExitWatcher:
    """Calls `ended` with a network's ID as soon as one of its daemons exits."""

    def __init__(self, ended: Callable[[str], None]) -> None:
        self._ended = ended
        self._poll = select.epoll()
        self._networks: dict[int, str] = {}

    def add(self, pidfd: int, network_id: str) -> None:
        self._networks[pidfd] = network_id
        self._poll.register(pidfd, select.EPOLLIN | select.EPOLLONESHOT)

    def remove(self, pidfd: int) -> None:
        self._poll.unregister(pidfd)
        del self._networks[pidfd]

    def run(self) -> None:
        while True:
            for pidfd, _ in self._poll.poll():
                if network_id := self._networks.get(pidfd):
                    self._ended(network_id)


@dataclass(frozen=True)
class DaemonSpec:
    """Identifies a daemon. `cmdline_marker` is an argument that no other daemon has."""

    network_id: str
    namespace: str
    program: str
    cmdline_marker: str
    pid_file: Path
    tag: str


def _has_ended(pidfd: int, seconds: float = 0) -> bool:
    poll = select.poll()
    poll.register(pidfd, select.POLLIN)
    return bool(poll.poll(seconds * 1000))


def is_diskless(arguments: Sequence[str]) -> bool:
    """Return whether a daemon has no pid file. Its last argument is then under /proc."""
    return bool(arguments) and arguments[-1].startswith("/proc/")


class Daemon:
    """One daemon, which need not be our child.

    `should_run` is true from a start or an adoption until a stop.
    """

    def __init__(self, spec: DaemonSpec, kill_scripts: str, exit_watcher: ExitWatcher) -> None:
        self._spec, self._kill_scripts, self._exit_watcher = spec, kill_scripts, exit_watcher
        self.cmdline_marker = spec.cmdline_marker
        self.pid: int | None = None
        self.arguments: Sequence[str] = ()
        self.should_run = False
        self._pidfd: int | None = None
        self._started_at = self._ended_at = float("-inf")
        self._quick_exits = 0

    def runs(self) -> bool:
        return self._pidfd is not None and not _has_ended(self._pidfd)

    def is_superseded(self) -> bool:
        return bool(self.pid and daemons.is_superseded(self.pid, self._spec.program))

    def adopt(self, *, expected: bool) -> bool:
        """Find an earlier worker's daemon. If it is `expected` but gone, mark it for revival."""
        if not (found := self.find() or (expected and self._find_diskless())) and expected:
            spec, self.should_run = self._spec, True
            LOG.warning("Network %s: %s ended while no worker ran", spec.network_id, spec.program)
        return found

    def find(self) -> bool:
        """Attach to the process that the pid file names, if it is this daemon."""
        held = self.pid if self.runs() else None
        self._release_pidfd()
        # The process that we already track may have been unable to write a pid file.
        return self._attach(self._pid_from_file()) or self._attach(held)

    def _pid_from_file(self) -> int | None:
        try:
            return int(self._spec.pid_file.read_text())
        except (OSError, ValueError):
            return None

    def _find_diskless(self) -> bool:
        spec = self._spec
        for pid in sorted(daemons.search(spec.program, spec.cmdline_marker)):
            if self._attach(pid) and is_diskless(self.arguments):
                return True
            self._release_pidfd()
        return False

    def _attach(self, pid: int | None) -> bool:
        spec = self._spec
        if pid is None:
            return False
        try:
            self._pidfd = kernel.open_process(pid)
        except (OSError, OverflowError):
            return False
        self._exit_watcher.add(self._pidfd, spec.network_id)
        words = daemons.inspect(pid, spec.namespace, spec.program, spec.cmdline_marker)
        if words is None or not self.runs():
            self._release_pidfd()
            return False
        self.pid, self.arguments, self.should_run = pid, [word for word in words if word], True
        return True

    def _release_pidfd(self) -> None:
        if self.pid and not self.runs():
            self._record_exit(self.pid)
        if self._pidfd is not None:
            self._exit_watcher.remove(self._pidfd)
            os.close(self._pidfd)
        self.pid = self._pidfd = None

    def _record_exit(self, pid: int | None) -> None:
        spec, self._ended_at = self._spec, time.monotonic()
        was_short = self._ended_at < self._started_at + _SHORT_LIFE_SECONDS
        self._quick_exits = self._quick_exits + 1 if was_short else 0
        name = f"{spec.program} {pid}" if pid else spec.program
        LOG.warning("Network %s: %s ended unexpectedly", spec.network_id, name)

    def reset_crash_count(self) -> None:
        """Reset the crash-loop delay, when the cause of the last exit no longer applies."""
        self._release_pidfd()
        self._quick_exits = 0

    def start(self, arguments: Sequence[str]) -> None:
        """Start the daemon and wait until it can be found. Stop any earlier process first."""
        spec, self.should_run = self._spec, True
        for attempt in range(_START_ATTEMPTS):
            is_looping = self._quick_exits >= _MAX_QUICK_EXITS
            if is_looping and time.monotonic() < self._ended_at + _PAUSE_SECONDS:
                raise OSError(
                    f"{spec.program} keeps ending, so its starts are {_PAUSE_SECONDS} s apart; "
                    "see its log in syslog"
                )
            if attempt:
                self.end_all_copies()
            self._started_at = time.monotonic()
            daemons.start(spec.namespace, spec.program, arguments, spec.tag)
            if self._wait_until_started(diskless=is_diskless(arguments)):
                return
            self._record_exit(self._pid_from_file())
        raise OSError(f"{spec.program} ends as soon as it has started; see its log in syslog")

    def _wait_until_started(self, *, diskless: bool) -> bool:
        """Wait until the daemon can be found. Return False if it has already exited."""
        spec = self._spec
        deadline, pause = time.monotonic() + START_SECONDS, 0.002
        has_existed = not programs.is_wrapper(spec.program)
        find = self._find_diskless if diskless else self.find
        while not find():
            has_existed |= not diskless and self._pid_from_file() is not None
            if daemons.search(spec.program, spec.cmdline_marker):
                if has_existed and self._is_gone(self._pid_from_file()) and not diskless:
                    return False  # Only its children are left.
                has_existed = True
            elif has_existed:
                # A wrapper that adds forks of its own can hide the daemon from the search.
                return find()
            if time.monotonic() > deadline:
                raise OSError(f"{spec.program} wrote no {spec.pid_file}; see its log in syslog")
            time.sleep(pause := min(0.1, 2 * pause))
        return True

    @staticmethod
    def _is_gone(pid: int | None) -> bool:
        if not pid:
            return False
        try:
            with _pidfd_of(pid) as pidfd:
                return _has_ended(pidfd)
        except (OSError, OverflowError):
            return True

    def signal(self, number: int) -> None:
        if self.pid:
            daemons.send(
                self.pid, self._spec.program, self.cmdline_marker, int(number), self._kill_scripts
            )

    def stop(self) -> None:
        self.end_all_copies()
        self.should_run = False

    def end_all_copies(self) -> None:
        """End the daemon and any duplicate or half-started copy, and wait for them to exit."""
        spec = self._spec
        self._release_pidfd()
        while pids := daemons.search(spec.program, spec.cmdline_marker):
            for pid in pids:
                end(pid, spec.program, spec.cmdline_marker, self._kill_scripts)
        # On a read-only disk the pid file stays; `find` checks what it names.
        with contextlib.suppress(OSError):
            spec.pid_file.unlink()


def end(pid: int, program: str, cmdline_marker: str, kill_scripts: str) -> None:
    with contextlib.suppress(ProcessLookupError), _pidfd_of(pid) as pidfd:
        failure = ""
        for number in signal.SIGTERM, signal.SIGKILL:
            try:
                daemons.send(pid, program, cmdline_marker, int(number), kill_scripts)
            except OSError as error:  # Some kill scripts support only one of these signals.
                failure = f": {error}"
            if _has_ended(pidfd, _STOP_SECONDS):
                return
        raise OSError(f"{program} {pid} does not exit{failure}; check kill_scripts_path")


@contextlib.contextmanager
def _pidfd_of(pid: int) -> Iterator[int]:
    pidfd = kernel.open_process(pid)
    try:
        yield pidfd
    finally:
        os.close(pidfd)
