"""The part of a compute worker that every mode shares: from the taps to their answers."""

import functools
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Protocol

from metadata_proxy.agents.compute import (
    guest_statuses,
    handover_state,
    metadata_listener,
    readiness,
    rule_sync,
    tap_links,
    taps,
)
from metadata_proxy.agents.compute.change_log import ChangeLog
from metadata_proxy.agents.compute.departure import Departure
from metadata_proxy.agents.compute.drop_poller import DropPoller
from metadata_proxy.agents.compute.guest_entry import TapServices
from metadata_proxy.agents.compute.guest_table import GuestTable
from metadata_proxy.agents.compute.packet_loop import PacketLoop
from metadata_proxy.agents.compute.router_advertiser import RouterAdvertiser
from metadata_proxy.agents.compute.state_store import StateStore
from metadata_proxy.agents.compute.succession import Succession
from metadata_proxy.agents.compute.table_updater import TableUpdater
from metadata_proxy.agents.compute.tap_lookup import TapLookup
from metadata_proxy.agents.compute.tap_pinner import TapDevices, TapPinner
from metadata_proxy.config.settings import Settings
from metadata_proxy.http.server import HttpListener
from metadata_proxy.model.guest_status import GuestStatus
from metadata_proxy.model.port_source import PortSource
from metadata_proxy.monitoring import activity, metrics
from metadata_proxy.privileged import nft_rules, system
from metadata_proxy.privileged.links import LinkReader
from metadata_proxy.protocols.dns.resolver import Resolver
from metadata_proxy.protocols.dns.zone_cache import ZoneCache
from metadata_proxy.protocols.metadata.nova_client import NovaClient
from metadata_proxy.protocols.metadata.nova_readiness import NovaReadiness
from metadata_proxy.protocols.metadata.settings import MetadataSettings
from metadata_proxy.runtime.thread_group import ThreadGroup

# For this long after a hand-over, DHCP requests do not wait for a sync. The previous worker has
# kept the table current, and this worker's first sync must still connect to its source.
_INHERITED_FRESH_SECONDS = 3


class DataPath(Protocol):
    """What a mode knows of how the taps are connected."""

    @property
    def source_name(self) -> str:
        """What messages call the place where the taps' ports are stored."""

    @property
    def is_routed(self) -> bool:
        """Whether the host is each guest's router, with no switch between them."""

    def drop_flow_bridge(self) -> str | None:
        """The bridge that needs drop flows; empty if none does, and None while that is unknown."""

    def devices(self) -> TapDevices: ...


