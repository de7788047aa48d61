"""Distinguish networks that Neutron has moved away from networks that a wrong `host` option hides.

In both cases a sync lists none of the networks on disk, so the agent saves the host name under
which it served them. If no name is saved yet, as after an upgrade or a swap, the agent inspects
the networks' DHCP ports to tell the two cases apart.
"""

import enum
import json
import logging
import socket
from collections.abc import Sequence
from pathlib import Path

from metadata_proxy.agents.network import network_plan
from metadata_proxy.model.port import Port
from metadata_proxy.runtime import disk

LOG = logging.getLogger(__name__)

FILE = "host.json"
_FORMAT = 1


class HostVerdict(enum.Enum):
    HOST_IS_RIGHT = enum.auto()
    NETWORK_HAS_LEFT = enum.auto()
    UNKNOWN = enum.auto()


def judge(
    network_id: str,
    devices: Sequence[str],
    ports: Sequence[Port],
    host: str,
    *,
    is_established: bool,
) -> HostVerdict:
    """Decide from its DHCP ports why Neutron does not list a network that is on disk.

    `devices` names the network's devices on this node. A port with another agent's device ID was
    either taken over by that agent, or created here under an earlier `host`. It counts as taken
    over only if our host name `is_established`.
    """
    plugged = [port for port in ports if port.id[:11] in {device[3:] for device in devices}]
    own_id = network_plan.device_id(host, network_id)
    # A device ID encodes only the host name's first label, so the port binding must agree too.
    if ours := [port for port in plugged or ports if port.device_id.startswith(own_id)]:
        agrees = all(port.host in ("", host) for port in ours)
        return HostVerdict.HOST_IS_RIGHT if agrees else HostVerdict.UNKNOWN
    if is_established or all(port.device_id == network_plan.RESERVED for port in plugged):
        return HostVerdict.NETWORK_HAS_LEFT
    return HostVerdict.UNKNOWN


class HostRecord:
    """The saved host name. `confirmed` is the name that served the networks on disk, if known."""

    def __init__(self, folder: Path, host: str) -> None:
        self._path, self._host = folder / FILE, host
        self.confirmed, self._new = self._saved = self._load()
        self._was_revived = False

    def _load(self) -> tuple[str, str]:
        try:
            if text := disk.read(self._path):
                saved = json.loads(text)
                if saved["format"] != _FORMAT:
                    raise ValueError(f"its format is {saved['format']}")
                return str(saved["confirmed"]), str(saved["new"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            LOG.warning("Ignoring %s, which cannot be read: %r", self._path, error)
        return "", ""

    def reported(self, reply: str) -> None:
        """Note a heartbeat's reply. Neutron says `new` only once, so the next start needs it."""
        if reply == "new":
            self._new = self._host
        self._was_revived |= reply == "revived"

    def is_established(self) -> bool:
        """Return whether Neutron knew this host name before, probably as this node's agent."""
        is_machines = self._host.partition(".")[0] == socket.gethostname().partition(".")[0]
        return self._new != self._host and (self._was_revived or is_machines)

    def confirm(self) -> None:
        self.confirmed, self._new = self._host, ""

    def save(self) -> None:
        """Write the record if it has changed. After a failure, the next call tries again."""
        if (names := (self.confirmed, self._new)) == self._saved:
            return
        text = json.dumps({"format": _FORMAT, "confirmed": names[0], "new": names[1]})
        try:
            disk.write(self._path, f"{text}\n", mode=0o600, durable=True)
            self._saved = names
        except OSError as error:
            LOG.warning("Cannot save %s: %s", self._path, error)
