"""guests.json: the last good state, from which guests are served until Neutron answers.

Format 1 is one JSON object. It has `version`, `host` and `epoch`; `ports`, `gateways` and
`networks`, in the shapes of Neutron's API; and `claims`. A claim records the instance that a tap is
pinned to, and is valid only while `epoch` (the boot and network namespace) is the same. If the port
has since moved to another instance, the claim's `instance` is empty.

These keys are optional, and a reader may ignore them: `routed_subnets`, `other_ports`,
`foreign_taps` (also valid for one `epoch` only), and each claim's `pin` and `carrier_up_count`.
The OVN service and Calico mode each have a file of their own, with an `interface` in each guest's
port. The OVN service's also has `other_taps`.
"""

import contextlib
import json
import logging
import os
import queue
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from metadata_proxy.agents import port_records
from metadata_proxy.agents.compute import tap_state
from metadata_proxy.agents.compute.tap_state import TapState
from metadata_proxy.agents.compute.taps import Tap
from metadata_proxy.model.account import Account
from metadata_proxy.model.inventory import Inventory
from metadata_proxy.model.port import Port
from metadata_proxy.privileged import pins
from metadata_proxy.runtime import disk
from metadata_proxy.sources.neutron.parsing import Raw, parse_network, parse_port, parse_subnet

LOG = logging.getLogger(__name__)

VERSION = 1
READ_SECONDS = 5


def open_folder(path: Path, account: Account | None) -> Path | None:
    """Give the folder to `account`, and return a path that works after the worker changes user.

    Nothing is written unless it has to be, since the disk may be read-only, full or frozen.
    """
    try:
        if not path.exists():
            path.mkdir(0o700)
        folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    except OSError as error:
        LOG.error("Cannot open %s, so no guest is served before a sync: %s", path, error)
        return None
    if os.geteuid() == 0:
        uid = account.uid if account else 0
        # If this fails, so does the next load or save, which is logged.
        with contextlib.suppress(OSError):
            for name in ".", *os.listdir(folder):
                if os.stat(name, dir_fd=folder, follow_symlinks=False).st_uid != uid:
                    os.chown(name, uid, -1, dir_fd=folder, follow_symlinks=False)
    return Path(f"/proc/self/fd/{folder}")


class StateFile:
    """Loads and saves guests.json. `folder` is None if the state folder could not be opened."""

    def __init__(self, folder: Path | None, host: str, epoch: str) -> None:
        self._folder, self._host, self._epoch = folder, host, epoch

    def _path(self) -> Path:
        if not self._folder:
            raise OSError("its folder could not be opened; reload once the disk is repaired")
        return self._folder / "guests.json"

    def load(self, on_devices: Mapping[Tap, str]) -> tuple[Inventory | None, dict[Tap, TapState]]:
        """Return the saved inventory, or None if it is unusable, and the saved tap states.

        `on_devices` maps each present tap to the pin on its device, or to an empty string.
        """
        states: dict[Tap, TapState] = {}
        try:
            raw = json.loads(self._read())
            if raw["version"] != VERSION:
                known = f"this release knows {VERSION}"
                raise ValueError(f"its format is {raw['version']}, and {known}")
            # Claims describe devices, so they stay valid if `host` changes or a record is damaged.
            if raw["epoch"] == self._epoch:
                states = _states(raw, on_devices)
            if raw["host"] != self._host:
                raise ValueError(f"it is for the host {raw['host']}")
            return parse_inventory(raw), states
        except FileNotFoundError:
            pass
        except Exception as error:  # No content of the file may keep the worker from starting.
            LOG.error("Cannot use the saved guests.json (%r); the next sync rebuilds it", error)
        return None, {tap: TapState(pin=state.pin) for tap, state in states.items()}

    def _read(self) -> bytes:
        """Read the file on another thread, so that a stalled disk cannot block the worker."""
        result: queue.SimpleQueue[bytes | Exception] = queue.SimpleQueue()

        def read() -> None:
            try:
                result.put(self._path().read_bytes())
            except Exception as error:
                result.put(error)

        threading.Thread(target=read, name="load", daemon=True).start()
        try:
            found = result.get(timeout=READ_SECONDS)
        except queue.Empty:
            raise TimeoutError("the disk does not answer") from None
        if isinstance(found, Exception):
            raise found
        return found

    def save(self, inventory: Inventory, states: Mapping[Tap, TapState]) -> None:
        """Write the file, unless it already has this content. Raises OSError."""
        ports, taps = tap_state.match(states, inventory), sorted(states, key=lambda tap: tap.index)
        content = {
            "version": VERSION,
            "host": self._host,
            "epoch": self._epoch,
            **inventory_fields(inventory),
            "claims": [
                _claim(tap, state.pin, ports.get(tap))
                for tap in taps
                if (state := states[tap]).looked_up and state.pin and not state.proposed
            ],
            "foreign_taps": [_tap(tap) for tap in taps if states[tap].foreign],
        }
        disk.update(self._path(), json.dumps(content), mode=0o600)


