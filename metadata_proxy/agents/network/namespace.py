"""What any backend needs for one network: its namespace, devices, addresses and folders.

A segment's folder is created before everything else and removed after it, so a crash leaves
nothing that the next worker cannot find. The folder's `interface` file names the segment's device.
"""

import contextlib
import logging
import shutil
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

from metadata_proxy.agents.network import network_plan
from metadata_proxy.agents.network.devices import NetworkDevices
from metadata_proxy.agents.network.network_plan import Segment
from metadata_proxy.model.constants import METADATA_V6
from metadata_proxy.model.ids import is_id
from metadata_proxy.privileged import interface_config, interface_drivers
from metadata_proxy.privileged.interface_config import InterfaceConfig
from metadata_proxy.runtime import disk

LOG = logging.getLogger(__name__)


def on_disk(base: Path) -> dict[str, set[int]]:
    """Map each network that has folders on disk to the numbers of its segments."""
    found: dict[str, set[int]] = {}
    for path in [*base.glob("*/"), *base.glob("*/*/")]:
        number = 0 if path.parent == base else network_plan.segment_number(path.parent.name)
        if is_id(path.name) and number is not None:
            found.setdefault(path.name, set()).add(number)
    return found


class DhcpNamespace:
    """One network's `qdhcp-` namespace. Only one thread at a time may use it."""

    def __init__(
        self, network_id: str, base: Path, driver: interface_drivers.InterfaceDriver
    ) -> None:
        self._id, self._base, self._driver = network_id, base, asdict(driver)
        self.name = network_plan.namespace(network_id)
        self.devices = NetworkDevices(network_id, driver)
        self._plugged: dict[int, InterfaceConfig] = {}
        self._v6_metadata_set_for: tuple[str, bool] | None = None
        self._has_v6_metadata = False

    def exists(self) -> bool:
        return interface_drivers.exists(self.name)

    def folder(self, number: int) -> Path:
        return network_plan.folder(self._base, self._id, number)

    def needs_plugging(
        self, segment: Segment, wanted: InterfaceConfig, *, verify: bool, ask_switch: bool
    ) -> bool:
        """Return whether the segment's device may differ from `wanted`, or has lost its switch."""
        number = segment.number
        # An L2 agent may take down the device of a port that is disabled.
        if not segment.is_enabled:
            self.devices.forget(number)
        lost = segment.is_enabled and self.devices.needs_repair(number, ask_switch=ask_switch)
        return verify or lost or self._plugged.get(number) != wanted

    def watch(self, segment: Segment, wanted: InterfaceConfig) -> None:
        """Watch a device that an earlier worker has plugged. It still needs plugging by us."""
        if segment.is_enabled:
            self.devices.watched[segment.number] = wanted

    def has_lost_device(self) -> bool:
        numbers = [*self.devices.watched]
        return any(self.devices.needs_repair(number, ask_switch=True) for number in numbers)

    def prepare(self, number: int) -> None:
        """Create a segment's folder. The segment counts as unplugged until `plug` succeeds."""
        self._plugged.pop(number, None)
        disk.make_folder(self.folder(number))

    def plug(
        self,
        segment: Segment,
        wanted: InterfaceConfig,
        unplug_previous: Callable[[int], None],
        on_replaced: Callable[[int], None],
    ) -> None:
        """Create or repair the segment's device and its addresses. Call `prepare` first.

        Both callbacks get the segment's number: `unplug_previous` if the folder does not name this
        device yet, and `on_replaced` if sockets may be bound to a device that no longer exists.
        """
        number = segment.number
        if disk.read(record := self.folder(number) / "interface") != wanted.device:
            unplug_previous(number)
            disk.write(record, wanted.device)
        self._v6_metadata_set_for = None
        if self.devices.configure(number, wanted, watch=segment.is_enabled):
            on_replaced(number)
        self._plugged[number] = wanted

    def set_v6_metadata_address(self, device: str, *, wanted: bool) -> bool:
        """Add or drop the IPv6 metadata address, and return whether the device now has it.

        The address is on the guests' link, so holding it unused would hide a router's proxy.
        """
        if self._v6_metadata_set_for != (device, wanted):
            place = self.name, device, METADATA_V6
            self._has_v6_metadata = wanted and interface_config.claim_address(*place)
            if not wanted:
                interface_config.drop_address(*place)
            elif not self._has_v6_metadata:
                LOG.info("Network %s: another agent has %s", self._id, METADATA_V6)
            self._v6_metadata_set_for = device, wanted
        return self._has_v6_metadata

    def forget(self, number: int) -> None:
        """Stop watching a segment's device, without changing the host."""
        self._plugged.pop(number, None)
        self.devices.forget(number)

    def unplug(self, number: int, stop_server: Callable[[], None]) -> None:
        """If the segment's folder names a device, stop its server and then remove the device."""
        if device := disk.read(record := self.folder(number) / "interface").strip():
            stop_server()
            interface_config.remove_device(self._driver, self.name, device)
            record.unlink()

    def move_folder(self, old: int, new: int) -> None:
        self.remove_folder(new)
        disk.make_folder(self.folder(new).parent)
        self.folder(old).rename(self.folder(new))

    def remove_folder(self, number: int) -> None:
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(self.folder(number))

    def remove(self) -> None:
        """Delete the namespace itself. The folders stay."""
        interface_config.remove_namespace(self._driver, self.name)
