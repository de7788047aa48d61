"""Turn the pushes that concern this host into a sync, and drop the rest at once."""

import contextlib
import math
import time
from collections.abc import Callable, Mapping
from typing import Any

from metadata_proxy.dhcp.host.inventory import Inventory
from metadata_proxy.dhcp.host.names import Names
from metadata_proxy.dhcp.host.sync import Sync
from metadata_proxy.neutron.client import Client
from metadata_proxy.neutron.pushes import ASK_AGAIN_SECONDS, DATA, Pushes
from metadata_proxy.peers import Unavailable

_RETRY_SECONDS = 10


def concerns(kind: str, data: Mapping[str, Any], inventory: Inventory, host: str) -> bool:
    key, on_our_network = data["id"], data.get("network_id") in inventory.networks
    if kind == "Network":
        return key in inventory.networks
    if kind == "Subnet":
        subnets = (subnet for each in inventory.networks.values() for subnet in each.subnets)
        return on_our_network or any(subnet.id == key for subnet in subnets)
    if key in inventory.ports or any(port.id == key for port in inventory.gateways):
        return True
    owner = data.get("device_owner") or ""
    if owner.startswith("network:"):
        return on_our_network
    hosts = [binding[DATA].get("host") for binding in data.get("bindings") or ()]
    return owner.startswith("compute:") and host in hosts


def examples(inventory: Inventory) -> dict[str, str]:
    ids = {
        "Port": list(inventory.ports),
        "Network": list(inventory.networks),
        "Subnet": [subnet.id for each in inventory.networks.values() for subnet in each.subnets],
    }
    return {kind: some[0] for kind, some in ids.items() if some}


class Hints:
    def __init__(
        self,
        client: Client,
        host: str,
        inventory: Callable[[], Inventory],
        sync: Sync,
        names: Names,
    ) -> None:
        self._host, self._inventory, self._sync, self._names = host, inventory, sync, names
        self.pushes = Pushes(client, f"{host}.metadata-proxy", self._heard)

    def _heard(self, kind: str, data: Mapping[str, Any]) -> None:
        if concerns(kind, data, self._inventory(), self._host):
            self._sync.soon()
        if kind != "Network":
            self._names.expire(data.get("network_id"), data["id"])

    def listening(self) -> bool:
        return len(self.pushes.kinds()) == 3

    def run(self, seconds: float) -> None:
        """A host with no port listens to nothing: its first guest's tap is hint enough."""
        asked = -math.inf
        while True:
            if self.pushes.wait_for_reconnect(0.5):
                self._sync.eventually()
            known = examples(self._inventory())
            pause = ASK_AGAIN_SECONDS if self.pushes.kinds() >= known.keys() else _RETRY_SECONDS
            # Only a Neutron that has just answered is asked, so an outage adds no calls.
            if known and self._sync.fetched_at > asked and time.monotonic() > asked + pause:
                with contextlib.suppress(Unavailable):
                    if self.pushes.follow(known, seconds):
                        self._sync.soon()  # For whatever changed before we listened.
                asked = time.monotonic()
