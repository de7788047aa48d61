"""The interface through which an agent learns of ports, wherever they are stored.

Every answer must come from a read that started after the call. An older answer could name the
instance that had a port before, and so give one guest another's metadata. A source that keeps a
replica must therefore catch up before it answers. Futures fail with Unavailable.
"""

from concurrent.futures import Future
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from metadata_proxy.model.inventory import Inventory
from metadata_proxy.model.port import Port

# How long a DHCP reply may wait for a sync before it is sent from the data that we have.
PATIENCE_SECONDS = 1


@dataclass(frozen=True)
class PortQuery:
    """Selects the ports of some networks, optionally by address or MAC, or a router's interfaces.

    The source retries a query until its deadline, and may combine it with others. With
    `single_try` it does neither. `request_id` marks the read in the source's own log.

    An operator's search sets `any_network` or `owner`, and may then also select by `port_ids` or
    `instance_id`. It gets a single try, and finds the ports that meet all of its conditions,
    with their state and binding. Without any condition it finds nothing.
    """

    network_ids: frozenset[str] = frozenset()
    address: str = ""
    mac: str = ""
    router_id: str = ""
    single_try: bool = False
    request_id: str = ""
    any_network: bool = False
    owner: str = ""
    port_ids: frozenset[str] = frozenset()
    instance_id: str = ""

    def admits(self, port: Port) -> bool:
        """Whether the port meets every condition other than `port_ids`."""
        return (
            (not self.network_ids or port.network_id in self.network_ids)
            and (not self.address or any(ip.address == self.address for ip in port.fixed_ips))
            and self.mac in ("", port.mac)
            and self.owner in ("", port.owner)
            and (self.instance_id or self.router_id) in ("", port.device_id)
        )


class FoundPorts(NamedTuple):
    """The ports that match a query, and the request id of the read that found them."""

    ports: list[Port]
    read_id: str


class SourceStatus(NamedTuple):
    """The result of a source's syncs. `last_success` is a time.monotonic(), or -inf.

    `last_error` is empty if the last sync worked. `outage` is set once syncs keep failing.
    """

    last_success: float
    last_error: str
    outage: str | None


class InventoryObserver(Protocol):
    """The agent's side of `PortSource.watch`. Only one sync runs at a time."""

    def inventory(self) -> Inventory:
        """Return the inventory that is being served, which at first may come from the disk."""

    def on_sync_start(self) -> None:
        """Called before a sync reads anything."""

    def on_change(self, inventory: Inventory) -> float | None:
        """Take a sync's result. To ask for an early next sync, return the seconds until then."""

    def on_update(self, inventory: Inventory) -> None:
        """Take a change that the source was told of, but could not confirm by a sync."""

    def on_port_event(self, network_id: str | None, port_id: str) -> None:
        """Called when a port anywhere in the cloud may have changed. Events can be lost."""


class PortFinder(Protocol):
    """The part of a source that searches the whole cloud."""

    def find_ports(self, query: PortQuery, deadline: float) -> Future[FoundPorts]:
        """Start a search. The future ends by the deadline, and cancelling it ends the search."""


class PortSource(PortFinder, Protocol):
    """Keeps an agent's inventory current. An unusable record fails only the ports that need it."""

    def watch(self, observer: InventoryObserver) -> None:
        """Start syncing the ports that are bound to this host, in the background."""

    def refresh(self) -> Future[Inventory]:
        """Sync as soon as possible. The observer has the result when the future ends."""

    def refresh_for_guest(self) -> None:
        """Sync because of a guest's request. The source limits how often guests can cause that."""

    def check_port(self, port_id: str) -> bool:
        """Note a port's DHCP request. If this returns true, the reply waits for `sync_pending`."""

    def sync_pending(self) -> bool:
        """Return whether DHCP replies should wait a moment, because a read is about to end."""

    def on_heartbeat(self, reply: str) -> None:
        """Take Neutron's reply to a heartbeat, which shows that the control plane is up."""

    def status(self) -> SourceStatus: ...

    def close(self) -> None:
        """Release what the source holds outside this process, such as queues."""
