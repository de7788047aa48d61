"""A sealed machine: its own network, /run and process ids, so that it holds all that starts in it.

Open vSwitch and Neutron's agents use fixed paths and names, and leave daemons behind. When the
machine's first process ends, the kernel ends them all, even if the tests were killed.
"""

import contextlib
import os
import signal
import subprocess

import psutil

from tests.support import wait
from tests.support.compute_host import ComputeHost

# The shell reaps orphans while it waits for cat, which ends when its input is closed.
_INIT = """mount -t tmpfs none /run; mount -t sysfs none /sys; mkdir /run/netns
echo ready; cat; exit"""


class Sandbox:
    """A context manager for a /run and process ids of their own, in the Namespace `network`.

    Each daemon's output is added to NAME.log in the folder `logs`.
    """

    def __init__(self, network, logs):
        self._network, self.logs = network, logs
        self._daemons = {}

    def __enter__(self):
        self.logs.mkdir(parents=True, exist_ok=True)
        unshare = ["unshare", "--mount", "--pid", "--fork", "--mount-proc"]
        self._init = subprocess.Popen(
            [*self._network.prefix, *unshare, "bash", "-ec", _INIT],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        with contextlib.ExitStack() as undo:
            undo.callback(self._power_off)
            assert self._init.stdout.readline() == b"ready\n", "the machine did not start"
            [self.first] = psutil.Process(self._init.pid).children()
            self.entry = ["nsenter", f"--target={self.first.pid}", "--net", "--mount", "--pid"]
            # In here, the usual folder holds no Open vSwitch but the sandbox's own.
            self.entry += ["env", "--unset=OVS_RUNDIR"]
            undo.pop_all()
        return self

    def __exit__(self, *_):
        self._power_off()

    def _power_off(self):
        self._init.communicate(timeout=60)
        for daemon in self._daemons.values():
            daemon.wait(60)

    def members(self):
        """Every process in the sandbox, with `first` and those that have detached."""
        found, own = [], os.stat(f"/proc/{self.first.pid}/ns/pid")
        for pid in psutil.pids():
            with contextlib.suppress(OSError, psutil.NoSuchProcess):
                if os.path.samestat(os.stat(f"/proc/{pid}/ns/pid"), own):
                    found.append(psutil.Process(pid))
        return found

    def call(self, *argv):
        """Run a command in the sandbox, and return its output."""
        return self._network.run(*self.entry, *argv)

    def start(self, name, *argv, env=None):
        assert not self.is_running(name), f"{name} is running"
        with open(self.logs / f"{name}.log", "a") as log:
            self._daemons[name] = subprocess.Popen(
                [*self.entry, *map(str, argv)],
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def is_running(self, name):
        return name in self._daemons and self._daemons[name].poll() is None

    def stop(self, name, number=signal.SIGTERM):
        """Signal a daemon, if it runs, and wait for it to end."""
        if self.is_running(name):
            # nsenter waits for the command, and passes no signal on.
            nsenter = psutil.Process(self._daemons[name].pid)
            [daemon] = wait.until(nsenter.children, what=f"{name} to start")
            daemon.send_signal(number)
            self._daemons[name].wait(60)

    def descendants(self, name):
        """A daemon's processes, itself included."""
        return psutil.Process(self._daemons[name].pid).children(recursive=True)

    def log(self, name):
        return (self.logs / f"{name}.log").read_text(errors="replace")


class Machine(ComputeHost, Sandbox):
    """A Sandbox in a network namespace of its own. Unlike `call`, `run` enters only the network."""

    def __init__(self, logs):
        ComputeHost.__init__(self)
        Sandbox.__init__(self, self, logs)

    def __enter__(self):
        ComputeHost.__enter__(self)
        with contextlib.ExitStack() as undo:
            undo.push(self)
            Sandbox.__enter__(self)
            self._owned.callback(self._power_off)
            undo.pop_all()
        return self
