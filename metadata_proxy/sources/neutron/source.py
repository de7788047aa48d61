"""The part of host mode that talks to Neutron. It needs no device and no privilege."""

import functools
import random
import time
from collections.abc import Callable

from metadata_proxy.agents.compute import tap_state
from metadata_proxy.agents.compute.guest_table import GuestTable
from metadata_proxy.agents.compute.settings import HostSettings
from metadata_proxy.agents.compute.taps import Tap
from metadata_proxy.model.port import Port
from metadata_proxy.protocols.dns.zone_cache import ZoneCache
from metadata_proxy.runtime.thread_group import ThreadGroup
from metadata_proxy.sources.neutron import inventory, routing
from metadata_proxy.sources.neutron.change_filter import ChangeFilter
from metadata_proxy.sources.neutron.client import RpcClient
from metadata_proxy.sources.neutron.sync_scheduler import SyncScheduler

# Without hints, a guest's request causes a sync if the last is older than this.
UNHINTED_SECONDS = 5

_FIRST_LOOK_AGAIN = 0.5


class NeutronSource:
    """`fetched` is called after each sync, which has changed the roster by then."""

    def __init__(
        self,
        client: RpcClient,
        host: str,
        own: HostSettings,
        guest_table: GuestTable,
        fetched: Callable[[], None],
        *,
        local_metadata: bool,
    ) -> None:
        self._client, self._host, self._own = client, host, own
        self._guest_table, self._fetched, self._local_metadata = (
            guest_table,
            fetched,
            local_metadata,
        )
        self.sync = SyncScheduler(self._fetch, own.timing)
        self.names = ZoneCache(self._ports_of, own.dhcp_settings.domain)
        routed_only = own.dns.routed_only
        owners = inventory.gateway_owners(with_gateways=not local_metadata, routed_only=routed_only)
        owners += [routing.ROUTER_GATEWAY] * routed_only
        self.hints = ChangeFilter(
            client, host, owners, lambda: guest_table.inventory, self.sync, self.names
        )

    def start(self, thread_group: ThreadGroup) -> None:
        # What the disk knows can be served meanwhile, so after a power cut hosts take turns.
        lacks_routes = self._own.dns.routed_only and not self._guest_table.inventory.routed_subnets
        if self._guest_table.awaited() or self._guest_table.may_be_outdated() or lacks_routes:
            self.sync.request_urgent()
        thread_group.start("sync", self.sync.run)
        if self._own.hints:
            thread_group.start("hints", functools.partial(self.hints.run, self._own.timing.call))

    def _fetch(self, seconds: float) -> float | None:
        there_before = self._guest_table.taps
        with self.hints.fetching():
            found = inventory.fetch(
                self._client,
                self._host,
                seconds,
                with_gateways=not self._local_metadata,
                routed_only=self._own.dns.routed_only,
                last=self._guest_table.inventory,
            )
            self._guest_table.fetched(found, there_before)
        self._fetched()
        times = [state.unmatched_since for state in self._guest_table.awaited()]
        if not (known := [since for since in times if since is not None]):
            return None
        # Waiting as long as the newest tap has waited doubles the pause, for each tap by itself.
        waited = time.monotonic() - max(known)
        pause = min(waited, tap_state.FOREIGN_SECONDS - waited)
        return max(_FIRST_LOOK_AGAIN, pause) * random.uniform(1, 1.1)

    def _ports_of(self, network_id: str) -> list[Port]:
        return inventory.get_ports(
            self._client, {"network_id": [network_id]}, self._own.timing.call
        )

    def taps_changed(self, taps: frozenset[Tap]) -> None:
        if taps != (before := self._guest_table.taps):
            self._guest_table.taps_changed(taps)
            if taps - before:
                self.sync.request_urgent()

    def reported(self, reply: str) -> None:
        self.sync.heartbeat_at = time.monotonic()
        if reply == "revived":
            self.sync.request_jittered()

    def sync_pending(self) -> bool:
        """A guest is asking. Returns whether its answer should wait for a sync."""
        is_old = time.monotonic() > self.sync.fetched_at + UNHINTED_SECONDS
        if self.sync.is_outdated or (is_old and not self.hints.listening()):
            self.sync.for_guest()
        return self.sync.worth_waiting()
