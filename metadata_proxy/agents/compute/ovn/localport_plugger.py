"""Keep a device on the integration bridge for each localport that a port without a tap needs."""

import logging
import threading
import time
from collections.abc import Mapping

from metadata_proxy.agents.compute.ovn import localport_plan
from metadata_proxy.agents.compute.tap_server import TapServer
from metadata_proxy.model.port import localport_device
from metadata_proxy.privileged import localports, system
from metadata_proxy.runtime import backoff
from metadata_proxy.runtime.upstream_health import Unavailable
from metadata_proxy.sources.ovn.source import OvnSource
from metadata_proxy.sources.ovn.switch import SwitchState

LOG = logging.getLogger(__name__)

_RECHECK_SECONDS, _SWITCH_SECONDS, _OPEN_SECONDS = 10, 2, 4


class LocalportPlugger:
    """The thread that does so. `error` says why its last round failed."""

    def __init__(self, server: TapServer, source: OvnSource, is_owner: threading.Event) -> None:
        self._server, self._source, self._is_owner = server, source, is_owner
        self.changed, self.is_plugged = threading.Event(), threading.Event()
        self.error = ""
        self._lock = threading.Lock()
        self._closed_since: dict[str, float] = {}

    def run(self) -> None:
        failures = 0
        while True:
            self._is_owner.wait()
            self.changed.clear()
            try:
                with self._lock:
                    self._update()
                self.error, failures = "", 0
            except (OSError, Unavailable) as error:
                self.error = f"cannot attach the localports for ports without a tap: {error}"
                if (failures := failures + 1) == 3:
                    LOG.error("Will keep trying, but %s", self.error)
            self.changed.wait(
                backoff.back_off(failures or backoff.AT_CEILING, 0.2, _RECHECK_SECONDS)
            )

    def _update(self) -> None:
        if not self._server.store.has_inventory or not self._is_owner.is_set():
            return
        ports = self._server.table.inventory.ports.values()
        wanted = {port.localport_id: port.network_id for port in ports if port.localport_id}
        localports.sync_devices([*map(localport_device, wanted)])
        if self._server.may_redirect.is_set() and self._source.switch:
            self._attach(wanted)
            self.is_plugged.set()
            self._check(wanted)

    def _check(self, wanted: Mapping[str, str]) -> None:
        """The database accepts any port, whether or not ovs-vswitchd can use it."""
        switch = self._source.switch or SwitchState()
        opened = {each.name for each in switch.interfaces if each.is_open}
        closed = {localports.switch_end(localport_device(key)) for key in wanted} - opened
        now = time.monotonic()
        self._closed_since = {name: self._closed_since.get(name, now) for name in closed}
        if late := sorted(n for n, at in self._closed_since.items() if now > at + _OPEN_SECONDS):
            raise OSError(
                f"Open vSwitch has not opened {late[0]}; check that ovs-vswitchd runs, and that "
                f"the bridge {switch.bridge} exists"
            )

    def _attach(self, wanted: Mapping[str, str]) -> None:
        if not (switch := self._source.switch):
            return
        gateways = self._server.table.inventory.gateways
        names = {localport_plan.stock_device(each.network_id): each.id for each in gateways}
        # Only the Ports that we hold can be given back.
        stock = {n: names[n] for n in switch.own_ports if n in names and system.has_device(n)}
        if operations := localport_plan.operations(switch, wanted, stock):
            self._source.local.transact(operations, _SWITCH_SECONDS)

    def close(self) -> None:
        """Give the localports back. The lock is never released, so none is attached later."""
        self._lock.acquire(timeout=_SWITCH_SECONDS)
        try:
            try:
                self._attach({})
            finally:
                localports.sync_devices([])
        except (OSError, Unavailable) as error:
            LOG.error(
                "Cannot detach the localports: %s; before the stock agent starts, delete from Open "
                "vSwitch the ports whose interfaces are named mp-o*",
                error,
            )
