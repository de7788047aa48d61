"""Make the host match the wanted state, one network per job."""

import logging
import threading
import time
from collections.abc import Callable, Mapping, Sequence

from metadata_proxy.dhcp.dnsmasq import dealings, layout
from metadata_proxy.dhcp.dnsmasq.process import Watch
from metadata_proxy.dhcp.dnsmasq.settings import DnsmasqSettings
from metadata_proxy.dhcp.dnsmasq.state import State
from metadata_proxy.dhcp.dnsmasq.station import Station

LOG = logging.getLogger(__name__)

_PROGRESS_SECONDS = 5


class FirstSync:
    """Done when each network of the first sync has been served, or has failed, once."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._left: set[str] | None = None
        self._total = 0
        self._began = self._logged = time.monotonic()

    def listed(self, network_ids: Sequence[str]) -> None:
        with self._lock:
            if self._left is None:
                self._left, self._total = set(network_ids), len(network_ids)
                self._log()

    def tried(self, network_id: str) -> None:
        with self._lock:
            if self._left and network_id in self._left:
                self._left.remove(network_id)
                if not self._left or time.monotonic() > self._logged + _PROGRESS_SECONDS:
                    self._log()

    def _log(self) -> None:
        self._logged = time.monotonic()
        progress = self.progress() or f"done, with {self._total} networks"
        LOG.info("First sync: %s, after %.1f s", progress, self._logged - self._began)

    def progress(self) -> str | None:
        """None once done."""
        if self._left is None:
            return "waiting for Neutron's list"
        return f"{self._total - len(self._left)} of {self._total} networks" if self._left else None


class Reconciler:
    """`ask_neutron` queues a network's dealings, whose outcome brings the network back here."""

    def __init__(
        self,
        state: State,
        own: DnsmasqSettings,
        host: str,
        found: Mapping[str, set[int]],
        watch: Watch,
        ask_neutron: Callable[[str], None],
    ) -> None:
        self._state, self._own, self._host, self._watch = state, own, host, watch
        self._ask_neutron = ask_neutron
        self.stations = {key: Station(key, some, host, own, watch) for key, some in found.items()}
        self.first_sync = FirstSync()
        self.to_verify: set[str] = set()
        self.to_audit: set[str] = set()

    def reconcile(self, network_id: str) -> None:
        try:
            if self._reconcile(network_id):
                self.first_sync.tried(network_id)
        except BaseException:
            self.to_verify.add(network_id)
            self.first_sync.tried(network_id)
            raise

    def _reconcile(self, network_id: str) -> bool:
        """Returns whether nothing is left to do."""
        state = self._state
        if state.is_leaving(network_id):
            self._remove(network_id)
            return True
        if not (view := state.view(network_id)):
            return True
        if lacking := dealings.are_needed(view, self._host):
            self._ask_neutron(network_id)
        if not view.network:
            return False
        if network_id not in self.stations:
            self.stations[network_id] = Station(network_id, (), self._host, self._own, self._watch)
        station = self.stations[network_id]
        verify = _take(self.to_verify, network_id)
        if _take(self.to_audit, network_id) and not station.answers():
            LOG.warning("The dnsmasq of network %s does not answer; repairing it", network_id)
            verify = True
        served = station.serve(view.network, view.ports, verify=verify)
        waiting = state.unreported(network_id, view.ports.values())
        state.served(view, [p for p in waiting if layout.is_served(p, view.network, served)])
        return not lacking

    def _remove(self, network_id: str) -> None:
        if unreleased := self._state.unreleased(network_id) is not None:
            self._ask_neutron(network_id)
        if station := self.stations.get(network_id):
            station.close()
        if unreleased:
            return
        if station:
            station.erase()
            del self.stations[network_id]
            LOG.info("Network %s is no longer served here", network_id)
        self.to_verify.discard(network_id)
        self.to_audit.discard(network_id)
        self._state.erased(network_id)


def _take(marked: set[str], key: str) -> bool:
    was_marked = key in marked
    if was_marked:
        marked.discard(key)
    return was_marked
