"""Keep a device on the integration bridge for each localport that a port without a tap needs."""

import logging
import threading
import time
from collections.abc import Collection

from metadata_proxy.agents.compute.ovn import localport_plan
from metadata_proxy.agents.compute.tap_server import TapServer
from metadata_proxy.model.port import localport_device
from metadata_proxy.privileged import localports
from metadata_proxy.runtime import backoff
from metadata_proxy.runtime.upstream_health import Unavailable
from metadata_proxy.sources.ovn.source import OvnSource

LOG = logging.getLogger(__name__)

_RECHECK_SECONDS, _SWITCH_SECONDS = 10, 2
# In a roll back, the stock agent takes its localports again while this agent still runs.
_ROLL_BACK_SECONDS = 60


class LocalportPlugger:
    """The thread that does so. `error` says why its last round failed."""

    def __init__(self, server: TapServer, source: OvnSource, is_owner: threading.Event) -> None:
        self._server, self._source, self._is_owner = server, source, is_owner
        self.changed, self.is_plugged = threading.Event(), threading.Event()
        self.error = ""
        self._lock = threading.Lock()
        self._held: Collection[str] = ()
        self._rivals_since: dict[str, float] = {}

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
        wanted = {port.localport_id for port in ports if port.localport_id}
        localports.sync_devices([*map(localport_device, wanted)])
        if not (self._server.may_redirect.is_set() and (switch := self._source.switch)):
            return
        now, returned = time.monotonic(), localport_plan.rivals(switch, self._held)
        self._rivals_since = {i.name: self._rivals_since.get(i.name, now) for i in returned}
        spared = [name for name, at in self._rivals_since.items() if now < at + _ROLL_BACK_SECONDS]
        if operations := localport_plan.operations(switch, wanted, spared):
            self._source.local.transact(operations, _SWITCH_SECONDS)
        self._held = wanted
        self.is_plugged.set()

    def close(self) -> None:
        """Give the localports back. The lock is never released, so none is attached later."""
        self._lock.acquire(timeout=_SWITCH_SECONDS)
        try:
            try:
                switch = self._source.switch
                if switch and (operations := localport_plan.operations(switch, ())):
                    self._source.local.transact(operations, _SWITCH_SECONDS)
            finally:
                localports.sync_devices([])
        except (OSError, Unavailable) as error:
            LOG.error("Cannot remove the ports named mp-o* from Open vSwitch: %s", error)
