"""network.json: a network's last state, from which it is served until Neutron answers.

Format 1 is one JSON object with `version`, `host`, `network`, `duids` and `ports`. `host` is the
agent's name, which shows its DHCP ports. The network has its `subnets` and `segments`, and it and
the ports are in the shapes of Neutron's API. `duids` has the DHCPv6 server identifier of each
segment, in hex, by the segment's number.
"""

import json
import logging
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from metadata_proxy.agents import port_records
from metadata_proxy.agents.network.builtin.served_network import ServedNetwork
from metadata_proxy.model.ids import checked_id
from metadata_proxy.model.network import Network
from metadata_proxy.model.port import Port
from metadata_proxy.monitoring import metrics
from metadata_proxy.runtime import disk
from metadata_proxy.sources.neutron.parsing import Raw, parse_network, parse_subnet

LOG = logging.getLogger(__name__)

VERSION = 1
NAME = "network.json"

_SAVE_SECONDS, _RETRY_SECONDS = 1, 5


@dataclass(frozen=True)
class SavedNetwork:
    network: Network
    ports: Mapping[str, Port]
    duids: Mapping[int, bytes]
    host: str


def parse(raw: Raw) -> SavedNetwork:
    """Raises any Exception if the content is unusable."""
    if raw["version"] != VERSION:
        raise ValueError(f"its format is {raw['version']}, and this release knows {VERSION}")
    given = raw["network"]
    subnets = [parse_subnet(each, local=bool(each["local"])) for each in given["subnets"]]
    network = replace(
        parse_network(given | {"id": checked_id(given["id"])}, subnets),
        subnets=tuple(subnets),  # Their order is that of the routes which guests are given.
        project_id=str(given["project_id"]),
        segments=tuple((str(key), int(number)) for key, number in given["segments"]),
    )
    return SavedNetwork(
        network,
        {port.id: port for port in map(port_records.parse_port, raw["ports"])},
        {int(number): bytes.fromhex(duid) for number, duid in raw["duids"].items()},
        str(raw["host"]),
    )


def load(folder: Path, network_id: str) -> SavedNetwork | None:
    """Return None if there is no usable file, or if dnsmasq has served the network since."""
    try:
        if (folder / "host").exists():
            return None
        saved = parse(json.loads((folder / NAME).read_bytes()))
        if saved.network.id != network_id:
            raise ValueError(f"it is for the network {saved.network.id}")
        return saved
    except FileNotFoundError:
        pass
    except Exception as error:  # No content of the file may keep the network from being served.
        LOG.error("Cannot use %s (%r); waiting for Neutron", folder / NAME, error)
    return None


class Encoder:
    """Encodes one network again and again. Only the ports that have changed cost any time."""

    def __init__(self) -> None:
        self._texts: dict[str, tuple[Port, str]] = {}

    def encode(self, served: ServedNetwork, host: str) -> str:
        plan, ports, earlier = served.plan, served.index.ports.copy(), self._texts
        network = plan.network
        texts = self._texts = {
            key: old if (old := earlier.get(key)) and old[0] is port else (port, _text(port))
            for key, port in ports.items()
        }
        subnets = [
            port_records.subnet_fields(each)
            | {"local": each.local, "subnetpool_id": "prefix_delegation" * each.delegated}
            for each in network.subnets
        ]
        head = {
            "version": VERSION,
            "host": host,
            "network": {
                "id": network.id,
                "project_id": network.project_id,
                "mtu": network.mtu,
                "admin_state_up": network.up,
                "segments": network.segments,
                "subnets": subnets,
            },
            "duids": {number: duid.hex() for number, duid in plan.duids.items()},
        }
        listed = ", ".join(text for _, text in texts.values())
        return f'{json.dumps(head)[:-1]}, "ports": [{listed}]}}'


def _text(port: Port) -> str:
    return json.dumps(port_records.port_fields(port))


class Saver:
    """The thread that saves changed networks, so that a stalled disk blocks nothing else."""

    def __init__(self) -> None:
        self._due: dict[str, Callable[[], None]] = {}
        self._changed = threading.Event()
        self._is_failing = False
        self._saving = threading.Lock()

    def request(self, key: str, save: Callable[[], None]) -> None:
        """Have `save` called soon, in place of an earlier request with this key."""
        self._due[key] = save
        self._changed.set()

    def run(self) -> None:
        metrics.UNSAVED.set(0)
        while True:
            self._changed.wait(_RETRY_SECONDS if self._due else None)
            time.sleep(_SAVE_SECONDS)
            self._changed.clear()
            self.save()

    def save(self) -> None:
        with self._saving:  # A stop waits for the save that is under way.
            metrics.UNSAVED.set(1)
            self._save_due()
            metrics.UNSAVED.set(self._is_failing)

    def _save_due(self) -> None:
        failure = None
        for key in [*self._due]:
            if save := self._due.pop(key, None):
                try:
                    save()
                except OSError as error:
                    failure = error
                    self._due.setdefault(key, save)
        if failure and not self._is_failing:
            LOG.error("Cannot save %s, so a reboot will need Neutron: %s", NAME, failure)
        self._is_failing = bool(failure)


def write(folder: Path, text: str) -> None:
    disk.update(folder / NAME, text, mode=0o600)
