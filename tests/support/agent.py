"""The `metadata-proxy` command, seen only as an operator sees it: processes and output."""

import contextlib
import os
import resource
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from tests.support import wait

COMMAND = Path(sys.executable).with_name("metadata-proxy")

MASTER = "metadata-proxy: master"
WORKER = "metadata-proxy: metadata worker"
HEALTH = "metadata-proxy: health"
LOG_WRITER = "metadata-proxy: log writer"
DHCP_WORKER = "metadata-proxy: dhcp worker"
HELPER = "metadata-proxy: privileged helper"
REPORTER = "metadata-proxy-reporter ("


def running(process):
    """Whether the process still exists and is not a zombie."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def title(process):
    """What `ps` shows; empty once the process has ended."""
    try:
        return " ".join(process.cmdline()).strip()
    except psutil.NoSuchProcess:
        return ""


@contextlib.contextmanager
def out_of_descriptors(process):
    """Let the process open nothing more. What it has open keeps working."""
    limits = resource.prlimit(process.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(process.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    try:
        yield
    finally:
        resource.prlimit(process.pid, resource.RLIMIT_NOFILE, limits)


class Agent:
    """A master started in a session of its own. As a context manager it leaves nothing behind.

    `prefix` goes before the command, for example `ip netns exec NAME`, and must exec it.
    """

    def __init__(self, *argv, prefix=(), command=COMMAND, **popen):
        self._output = tempfile.NamedTemporaryFile("a", prefix="agent-")  # noqa: SIM115
        self._final_output = None
        self.popen = subprocess.Popen(
            [*prefix, command, *map(str, argv)],
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            **popen,
        )
        self.pid = self.popen.pid
        self.master = psutil.Process(self.pid)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    @property
    def output(self):
        """Everything written to stdout and stderr so far."""
        if self._final_output is not None:
            return self._final_output
        return Path(self._output.name).read_text(errors="replace")

    def children(self, role=""):
        """The master's live children whose title starts with `role`, oldest pid first."""
        assert self.popen.poll() is None, f"the master exited:\n{self.output}"
        found = [c for c in self.master.children() if running(c) and title(c).startswith(role)]
        return sorted(found, key=lambda child: child.pid)

    def child(self, role, other_than=(), timeout=30):
        """Wait for a child in `role` that is not one of the processes in `other_than`."""
        return wait.until(
            lambda: next((c for c in self.children(role) if c not in other_than), None),
            timeout,
            f"a child titled {role!r}",
        )

    def session(self):
        """Every live process of the master's session, orphans included."""
        members = []
        for pid in psutil.pids():
            with contextlib.suppress(ProcessLookupError, psutil.NoSuchProcess):
                if os.getsid(pid) == self.pid:
                    members.append(psutil.Process(pid))
        return [member for member in members if running(member)]

    def signal(self, number):
        self.popen.send_signal(number)

    def stop(self, timeout=15):
        """Send SIGTERM and return the master's exit status."""
        self.popen.terminate()
        return self.popen.wait(timeout)

    def close(self):
        """Kill whatever is left of the master's process group, and show pytest its output."""
        if self._final_output is not None:
            return
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self.popen.wait()
        wait.until(lambda: not self.session(), what="the agent's processes to end")
        self._final_output = self.output
        self._output.close()
        print(self._final_output[-20_000:])
