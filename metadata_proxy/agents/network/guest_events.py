"""The log lines about guests' ports: their ready reports, and their leases."""

import logging
import time
from collections.abc import Iterable, Mapping

from metadata_proxy.agents.network.desired_state import DesiredState
from metadata_proxy.model.network_backend import NetworkBackend
from metadata_proxy.model.port import Port
from metadata_proxy.monitoring.logs.guest_log import GuestLog
from metadata_proxy.monitoring.logs.line_limit import LineLimit

LOG = logging.getLogger(__name__)

# A burst this small fits in the log channel, and leaves room there for errors.
LINES_AT_ONCE, LINES_PER_SECOND = 100, 20


class ReadyLog:
    """Logs the ports that Neutron has accepted as ready.

    A restart reports every port of the node again. So a port that came from a sync or a fetch gets
    its own line only if it was not ACTIVE, and within one limit. A summary counts the others.
    """

    def __init__(self) -> None:
        self._log, self._limit = GuestLog(LOG), LineLimit(LINES_AT_ONCE, LINES_PER_SECOND)
        self._active = self._over_limit = 0

    def reported(self, ports: Iterable[Port], urgent: bool, is_last: bool) -> None:
        """Log one report. Only one thread passes the reports that are not `urgent`."""
        for port in ports:
            if not urgent and port.active:
                self._active += 1
            elif not urgent and self._limit.admit("fetched", time.monotonic()) is None:
                self._over_limit += 1
            else:
                text = "Port %s of network %s is reported as ready"
                self._log.log(logging.INFO, port.id, text, port.id, port.network_id)
        if not urgent and is_last and (self._active or self._over_limit):
            text = "Reported more ports as ready: %d that were ACTIVE already, and %d others"
            self._log.log(logging.INFO, "summary", text, self._active, self._over_limit)
            self._active = self._over_limit = 0


class LeaseLog:
    """Logs each new or renewed lease at DEBUG. At other levels it reads nothing."""

    def __init__(self, state: DesiredState) -> None:
        self._state, self._log = state, GuestLog(LOG)
        self._limit = LineLimit(LINES_AT_ONCE, LINES_PER_SECOND)

    def poll(self, backends: Mapping[str, NetworkBackend]) -> None:
        for network_id, backend in backends.items() if LOG.isEnabledFor(logging.DEBUG) else ():
            if (addresses := backend.newly_leased()) and (view := self._state.view(network_id)):
                owners = {ip.address: p.id for p in view.ports.values() for ip in p.fixed_ips}
                for address in filter(owners.__contains__, addresses):
                    if self._limit.admit("leases", time.monotonic()) is not None:
                        port_id, text = owners[address], "Port %s of network %s has leased %s"
                        self._log.log(logging.DEBUG, port_id, text, port_id, network_id, address)
