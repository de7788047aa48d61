"""Networks and ports, merged from notifications and fetches that may come late, twice or never.

This module does no I/O and takes no locks. Every change advances the logical `clock` by one tick. A
fetch notes the clock when it begins, so that its reply cannot undo a later notification.
"""

from collections import Counter, OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

from metadata_proxy.model.network import Network, NetworkSnapshot
from metadata_proxy.model.port import DHCP_OWNER, Port

MAX_TOMBSTONES = 100_000


@dataclass
class NetworkEntry:
    """One cached network. `network` is None until the first fetch.

    The integers are clock ticks. `invalidated` asks for a fetch and stops ready reports until then.
    `refetch_requested` also asks for a fetch, but holds back only the `unconfirmed` ports: new
    ports on a subnet whose DHCP may have been turned on since the last fetch. `holders` counts the
    ports that have each MAC and each address.
    """

    network: Network | None = None
    ports: dict[str, Port] = field(default_factory=dict)
    dhcp_ports: dict[str, Port] = field(default_factory=dict)
    holders: Counter[str] = field(default_factory=Counter)
    notified_at: dict[str, int] = field(default_factory=dict)
    unconfirmed: set[str] = field(default_factory=set)
    joined: int = 0
    fetched: int = -1
    invalidated: int = 0
    refetch_requested: int = -1

    @property
    def is_invalidated(self) -> bool:
        return self.invalidated > self.fetched

    @property
    def needs_fetch(self) -> bool:
        return self.is_invalidated or self.refetch_requested > self.fetched

    def put(self, port: Port) -> None:
        self.drop(port.id)
        self.ports[port.id] = port
        self.holders.update(_held_by(port))
        if port.owner == DHCP_OWNER:
            self.dhcp_ports[port.id] = port

    def drop(self, port_id: str) -> None:
        self.dhcp_ports.pop(port_id, None)
        for key in _held_by(old) if (old := self.ports.pop(port_id, None)) else ():
            self.holders[key] -= 1
            if not self.holders[key]:
                del self.holders[key]

    def is_consistent(self, port: Port, network: Network) -> bool:
        """Return whether a cached port agrees with the rest. If not, a notification was missed."""
        return on_known_subnets(port, network) and all(self.holders[k] == 1 for k in _held_by(port))