class TapServer:
    """Creating one loads the guest table. Nothing is served until `start`.

    No tap is redirected while `may_redirect` is clear. Only a mode that has DNS passes `zones`.
    """

    def __init__(
        self,
        settings: Settings,
        services: TapServices,
        data_path: DataPath,
        folder: Path | None,
        succession: Succession,
        zones: ZoneCache | None = None,
    ) -> None:
        self._settings, self._succession, self._zones = settings, succession, zones
        self._data_path, self._change_log = data_path, ChangeLog(data_path.source_name)
        self.threads, self._taps = ThreadGroup(), taps.TapMonitor(addresses=data_path.is_routed)
        self._advertiser: RouterAdvertiser | None = None
        self.rules = rule_sync.RuleSync(
            self._redirects, data_path.drop_flow_bridge, succession.is_owner
        )
        self.may_redirect = threading.Event()
        self.may_redirect.set()
        table = self.table = GuestTable(services, self._changed)
        store = self.store = StateStore(
            settings.host, folder, succession, table, self.rules, zones, data_path.devices()
        )
        self._pinner = TapPinner(table, store.devices)
        self.is_inherited = store.load(self._present)
        self._fresh_until = time.monotonic() + _INHERITED_FRESH_SECONDS * self.is_inherited
        self._pinner.update()
        self._drop_poller = DropPoller(table, succession.is_owner)
        self.http_listeners: list[HttpListener] = []
        self.nova: NovaClient | None = None
        self._nova_readiness: NovaReadiness | None = None

    def start(
        self,
        source: PortSource,
        metadata: MetadataSettings | None,
        on_synced: Callable[[], None],
        resolver: Resolver | None = None,
    ) -> None:
        """`metadata` is None if guests get it elsewhere. `on_synced` is called after each sync."""
        table, succession, threads = self.table, self._succession, self.threads
        self._source, self._resolver = source, resolver

        def synced() -> None:
            self.store.synced()
            self._pinner.changed.set()
            on_synced()

        on_port_event = self._zones.expire if self._zones else lambda network_id, port_id: None
        self._updater = TableUpdater(source, table, synced, on_port_event)
        if not self.store.has_inventory:
            source.refresh()
        succession.open_sockets()
        loop = self._packet_loop = PacketLoop(
            succession.sockets["frames"], table, self._sync_pending, self._check_port
        )
        if metadata:
            self.nova = NovaClient(metadata.nova)
            devices, peer = TapDevices(read=LinkReader().read), self._data_path.source_name.lower()
            lookup = TapLookup(table, devices, source.refresh_for_guest, peer)
            threads.start("lookups", lookup.run)
            self.http_listeners, self._nova_readiness = metadata_listener.http_listeners(
                succession.sockets_of("http"), table.entry_at, lookup, self.nova, metadata
            )
        self._departure = Departure(
            succession, self.store, self.rules, loop, resolver, self._drop_poller, self._pinner
        )
        threads.start("packets", self._departure.serve_frames)
        self.rules.start(threads)
        if resolver:
            sockets = map(succession.sockets_of, ("dns-udp", "dns-tcp"))
            threads.start("resolver", functools.partial(resolver.run, *sockets))
        if self._data_path.is_routed:
            self._advertiser = RouterAdvertiser(table, self._is_redirected, loop.send)
            threads.start("advertiser", self._advertiser.run)
        threads.start("taps", self._follow_taps)
        threads.start("pins", self._pinner.run)
        threads.start("saver", self.store.saver.run)
        threads.start("drops", self._drop_poller.run)
        threads.start("change log", self._change_log.run)
        threads.start("hand-over", self._departure.run)
        self._updater.start()

    def _present(self) -> frozenset[taps.Tap]:
        found = self._taps.present()
        if self._data_path.is_routed:
            self.table.links_read(tap_links.read(found))
        return found

    def _is_redirected(self, redirect: nft_rules.TapRedirect) -> bool:
        applied = self.rules.applied or {}
        return self._succession.is_owner.is_set() and applied.get(redirect.redirect_id) == redirect

    def _sync_pending(self) -> bool:
        return self._source.sync_pending() and time.monotonic() > self._fresh_until

    def _check_port(self, port_id: str) -> bool:
        return self._source.check_port(port_id) and time.monotonic() > self._fresh_until

    def _redirects(self) -> dict[int, nft_rules.TapRedirect]:
        entries = self.table.entries.values() if self.may_redirect.is_set() else ()
        return {entry.redirect.redirect_id: entry.redirect for entry in entries}

    def has_all_rules(self) -> bool:
        return self.rules.applied == self._redirects()

    def _changed(self) -> None:
        self.rules.changed.set()
        if self._advertiser:
            self._advertiser.changed.set()
        table = self.table
        self._change_log.note(table.inventory, table.states)
        metrics.GUESTS.set(len(table.entries))
        metrics.UNMATCHED.set(len(readiness.unmatched(table.inventory, table.states)))
        metrics.UNUSABLE.set(len(table.inventory.unusable) + len(table.unserved))
        self.store.changed()

    def _follow_taps(self) -> None:
        while True:
            self._taps.wait()
            time.sleep(0.005)  # Making a device takes several events.
            self._updater.taps_changed(self._present())
            # When a tap joins the switch, the only event is a change of its flags.
            self._pinner.changed.set()
            self.rules.devices_changed()

    def stop(self, final: bool) -> bool:
        """Stop, and return whether the rules were removed.

        Unless this is `final`, the rules and sockets stay for the next worker.
        """
        self.update_activity()  # What this worker has not recorded by its end is lost.
        if removes_rules := self._succession.wait_for_ownership() and final:
            self.rules.close()
        self.store.saver.finish()
        self._source.close()
        if not final:
            self._departure.finish()
            self.update_activity()
        return removes_rules

    def readiness_error(self, source_error: str | None) -> str | None:
        """Say why guests are not served. `source_error` is the mode's own reason, if it has one."""
        # The nftables table is usually created, empty, before the first guests are known.
        wanted = {entry.redirect.redirect_id for entry in self.table.entries.values()}
        applied = self.rules.applied
        if applied is None or (wanted and wanted.isdisjoint(applied)):
            cause = self.rules.error or self._succession.problem()
            return cause or "setting up the nftables rules for guests' taps"
        return self.rules.error or source_error or self._pinner.error or self._succession.problem()

    def problems(self, *more: Callable[[], dict[str, str]]) -> dict[str, str]:
        """Return the faults that fail all guests, by `/readyz` part. `more` are further checks."""
        checks = [self.rules.problems, *more]
        checks += [self._nova_readiness.problems] if self._nova_readiness else []
        # The checks run in parallel, since together they could outlast the probe's deadline.
        with ThreadPoolExecutor(len(checks), "problems") as pool:
            results = [pool.submit(check) for check in checks]
        return {part: why for each in results for part, why in each.result().items()}

    def liveness_error(self) -> str | None:
        if time.monotonic() - self._packet_loop.last_iteration_at > self._settings.child_timeout:
            return "its packet loop is stuck"
        if self.rules.is_stuck():
            return "its privileged helper does not answer"
        if not system.has_device(nft_rules.STACK):
            return f"its device {nft_rules.STACK} has been deleted"
        if handover_state.is_running_out(self.table.builder.last_redirect_id):
            return "its private addresses are running out"
        return self.threads.liveness_error()

    def update_activity(self) -> None:
        """Record the requests and drops that have so far only been counted."""
        self._drop_poller.refresh()
        self._packet_loop.recorder.flush()
        if self._resolver:
            self._resolver.recorder.flush()

    def guests(self) -> list[GuestStatus]:
        self.update_activity()
        table, rules = self.table, self.rules
        facts = guest_statuses.HostFacts(
            *table.snapshot(),
            entries=table.entries,
            unserved=table.unserved,
            applied=rules.applied or {},
            refused=rules.refused,
            rule_error=rules.error,
            pin_error=self._pinner.error,
            local_metadata=bool(self.http_listeners),
        )
        return list(map(activity.TABLE.read().fill, guest_statuses.describe(facts)))
