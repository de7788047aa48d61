"""The lab's networks: a bridge for each, all in one namespace with no route out."""

import json
import socket
import subprocess
import threading
from pathlib import Path


def bridge(network_id):
    return f"br{network_id[:11]}"


def ip(lab, command, check=True):
    argv = ["ip", "-n", lab.fabric, *command.split()]
    return subprocess.run(argv, check=check, capture_output=True, text=True).stdout


def add_bridge(lab, network_id):
    if not Path("/run/netns", lab.fabric).exists():
        subprocess.run(["ip", "netns", "add", lab.fabric], check=True)
    ip(lab, f"link add {bridge(network_id)} up type bridge", check=False)  # It may be there.


def forwards(lab, device):
    """Whether the device is on a bridge that passes its frames."""
    found = json.loads(ip(lab, f"-json -details link show {device}", check=False) or "[{}]")
    return found[0].get("linkinfo", {}).get("info_slave_data", {}).get("state") == "forwarding"


class L2Agent:
    """Moves the outer end of each DHCP port under `dhcp_confs` onto its network's bridge."""

    def __init__(self, lab, dhcp_confs):
        self._lab, self._dhcp_confs = lab, dhcp_confs
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self.networks = set()

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._thread.join()

    def taps(self):
        """Map each DHCP port's outer device to its network. Other taps are left alone."""
        found = {}
        for pattern in ("*/interface", "*/*/interface"):
            try:
                for path in self._dhcp_confs.glob(pattern):
                    found[f"tap{path.read_text()[3:]}"] = path.parent.name
            except FileNotFoundError:
                return self.taps()
        return found

    def _run(self):
        while not self._stop.wait(0.02):
            present = {name for _, name in socket.if_nameindex() if name.startswith("tap")}
            for tap, network_id in self.taps().items() if present else ():
                if tap in present:
                    self._plug(tap, network_id)

    def _plug(self, tap, network_id):
        self.networks.add(network_id)
        add_bridge(self._lab, network_id)
        # The DHCP agent may remove the device at any moment.
        subprocess.run(["ip", "link", "set", tap, "netns", self._lab.fabric], capture_output=True)
        ip(self._lab, f"link set {tap} master {bridge(network_id)} up", check=False)
