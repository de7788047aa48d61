"""Request a sync for each fanout notification that concerns this host, and drop the others."""

import collections
import contextlib
import enum
import math
import threading
import time
from collections.abc import Callable, Iterator

from metadata_proxy.model.inventory import Inventory
from metadata_proxy.model.port import DHCP_OWNER, Port
from metadata_proxy.model.port_source import InventoryObserver
from metadata_proxy.runtime.upstream_health import Unavailable
from metadata_proxy.sources.neutron import routing
from metadata_proxy.sources.neutron.client import RpcClient
from metadata_proxy.sources.neutron.fanout import TOPIC_CHECK_SECONDS, FanoutListener
from metadata_proxy.sources.neutron.inventory import GUEST_OWNER, InventoryScope
from metadata_proxy.sources.neutron.parsing import FanoutEvent
from metadata_proxy.sources.neutron.sync_scheduler import SyncScheduler

_RETRY_SECONDS = 10
_REPLAYED_EVENTS = 1024


class ChangeScope(enum.Enum):
    THIS_HOST = enum.auto()
    MANY_HOSTS = enum.auto()


def change_scope(
    event: FanoutEvent, inventory: Inventory, scope: InventoryScope
) -> ChangeScope | None:
    """Return how many hosts the event concerns, or None if it changes nothing on this one."""
    is_bound_here = event.owner.startswith(GUEST_OWNER) and scope.host in event.hosts
    if event.kind == "Port" and (is_bound_here or event.id in inventory.ports):
        return ChangeScope.THIS_HOST
    return ChangeScope.MANY_HOSTS if _is_shared_change(event, inventory, scope) else None


def _is_shared_change(event: FanoutEvent, inventory: Inventory, scope: InventoryScope) -> bool:
    on_our_network = event.network_id in inventory.networks
    if event.kind == "Network":
        return event.id in inventory.networks
    if event.kind == "Subnet":
        subnets = (subnet for each in inventory.networks.values() for subnet in each.subnets)
        return on_our_network or any(subnet.id == event.id for subnet in subnets)
    for port in (*inventory.gateways, *inventory.router_gateways):
        if port.id == event.id:
            return _differs(event, port)
    if event.owner == routing.ROUTER_GATEWAY:
        return scope.routed_only and event.device_id in routing.router_ids(inventory.gateways)
    return on_our_network and event.owner in scope.gateway_owners


def _differs(event: FanoutEvent, port: Port) -> bool:
    """Compare only what affects guests: not status, binding or which agent holds a DHCP port."""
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
    """Listens to Neutron's fanouts for one host. `observer` returns the agent that is watching."""

    def __init__(
        self,
        client: RpcClient,
        scope: InventoryScope,
        observer: Callable[[], InventoryObserver],
        sync: SyncScheduler,
    ) -> None:
        self._scope, self._observer, self._sync = scope, observer, sync
        self._lock = threading.Lock()
        self._ignored: collections.deque[FanoutEvent] | None = None
        self.fanout_listener = FanoutListener(client, self.on_event)

    def on_event(self, event: FanoutEvent) -> None:
        self._consider(event)
        if event.kind != "Network":
            self._observer().on_port_event(event.network_id or None, event.id)

    def _consider(self, event: FanoutEvent) -> None:
        with self._lock:
            found = change_scope(event, self._observer().inventory(), self._scope)
            if not found and self._ignored is not None:
                self._ignored.append(event)
        if found is ChangeScope.THIS_HOST:
            self._sync.request(event.project_id)
        elif found:
            self._sync.request_for_shared_change(event.project_id)

    @contextlib.contextmanager
    def during_sync(self) -> Iterator[None]:
        """Judge the events that were dropped during a sync again, against its new inventory."""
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

    def is_listening(self) -> bool:
        return len(self.fanout_listener.kinds()) == 3

    def run(self, timeout: float) -> None:
        """Keep the subscriptions current. A host without ports needs none: a new tap syncs it."""
        fanouts, checked = self.fanout_listener, -math.inf
        while True:
            if fanouts.wait_for_reconnect(0.5):
                self._sync.request_jittered()
            ids = sample_ids(self._observer().inventory())
            pause = TOPIC_CHECK_SECONDS if fanouts.kinds() >= ids.keys() else _RETRY_SECONDS
            # Topics are checked only after a successful sync, so that an outage adds no calls.
            if ids and self._sync.fetched_at > checked and time.monotonic() > checked + pause:
                with contextlib.suppress(Unavailable):
                    if fanouts.subscribe(ids, timeout):
                        self._sync.request()  # Something may have changed before we subscribed.
                checked = time.monotonic()
