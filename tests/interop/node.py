"""A network node: our agent on the lab's config files, with a host name and socket of its own."""

import contextlib
import json
import signal
import tempfile
import uuid
from pathlib import Path

import psutil

from tests.lab import config, services
from tests.support import guest as guests
from tests.support import wait
from tests.support.agent import WORKER, Agent


def instance_of(answer):
    """Return the instance id in a meta_data.json reply, or the status of any other reply."""
    return json.loads(answer.body)["uuid"] if answer.status == 200 else answer.status


class Node:
    def __init__(self, lab, options=None):
        self.lab, self._options = lab, options or {}
        self.host = f"node-{uuid.uuid4().hex[:8]}"
        self._cleanup = contextlib.ExitStack()
        self.dir = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="node-")))
        self.socket = self.dir / "metadata_proxy"
        self.agent = None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    def start(self, options=None):
        own = {"host": self.host, "state_path": self.dir, "metadata_proxy_socket": self.socket}
        overrides = config.write_ini(self.dir / "node.ini", own | self._options | (options or {}))
        files = (self.lab.neutron_conf, self.lab.metadata_ini, overrides)
        self.agent = self._cleanup.enter_context(Agent(*(f"--config-file={f}" for f in files)))
        return self.agent

    def fetch(self, guest, path=guests.META_DATA, by="network", **parts):
        return guests.fetch(self.socket, guest.ip, path, **guest.via(by), **parts)

    def wait_until_served(self, guest, timeout=60):
        wait.until(
            lambda: instance_of(self.fetch(guest)) == guest.instance_id,
            timeout,
            f"{guest.hostname} to be served",
            interval=0.1,
        )

    def workers(self, count, other_than=()):
        """Wait until there are `count` workers, none of them in `other_than`."""

        def complete():
            found = [child for child in self.agent.children(WORKER) if child not in other_than]
            return len(found) == count and found

        return wait.until(complete, what=f"{count} workers")

    def fetch_from(self, worker, guest):
        """Make this one worker answer, by pausing the others."""
        others = [child for child in self.agent.children(WORKER) if child != worker]
        with contextlib.ExitStack() as paused:
            for other in others:
                other.send_signal(signal.SIGSTOP)
                paused.callback(other.send_signal, signal.SIGCONT)
            wait.until(
                lambda: all(other.status() == psutil.STATUS_STOPPED for other in others),
                what="the other workers to pause",
                interval=0.002,
            )
            return self.fetch(guest)

    def reports(self):
        """How many reports Neutron has logged; needs `[agent] log_agent_heartbeats`."""
        lines = services.log(self.lab, "neutron-rpc").splitlines()
        return sum("Heartbeat received" in line and self.host in line for line in lines)