def inventory_fields(inventory: Inventory) -> dict[str, Any]:
    networks = [
        {
            "id": n.id,
            "mtu": n.mtu,
            "admin_state_up": n.up,
            "subnets": [*map(port_records.subnet_fields, n.subnets)],
        }
        for n in inventory.networks.values()
    ]
    return {
        "ports": [*map(port_records.port_fields, inventory.ports.values())],
        "gateways": [*map(port_records.port_fields, inventory.gateways)],
        "networks": networks,
        "routed_subnets": sorted(inventory.routed_subnets),
        "other_ports": sorted(inventory.other_ports),
        **({"other_taps": sorted(inventory.other_taps)} if inventory.other_taps else {}),
    }


def parse_inventory(raw: Raw) -> Inventory:
    networks = [
        parse_network(each, [parse_subnet(subnet) for subnet in each["subnets"]])
        for each in raw["networks"]
    ]
    return Inventory(
        {port.id: port for port in map(port_records.parse_port, raw["ports"])},
        {network.id: network for network in networks},
        tuple(map(parse_port, raw["gateways"])),
        routed_subnets=frozenset(raw.get("routed_subnets", ())),
        other_ports=frozenset(map(str, raw.get("other_ports", ()))),
        other_taps=frozenset(map(str, raw.get("other_taps", ()))),
    )


def _states(raw: Raw, on_devices: Mapping[Tap, str]) -> dict[Tap, TapState]:
    by_device = {(tap.name, tap.index): tap for tap in on_devices}

    def present(saved: Raw) -> Tap | None:
        tap = by_device.get((saved["tap"], saved["index"]))
        same = tap and saved.get("carrier_up_count", tap.carrier_up_count) == tap.carrier_up_count
        return tap if same else None

    foreign = (tap for each in raw.get("foreign_taps", ()) if (tap := present(each)))
    states = {tap: TapState(foreign=True) for tap in foreign}
    for each in raw["claims"]:
        if not (tap := present(each)):
            continue
        pin = each.get("pin") or tap_state.digest(each["port"], each["instance"], each["project"])
        if not pins.DIGEST.fullmatch(pin):
            raise ValueError(f"{pin!r} is not a pin")
        # The saved ports may predate the guest, unless it is certainly the same guest. A claim
        # without `carrier_up_count` cannot show whether a persistent tap has been reopened.
        is_same = on_devices[tap] == pin if "pin" in each else not tap.carrier_up_count
        states[tap] = TapState(looked_up=is_same, pin=pin, foreign=tap in states)
    return states


def _tap(tap: Tap) -> dict[str, Any]:
    return {"tap": tap.name, "index": tap.index, "carrier_up_count": tap.carrier_up_count}


def _claim(tap: Tap, pin: str, port: Port | None) -> dict[str, Any]:
    owner = {"port": "", "instance": "", "project": ""}
    if port and tap_state.pin_for(port) == pin:
        owner = {"port": port.id, "instance": port.device_id, "project": port.project_id}
    return _tap(tap) | owner | {"pin": pin}
