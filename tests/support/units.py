"""The unit files, and the part of a service manager that runs their commands."""

import contextlib
import shlex
import socket
import subprocess
from collections import defaultdict
from pathlib import Path

from tests.support import wait
from tests.support.agent import COMMAND, Agent

ETC = Path(__file__).parents[2] / "etc"
MASTER_UNIT = "metadata-proxy.service"
REPORTER_UNIT = "metadata-proxy-reporter.service"
SOCKET_UNIT = "metadata-proxy.socket"
OVN_UNIT = "metadata-proxy-ovn.service"
CALICO_UNIT = "metadata-proxy-calico.service"
DROP_IN = "external-reporter.conf"


def text(name):
    """The file, with its commands in the installation under test."""
    original = (ETC / "systemd" / name).read_text()
    return original.replace("/opt/metadata-proxy/bin", str(COMMAND.parent))


def settings(*names):
    """Each key's words, from a unit and its drop-ins."""
    found = defaultdict(list)
    for line in "\n".join(map(text, names)).replace("\\\n", " ").splitlines():
        if line[:1].isalpha():
            key, _, value = line.partition("=")
            found[key] += shlex.split(value)
    return dict(found)


def stop_post(name):
    """The unit's ExecStopPost, as systemd would run it."""
    return [word.removeprefix("-+").replace("%n", name) for word in settings(name)["ExecStopPost"]]


def enabled_by_presets(root):
    """The units below this folder that systemd would enable at a first boot."""
    assert list(root.rglob(MASTER_UNIT))
    subprocess.run(["systemctl", "--root", root, "preset-all"], check=True)
    return sorted(each.name for each in root.glob("etc/systemd/system/*.wants/*"))


def start(site, *names, prefix=()):
    """Run a unit's ExecStart, with CONFIG naming the site's file."""
    unit = settings(*names)
    variables = dict(pair.split("=", 1) for pair in unit["Environment"])
    variables["CONFIG"] = f"--config-file {site.config}"
    command, *argv = (
        part
        for word in unit["ExecStart"]
        for part in (variables.get(word.strip("${}"), "").split() if word[0] == "$" else [word])
    )
    prefix = [*prefix, "env", *(each for each in unit["Environment"] if each.startswith("OS_"))]
    return site.enter_context(Agent(*argv, command=command, prefix=prefix))


class Inbox(contextlib.AbstractContextManager):
    """A datagram socket that keeps what it is sent. A name starting with @ is abstract."""

    def __init__(self, name):
        self.name = str(name)
        self._received = []
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.bind("\0" + self.name[1:] if self.name[0] == "@" else self.name)
        self._socket.setblocking(False)

    def __exit__(self, *_):
        self._socket.close()

    def datagrams(self):
        with contextlib.suppress(BlockingIOError):
            while True:
                self._received.append(self._socket.recv(2**18))
        return self._received


class Notifications(Inbox):
    WATCHDOG_SECONDS = 1

    @property
    def prefix(self):
        return ["env", f"NOTIFY_SOCKET={self.name}", f"WATCHDOG_USEC={self.WATCHDOG_SECONDS}000000"]

    def lines(self):
        return [line for each in self.datagrams() for line in each.decode().split("\n")]

    def states(self):
        return [n for n in self.lines() if n in ("READY=1", "RELOADING=1", "STOPPING=1")]

    def pats(self):
        return self.lines().count("WATCHDOG=1")

    def status(self):
        return next((n[7:] for n in reversed(self.lines()) if n.startswith("STATUS=")), "")

    def wait_ready(self, times=1):
        wait.until(lambda: self.states().count("READY=1") >= times, 90, "READY=1", interval=0.002)

    def wait_pat(self):
        before = self.pats()
        wait.until(lambda: self.pats() > before, what="WATCHDOG=1")
