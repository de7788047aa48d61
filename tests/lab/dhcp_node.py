"""A network node on which our DHCP agent and the stock one take turns, on the same files.

Its host name is also its availability zone, so Neutron schedules only its own networks to it.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
import uuid
from pathlib import Path

import psutil

from tests.lab import config, fabric, ready
from tests.lab.cloud import Cloud
from tests.support import ctl, wait
from tests.support.agent import Agent
from tests.support.dhcp_probe import Wire

SYNCED = {"ours": "First sync: done", "stock": "DHCP agent started"}


def namespace(network_id):
    return Path("/run/netns", f"qdhcp-{network_id}")


class DhcpNode:
    def __init__(self, lab):
        self.lab, self.cloud = lab, Cloud(lab)
        self.host = f"dhcp-{uuid.uuid4().hex[:8]}"
        self.zone = {"availability_zone_hints": [self.host]}
        self.agent = self._files = None
        self._networks = set()
        self._cleanup = stack = contextlib.ExitStack()
        self.dir = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="node-")))
        self.dir.chmod(0o755)  # dnsmasq rereads its files as nobody.
        self._l2 = fabric.L2Agent(lab, self.dir / "dhcp")
        stack.callback(self._remove_rows)
        stack.callback(self.wipe)
        stack.enter_context(self._l2)
        stack.callback(self.kill)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    def launch(self, kind="ours", options=None, services="dhcp"):
        """Start "ours" or "stock". Programs in `dir`/bin come before the machine's."""
        assert self.agent is None, "one agent at a time"
        own = {
            "host": self.host,
            "state_path": self.dir,
            "metadata_proxy_socket": self.dir / "metadata_proxy",
            "agent.availability_zone": self.host,
        }
        if kind == "ours":
            own["interface_driver"] = "linuxbridge"
        overrides = config.write_ini(self.dir / "node.ini", own | (options or {}))
        files = [self.lab.neutron_conf, self.lab.metadata_ini, self.lab.dhcp_ini, overrides]
        self._files = [f"--config-file={file}" for file in files]
        if kind == "ours":
            self._files.append(f"--services={services}")
            how = {"env": os.environ | {"PATH": f"{self.dir}/bin:{os.environ['PATH']}"}}
        else:
            command = self.lab.venv / "bin/neutron-dhcp-agent"
            how = {"command": command, "env": self.lab.environment()}
        self.agent = Agent(*self._files, **how)
        return self.agent

    def start(self, kind="ours", options=None, services="dhcp"):
        """Launch, then wait until the agent has synced and Neutron knows it."""
        self.launch(kind, options, services)
        self.wait_until_synced(kind)
        wait.until(self.row, what="the agent's row", interval=0.2)
        return self.agent

    def wait_until_synced(self, kind):
        def synced():
            assert self.agent.popen.poll() is None, f"the agent exited:\n{self.agent.output}"
            return SYNCED[kind] in self.agent.output

        wait.until(synced, 240, f"{kind} to sync", interval=0.05)

    def kill(self):
        """Kill the agent, and leave its dnsmasq and haproxy running."""
        if self.agent:
            self.agent.close()
        self.agent = None

    def row(self):
        return next(iter(self.cloud.agents(host=self.host, agent_type="DHCP agent")), None)

    def ctl(self, *words):
        return ctl.data(*words, *self._files)

    def wait_until_active(self, *port_ids):
        assert ready.wait_until_active(self.lab, port_ids, 90) == 0, "ports are still DOWN"

    def wait_until_plugged(self, network_id):
        def plugged():
            taps = [tap for tap, network in self._l2.taps().items() if network == network_id]
            return taps and all(fabric.forwards(self.lab, tap) for tap in taps)

        self._networks.add(network_id)
        wait.until(plugged, 60, "the DHCP port to be on its bridge", interval=0.05)

    def wire(self, network_id):
        """Return a `Wire` from which any guest of the network can send."""
        self.wait_until_plugged(network_id)
        return Wire(self.lab.fabric, fabric.bridge(network_id))

    def daemons(self, network_id, program="dnsmasq"):
        """The pids of that program in the network's namespace; of any program for None."""
        listing = ["ip", "netns", "pids", namespace(network_id).name]
        found = []
        for pid in map(int, subprocess.run(listing, capture_output=True).stdout.split()):
            with contextlib.suppress(psutil.NoSuchProcess):
                if program in (None, psutil.Process(pid).name()):
                    found.append(pid)
        return sorted(found)

    def wipe(self):
        """Remove all that agents have left on this host, as a reboot and a new disk would."""
        folders = [*self.dir.glob("dhcp/*"), *self.dir.glob("dhcp/*/*/")]
        for network_id in {path.name for path in folders} | self._networks | self._l2.networks:
            if namespace(network_id).exists():
                for pid in self.daemons(network_id, None):
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)
                subprocess.run(["ip", "netns", "delete", namespace(network_id).name], check=True)
            fabric.ip(self.lab, f"link delete {fabric.bridge(network_id)}", check=False)
        # The kernel takes its time over a deleted namespace's devices.
        for tap in self._l2.taps():
            fabric.ip(self.lab, f"link delete {tap}", check=False)
        for name in ("dhcp", "external", "ns-metadata-proxy"):
            shutil.rmtree(self.dir / name, ignore_errors=True)

    def _remove_rows(self):
        for row in self.cloud.agents(host=self.host):
            self.cloud.call("DELETE", f"agents/{row['id']}")