class NetworkCache:
    def __init__(self) -> None:
        self.networks: dict[str, NetworkEntry] = {}
        self.clock = 0
        self._tombstones: OrderedDict[str, int] = OrderedDict()
        self._left: OrderedDict[str, int] = OrderedDict()

    def tick(self) -> int:
        self.clock += 1
        return self.clock

    def _add_tombstone(self, tombstones: OrderedDict[str, int], key: str, tick: int) -> None:
        tombstones[key] = max(tick, tombstones.pop(key, 0))
        if len(tombstones) > MAX_TOMBSTONES:
            tombstones.popitem(last=False)

    def network_scheduled(self, network_id: str) -> None:
        self._left.pop(network_id, None)
        self.networks.setdefault(network_id, NetworkEntry()).joined = self.tick()
        self.invalidate(network_id)

    def network_changed(self, network_id: str) -> bool:
        """Invalidate a network, or return False if it has left this agent.

        Only a sync can tell whether such a notification is late or the network has returned.
        """
        if network_id in self._left:
            return False
        if network_id not in self.networks:
            self.network_scheduled(network_id)
        self.invalidate(network_id)
        return True

    def network_left(self, network_id: str) -> None:
        self._add_tombstone(self._left, network_id, self.tick())
        self.networks.pop(network_id, None)

    def invalidate(self, network_id: str) -> None:
        if entry := self.networks.get(network_id):
            entry.invalidated = self.tick()

    def request_refetch(self, network_id: str) -> None:
        if entry := self.networks.get(network_id):
            entry.refetch_requested = self.tick()

    def port_changed(self, port: Port) -> bool:
        """Store a port unless it is outdated. Return False if its network has left this agent."""
        if port.network_id not in self.networks and not self.network_changed(port.network_id):
            return False
        entry = self.networks[port.network_id]
        if port.id in self._tombstones:
            return True
        if (old := entry.ports.get(port.id)) and port.revision < old.revision:
            return True
        entry.put(port)
        entry.notified_at[port.id] = self.tick()
        if entry.network and not entry.is_consistent(port, entry.network):
            self.invalidate(port.network_id)
        elif not (old and old.fixed_ips == port.fixed_ips):
            _hold_back_if_without_dhcp(entry, port)
        return True

    def port_deleted(self, network_id: str, port_id: str) -> None:
        self._add_tombstone(self._tombstones, port_id, self.tick())
        if entry := self.networks.get(network_id):
            entry.drop(port_id)
            entry.notified_at.pop(port_id, None)

    def fetched(self, network_id: str, snapshot: NetworkSnapshot | None, began: int) -> None:
        """Merge a fetch that started at tick `began`. None means that the network is deleted."""
        entry = self.networks.get(network_id)
        if entry is None or began < entry.fetched:
            return
        if snapshot is None:
            self.network_left(network_id)
            return
        ports = {}
        for port in snapshot.ports.values():
            if self._tombstones.get(port.id, 0) < began:
                self._tombstones.pop(port.id, None)
                # Keep the old object if equal, so that callers can compare by identity.
                ports[port.id] = old if (old := entry.ports.get(port.id)) == port else port
        for old in entry.ports.values():
            newer = entry.notified_at.get(old.id, 0) > began
            if old.id not in ports and not newer:
                self._add_tombstone(self._tombstones, old.id, began)
            elif newer and old.revision >= ports.get(old.id, old).revision:
                ports[old.id] = old
        entry.notified_at = {key: tick for key, tick in entry.notified_at.items() if tick > began}
        entry.network, entry.ports, entry.fetched = snapshot.network, ports, began
        entry.dhcp_ports = {key: port for key, port in ports.items() if port.owner == DHCP_OWNER}
        entry.holders = Counter(key for port in ports.values() for key in _held_by(port))
        late = [ports[key] for key in entry.notified_at if key in ports]
        entry.unconfirmed = set()
        for port in late:
            _hold_back_if_without_dhcp(entry, port)
        if not all(entry.is_consistent(port, snapshot.network) for port in late):
            self.invalidate(network_id)
        elif not all(on_known_subnets(port, snapshot.network) for port in ports.values()):
            self.invalidate(
                network_id
            )  # Neutron reads the subnets and the ports at different times.

    def synced(
        self, snapshots: Sequence[NetworkSnapshot], began: int, unusable: Sequence[str] = ()
    ) -> set[str]:
        """Merge a full sync, and return the networks that have left, without removing them.

        Listed networks that could not be parsed (`unusable`) keep their last state and are fetched
        one by one.
        """
        for network_id in unusable:
            if self._left.get(network_id, 0) < began:
                self.network_scheduled(network_id)
        listed = {snapshot.network.id: snapshot for snapshot in snapshots}
        for network_id, snapshot in listed.items():
            if self._left.get(network_id, 0) < began:
                self._left.pop(network_id, None)
                self.networks.setdefault(network_id, NetworkEntry())
                self.fetched(network_id, snapshot, began)
        return {
            network_id
            for network_id, entry in self.networks.items()
            if network_id not in listed and max(entry.joined, entry.invalidated) < began
        }


def on_known_subnets(port: Port, network: Network) -> bool:
    return {ip.subnet_id for ip in port.fixed_ips} <= {subnet.id for subnet in network.subnets}


def _hold_back_if_without_dhcp(entry: NetworkEntry, port: Port) -> None:
    without = {each.id for each in entry.network.subnets if not each.dhcp} if entry.network else ()
    if any(ip.subnet_id in without for ip in port.fixed_ips):
        entry.unconfirmed.add(port.id)
        entry.refetch_requested = max(entry.refetch_requested, entry.notified_at[port.id])


def _held_by(port: Port) -> set[str]:
    return {port.mac, *(ip.address for ip in port.fixed_ips)}
