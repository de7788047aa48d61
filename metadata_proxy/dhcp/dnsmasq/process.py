"""One daemon that need not be our child. It is held by a pidfd, so a reused pid cannot fool us."""

import contextlib
import os
import select
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from metadata_proxy import kernel
from metadata_proxy.privileged import daemons

START_SECONDS = 30
_STOP_SECONDS = 3


class Watch:
    """Tells at once of each daemon that ends."""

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
class Identity:
    """`mark` is the argument by which this daemon differs from all others."""

    network_id: str
    namespace: str
    program: str
    mark: str
    pid_file: Path
    tag: str


def _has_ended(pidfd: int, seconds: float = 0) -> bool:
    poll = select.poll()
    poll.register(pidfd, select.POLLIN)
    return bool(poll.poll(seconds * 1000))


class Process:
    def __init__(self, identity: Identity, kill_scripts: str, watch: Watch) -> None:
        self._who, self._kill_scripts, self._watch = identity, kill_scripts, watch
        self.mark = identity.mark
        self.pid: int | None = None
        self.arguments: Sequence[str] = ()
        self._pidfd: int | None = None

    def runs(self) -> bool:
        return self._pidfd is not None and not _has_ended(self._pidfd)

    def find(self) -> bool:
        """Take hold of the process that the pid file names, if it is the right one."""
        who = self._who
        self._let_go()
        try:
            pid = int(who.pid_file.read_text())
            pidfd = kernel.open_process(pid)
        except (OSError, ValueError, OverflowError):
            return False
        self._pidfd = pidfd
        self._watch.add(pidfd, who.network_id)
        words = daemons.inspect(pid, who.namespace, who.program, who.mark)
        if words is None:
            self._let_go()
            return False
        self.pid, self.arguments = pid, [word for word in words if word]
        return self.runs()

    def _let_go(self) -> None:
        if self._pidfd is not None:
            self._watch.remove(self._pidfd)
            os.close(self._pidfd)
        self.pid = self._pidfd = None

    def start(self, arguments: Sequence[str]) -> None:
        """Returns once the process can be found."""
        who = self._who
        who.pid_file.unlink(missing_ok=True)
        daemons.start(who.namespace, who.program, arguments, who.tag)
        deadline, pause = time.monotonic() + START_SECONDS, 0.002
        while not self.find():
            if time.monotonic() > deadline:
                raise OSError(f"{who.program} wrote no {who.pid_file}; see its log in syslog")
            time.sleep(pause := min(0.1, 2 * pause))

    def signal(self, number: int) -> None:
        if self.pid:
            daemons.send(self.pid, self._who.program, self.mark, int(number), self._kill_scripts)

    def stop(self) -> None:
        """Returns once it has exited, and so has any stray twin or unfinished start."""
        who = self._who
        self._let_go()
        while pids := daemons.search(who.program, who.mark):
            for pid in pids:
                end(pid, who.program, who.mark, self._kill_scripts)
        who.pid_file.unlink(missing_ok=True)


def end(pid: int, program: str, mark: str, kill_scripts: str) -> None:
    with contextlib.suppress(ProcessLookupError), _pidfd_of(pid) as pidfd:
        failure = ""
        for number in signal.SIGTERM, signal.SIGKILL:
            try:
                daemons.send(pid, program, mark, int(number), kill_scripts)
            except OSError as error:  # Some kill scripts know only one of the two.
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
