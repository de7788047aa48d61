"""The state that the threads share under one lock: what to serve, and what has been reported."""

import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from metadata_proxy.agents.network.network_cache import NetworkCache
from metadata_proxy.agents.network.ready_port_queue import ReadyPortQueue
from metadata_proxy.agents.network.work_queue import Priority
from metadata_proxy.model.network import Network, NetworkSnapshot
from metadata_proxy.model.port import Port
from metadata_proxy.monitoring import metrics


@dataclass(frozen=True)
class NetworkView:
    """An immutable copy of one network's desired state.

    `needs_fetch` means that the network must be fetched again. `is_invalidated` adds that none
    of its ports may be reported as ready until then.
    """

    network: Network | None
    ports: Mapping[str, Port]
    needs_fetch: bool
    is_invalidated: bool
    dhcp_ports: Sequence[Port]


class DesiredState:
    """The networks that this host should serve or remove.

    `found` maps the networks on disk to their segment numbers. `changed` is called with each
    network that needs a pass of the reconciler.
    """

    def __init__(
        self,
        found: Mapping[str, set[int]],
        ready_ports: ReadyPortQueue,
        changed: Callable[[str, Priority], None],
        want_sync: Callable[[], None],
    ) -> None:
        self._ready_ports, self._changed, self._want_sync = ready_ports, changed, want_sync
        self._lock = threading.RLock()
        self._cache = NetworkCache()
        # Networks found on disk keep running until Neutron says which agent should serve them.
        self._on_disk = dict(found)
        self._host_confirmed = False
        self._leaving: dict[str, set[int] | None] = {}  # Segment numbers, or None once released.
        self._reported: dict[str, dict[str, Port]] = {}
        self._cast_at: dict[str, dict[str, float]] = {}

    def next_tick(self) -> int:
        with self._lock:
            return self._cache.tick()

    def view(self, network_id: str) -> NetworkView | None:
        with self._lock:
            if not (entry := self._cache.networks.get(network_id)):
                return None
            return NetworkView(
                entry.network,
                entry.ports.copy(),
                entry.needs_fetch,
                entry.is_invalidated,
                [*entry.dhcp_ports.values()],
            )

    def networks(self) -> list[str]:
        with self._lock:
            return [*self._cache.networks]

    def found_on_disk(self) -> list[str]:
        with self._lock:
            return [key for key in self._on_disk if key not in self._cache.networks]

    def leaving(self) -> list[str]:
        with self._lock:
            return [*self._leaving]

    def counts(self) -> dict[str, int]:
        """Count for the heartbeat. Neutron schedules by load, so networks on disk count too."""
        with self._lock:
            entries = self._cache.networks.values()
            return {
                "networks": len(self._cache.networks.keys() | self._on_disk.keys()),
                "subnets": sum(len(e.network.subnets) for e in entries if e.network),
                "ports": sum(len(entry.ports) for entry in entries),
            }

    def network_scheduled(self, network_id: str) -> None:
        with self._lock:
            self._cache.network_scheduled(network_id)
            self._mark_changed(network_id, Priority.NEW_PORT)

    def network_changed(self, network_id: str) -> None:
        with self._lock:
            self._check_if_ours(network_id)
            if self._cache.network_changed(network_id):
                self._mark_changed(network_id, Priority.EVENT)

    def _check_if_ours(self, network_id: str) -> None:
        """Request a sync if the network is unknown. It may have moved since the cast was sent."""
        if network_id not in self._cache.networks:
            self._want_sync()

    def network_left(self, network_id: str) -> None:
        with self._lock:
            entry = self._cache.networks.get(network_id)
            self._cache.network_left(network_id)
            if entry or network_id in self._on_disk:
                self._start_removal(network_id, entry.network if entry else None)

    def request_refetch(self, network_id: str) -> None:
        """Refetch a network whose DHCP port call failed. Ready reports go on meanwhile."""
        with self._lock:
            self._cache.request_refetch(network_id)

    def port_changed(self, port: Port, *, cast: bool) -> None:
        with self._lock:
            entry = self._cache.networks.get(port.network_id)
            if not (entry or cast):  # A DHCP port created as the network left.
                self._start_removal(port.network_id, None)
                return
            is_new = not entry or port.id not in entry.ports
            self._check_if_ours(port.network_id)
            if not self._cache.port_changed(port):
                return
            # Neutron may have set a new provisioning block. The port must not be reported as ready
            # until the new data is being served.
            self._ready_ports.withdraw(port.id)
            self._reported.get(port.network_id, {}).pop(port.id, None)
            self._cast_at.setdefault(port.network_id, {}).setdefault(port.id, time.monotonic())
            self._mark_changed(port.network_id, Priority.NEW_PORT if is_new else Priority.EVENT)

    def port_deleted(self, network_id: str, port_id: str) -> None:
        with self._lock:
            self._cache.port_deleted(network_id, port_id)
            self._ready_ports.withdraw(port_id)
            self._reported.get(network_id, {}).pop(port_id, None)
            if network_id in self._cache.networks:
                self._mark_changed(network_id, Priority.EVENT)

    def fetched(self, network_id: str, snapshot: NetworkSnapshot | None, began: int) -> None:
        with self._lock:
            if snapshot is None:
                self.network_left(network_id)
            elif network_id in self._cache.networks:
                self._cache.fetched(network_id, snapshot, began)
                self._withdraw_outdated(network_id)
                self._mark_changed(network_id, Priority.EVENT)

    def synced(
        self,
        snapshots: Sequence[NetworkSnapshot],
        began: int,
        *,
        may_remove: bool,
        unusable: Sequence[str] = (),
    ) -> bool:
        """Merge a full sync. Return whether a removal was put off because `may_remove` is false."""
        with self._lock:
            gone = self._cache.synced(snapshots, began, unusable)
            for network_id in self._cache.networks.keys() - gone:
                self._withdraw_outdated(network_id, also_inactive=True)
                self._mark_changed(network_id, Priority.SYNC)
            # These networks left during the sync, but FirstSync waits for a pass over each.
            listed = {*(each.network.id for each in snapshots), *unusable}
            for network_id in listed - self._cache.networks.keys():
                self._changed(network_id, Priority.SYNC)
            self._host_confirmed |= not listed.isdisjoint(self._on_disk)
            if self._host_confirmed:
                gone |= set(self.found_on_disk())
            for network_id in gone if may_remove else ():
                self.network_left(network_id)
            return bool(gone or self.found_on_disk()) and not may_remove

    def segments_on_disk(self, network_id: str) -> set[int]:
        with self._lock:
            return set(self._on_disk.get(network_id, ()))

    def abandon(self, network_id: str) -> None:
        """Remove a network that was found on disk, unless it has been scheduled here since."""
        with self._lock:
            if network_id not in self._cache.networks:
                self.network_left(network_id)

    def confirm_removal(self) -> None:
        """Accept `host` as correct, so that a sync may remove unlisted networks on disk."""
        with self._lock:
            self._host_confirmed = True

    def _mark_changed(self, network_id: str, priority: Priority) -> None:
        self._leaving.pop(network_id, None)
        self._changed(network_id, priority)

    def _start_removal(self, network_id: str, network: Network | None) -> None:
        numbers = self._on_disk.pop(network_id, set()) | (self._leaving.get(network_id) or set())
        self._leaving[network_id] = numbers | {n for _, n in (network.segments if network else ())}
        for port_id in self._reported.pop(network_id, ()):
            self._ready_ports.withdraw(port_id)
        self._cast_at.pop(network_id, None)
        self._changed(network_id, Priority.EVENT)

    def is_leaving(self, network_id: str) -> bool:
        return network_id in self._leaving

    def unreleased(self, network_id: str) -> set[int] | None:
        """Return the segments of a departed network whose DHCP ports are not yet released."""
        return self._leaving.get(network_id)

    def released(self, network_id: str) -> None:
        with self._lock:
            if network_id in self._leaving:
                self._leaving[network_id] = None
            self._cache.invalidate(network_id)  # If the network has returned, its port is gone.
            self._changed(network_id, Priority.EVENT)

    def removal_finished(self, network_id: str) -> None:
        with self._lock:
            if self._leaving.get(network_id, set()) is None:
                del self._leaving[network_id]

    def _withdraw_outdated(self, network_id: str, *, also_inactive: bool = False) -> None:
        ports = self._cache.networks[network_id].ports
        reported = self._reported.get(network_id, {})
        for key, port in list(reported.items()):
            if not _same_entry(port, ports.get(key)) or (also_inactive and not ports[key].active):
                self._ready_ports.withdraw(key)
                del reported[key]

    def device_changed(self, network_id: str) -> None:
        """Withdraw the network's unsent ready reports, until it has been served again."""
        with self._lock:
            reported = self._reported.get(network_id, {})
            for port_id in list(filter(self._ready_ports.is_waiting, reported)):
                self._ready_ports.withdraw(port_id)
                del reported[port_id]
            self._changed(network_id, Priority.EVENT)

    def unreported(self, network_id: str, ports: Iterable[Port]) -> list[Port]:
        with self._lock:
            reported = self._reported.get(network_id, {})
            return [port for port in ports if port.id not in reported]

    def queue_ready_reports(self, view: NetworkView, ports: Iterable[Port]) -> None:
        """Queue these ports as ready, unless their data has changed since `view` was taken."""
        # An invalidated view may hold a deleted port, which blocks its address for the next owner.
        if view.is_invalidated or not (network := view.network):
            return
        with self._lock:
            entry = self._cache.networks.get(network.id)
            if not entry or entry.is_invalidated or entry.network != network:
                return
            if not all(_same_entry(port, entry.ports.get(port.id)) for port in view.dhcp_ports):
                return  # A DHCP port changed, so guests may not reach the server that answered.
            reported = self._reported.setdefault(network.id, {})
            cast_at = self._cast_at.get(network.id, {})
            for port in sorted(ports, key=lambda each: each.active):
                if entry.ports.get(port.id) is port and port.id not in entry.unconfirmed:
                    reported[port.id] = port
                    if when := cast_at.pop(port.id, None):
                        metrics.SERVED_SECONDS.observe(time.monotonic() - when)
                    self._ready_ports.add(port, urgent=bool(when))
            self._cast_at[network.id] = {k: v for k, v in cast_at.items() if k in entry.ports}


def _same_entry(old: Port, new: Port | None) -> bool:
    """Return whether the MAC and addresses are unchanged, so Neutron set no new block."""
    return new is not None and (old.mac, old.fixed_ips) == (new.mac, new.fixed_ips)
