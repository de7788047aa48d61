"""Turn the pushes that concern this host into a sync, and drop the rest at once."""

import collections
import contextlib
import enum
import ipaddress
import math
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from metadata_proxy.model.inventory import Inventory
from metadata_proxy.model.port import DHCP_OWNER, Port
from metadata_proxy.protocols.dns.zone_cache import ZoneCache
from metadata_proxy.runtime.upstream_health import Unavailable
from metadata_proxy.sources.neutron import routing
from metadata_proxy.sources.neutron.client import RpcClient
from metadata_proxy.sources.neutron.fanout import ASK_AGAIN_SECONDS, DATA, FanoutListener
from metadata_proxy.sources.neutron.inventory import GUEST_OWNER
from metadata_proxy.sources.neutron.sync_scheduler import SyncScheduler

_RETRY_SECONDS = 10
_REPLAYED_EVENTS = 1024


class ChangeScope(enum.Enum):
    THIS_HOST = enum.auto()
    MANY_HOSTS = enum.auto()


@dataclass(frozen=True, slots=True)
class FanoutEvent:
    """A pushed object. That of a deletion has only its kind and id."""

    kind: str
    id: str
    network_id: str = ""
    project_id: str = ""
    owner: str = ""
    device_id: str = ""
    hosts: frozenset[str] = frozenset()
    mac: str = ""
    addresses: frozenset[str] = frozenset()
    admin_state_up: bool = True


def parse(kind: str, data: Mapping[str, Any]) -> FanoutEvent:
    def each(name: str, field: str) -> Iterator[str]:
        return (str(item[DATA].get(field)) for item in data.get(name) or ())

    return FanoutEvent(
        kind,
        data["id"],
        network_id=data.get("network_id") or "",
        project_id=data.get("project_id") or "",
        owner=data.get("device_owner") or "",
        device_id=data.get("device_id") or "",
        hosts=frozenset(each("bindings", "host")),
        mac=str(data.get("mac_address")).lower(),
        addresses=frozenset(map(_compressed, each("fixed_ips", "ip_address"))),
        admin_state_up=data.get("admin_state_up") is not False,
    )


def _compressed(address: str) -> str:
    try:
        return str(ipaddress.ip_address(address))
    except ValueError:
        return address


def change_scope(
    event: FanoutEvent, inventory: Inventory, host: str, owners: Collection[str]
) -> ChangeScope | None:
    """None if the event can change nothing here. `owners` are those of the ports that a sync
    fetches besides the guests'.
    """
    is_bound_here = event.owner.startswith(GUEST_OWNER) and host in event.hosts
    if event.kind == "Port" and (is_bound_here or event.id in inventory.ports):
        return ChangeScope.THIS_HOST
    return ChangeScope.MANY_HOSTS if _is_shared_change(event, inventory, owners) else None


def _is_shared_change(event: FanoutEvent, inventory: Inventory, owners: Collection[str]) -> bool:
    on_our_network = event.network_id in inventory.networks
    if event.kind == "Network":
        return event.id in inventory.networks
    if event.kind == "Subnet":
        subnets = (subnet for each in inventory.networks.values() for subnet in each.subnets)
        return on_our_network or any(subnet.id == event.id for subnet in subnets)
    for port in (*inventory.gateways, *inventory.router_gateways):
        if port.id == event.id:
            return _differs(event, port)
    if event.owner not in owners:
        return False
    if event.owner == routing.ROUTER_GATEWAY:
        return event.device_id in routing.router_ids(inventory.gateways)
    return on_our_network


def _differs(event: FanoutEvent, port: Port) -> bool:
    """A port's status and binding mean nothing to guests, nor does which agent has a DHCP port."""
    addresses = frozenset(ip.address for ip in port.fixed_ips)
    known = port.owner, port.mac, addresses, port.admin_state_up
    if known != (event.owner, event.mac, event.addresses, event.admin_state_up):
        return True
    return port.owner != DHCP_OWNER and port.device_id != event.device_id


def sample_ids(inventory: Inventory) -> dict[str, str]:
    ids = {
        "Port": list(inventory.ports),
        "Network": list(inventory.networks),
        "Subnet": [subnet.id for each in inventory.networks.values() for subnet in each.subnets],
    }
    return {kind: some[0] for kind, some in ids.items() if some}


class ChangeFilter:
    def __init__(
        self,
        client: RpcClient,
        host: str,
        owners: Collection[str],
        inventory: Callable[[], Inventory],
        sync: SyncScheduler,
        names: ZoneCache,
    ) -> None:
        self._host, self._owners, self._inventory = host, owners, inventory
        self._sync, self._names = sync, names
        self._lock = threading.Lock()
        self._ignored: collections.deque[FanoutEvent] | None = None
        self.fanout_listener = FanoutListener(client, f"{host}.metadata-proxy", self.on_event)

    def on_event(self, kind: str, data: Mapping[str, Any]) -> None:
        self._consider(parse(kind, data))
        if kind != "Network":
            self._names.expire(data.get("network_id"), data["id"])

    def _consider(self, event: FanoutEvent) -> None:
        with self._lock:
            found = change_scope(event, self._inventory(), self._host, self._owners)
            if not found and self._ignored is not None:
                self._ignored.append(event)
        if found is ChangeScope.THIS_HOST:
            self._sync.request(event.project_id)
        elif found:
            self._sync.shared_change(event.project_id)

    @contextlib.contextmanager
    def fetching(self) -> Iterator[None]:
        """An event that comes during a fetch may concern only what that fetch brings."""
        ignored: collections.deque[FanoutEvent] = collections.deque(maxlen=_REPLAYED_EVENTS)
        with self._lock:
            self._ignored = ignored
        try:
            yield
        finally:
            with self._lock:
                self._ignored = None
        for event in ignored:
            self._consider(event)

    def listening(self) -> bool:
        return len(self.fanout_listener.kinds()) == 3

    def run(self, seconds: float) -> None:
        """A host with no port listens to nothing: its first guest's tap is hint enough."""
        asked = -math.inf
        while True:
            if self.fanout_listener.wait_for_reconnect(0.5):
                self._sync.request_jittered()
            known = sample_ids(self._inventory())
            pause = (
                ASK_AGAIN_SECONDS
                if self.fanout_listener.kinds() >= known.keys()
                else _RETRY_SECONDS
            )
            # Only a Neutron that has just answered is asked, so an outage adds no calls.
            if known and self._sync.fetched_at > asked and time.monotonic() > asked + pause:
                with contextlib.suppress(Unavailable):
                    if self.fanout_listener.follow(known, seconds):
                        self._sync.request()  # For whatever changed before we listened.
                asked = time.monotonic()
