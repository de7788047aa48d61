"""Detect and repair DHCP devices that have lost their connection to the switch.

The agent probes dnsmasq from inside its namespace, which cannot show that guests still reach it.
"""

import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict

from metadata_proxy.model.network_backend import NetworkBackend
from metadata_proxy.privileged import interface_config
from metadata_proxy.privileged.interface_config import InterfaceConfig
from metadata_proxy.privileged.interface_drivers import InterfaceDriver

LOG = logging.getLogger(__name__)

_CHECK_SECONDS = 1
# A large node is checked less often, so that the cost stays the same.
_DEVICES_PER_SECOND = 200
# A repair is retried this often, so that no long back-off delays it once the switch is back.
_RETRY_SECONDS = 5
# An L2 agent may take a new device down for a moment while it attaches it.
_GRACE_SECONDS = 0.5


class NetworkDevices:
    """One network's devices, by segment number. Other threads may read `watched`."""

    def __init__(self, network_id: str, driver: InterfaceDriver) -> None:
        self._network_id, self._driver = network_id, asdict(driver)
        self.watched: dict[int, InterfaceConfig] = {}
        self._faults: dict[int, str] = {}
        self._interrupted: set[int] = set()

    def needs_repair(self, number: int, *, ask_switch: bool) -> bool:
        if fault := self._fault(number, ask_switch=ask_switch):
            if number not in self._faults:
                LOG.warning("Network %s: %s; plugging it again", self._network_id, fault)
            self._faults.setdefault(number, fault)
        return number in self._faults or number not in self.watched

    def configure(self, number: int, wanted: InterfaceConfig, *, watch: bool) -> bool:
        """Create or repair a device. Return whether it may be new since the last success."""
        try:
            is_new = (
                interface_config.configure(self._driver, asdict(wanted))
                or number in self._interrupted
            )
        except OSError as error:
            if number not in self._faults:
                raise
            self._interrupted.add(number)
            raise OSError(f"{self._faults[number]}, and the repair failed: {error}") from None
        self.forget(number)
        if watch:
            self.watched[number] = wanted
        return is_new

    def confirm(self) -> None:
        """Raise OSError if a device was lost while the server was loading its data."""
        deadline = time.monotonic() + _GRACE_SECONDS
        for number in self.watched:
            while fault := self._fault(number, ask_switch=False):
                if time.monotonic() > deadline:
                    raise OSError(fault)
                time.sleep(0.02)

    def forget(self, number: int) -> None:
        self.watched.pop(number, None)
        self._faults.pop(number, None)
        self._interrupted.discard(number)

    def _fault(self, number: int, *, ask_switch: bool) -> str:
        if not (config := self.watched.get(number)):
            return ""
        places = [(config.namespace, config.device)]
        return interface_config.faults(self._driver, places, ask_switch)[0]


class DeviceMonitor:
    """Calls `repair` for each network whose device is lost, or has just come back by itself."""

    def __init__(
        self,
        driver: InterfaceDriver,
        networks: Callable[[], Mapping[str, NetworkBackend]],
        repair: Callable[[str], None],
    ) -> None:
        self._driver, self._networks, self._repair = asdict(driver), networks, repair
        self._retry_at: dict[str, float] = {}

    def run(self) -> None:
        while True:
            count = 0
            try:
                count = self._check()
            except OSError as error:
                LOG.warning("Cannot check the DHCP devices: %s", error)
            time.sleep(max(_CHECK_SECONDS, count / _DEVICES_PER_SECOND))

    def _check(self) -> int:
        watched = [
            (network_id, place)
            for network_id, backend in self._networks().items()
            for place in backend.watched_devices()
        ]
        places = [place for _, place in watched]
        faults = interface_config.faults(self._driver, places, True) if places else []
        lost = {network_id for (network_id, _), fault in zip(watched, faults, strict=True) if fault}
        for network_id in self._retry_at.keys() - lost:
            del self._retry_at[network_id]
            self._repair(network_id)
        for network_id in lost:
            if self._retry_at.get(network_id, 0) <= (now := time.monotonic()):
                self._retry_at[network_id] = now + _RETRY_SECONDS
                self._repair(network_id)
        return len(places)
