"""The DHCP worker in host mode. It starts the parts, and reports their state and health."""

import functools
import logging
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from metadata_proxy.agents.compute import (
    guest_statuses,
    handover_state,
    metadata_listener,
    readiness,
    rule_sync,
    taps,
)
from metadata_proxy.agents.compute.change_log import ChangeLog
from metadata_proxy.agents.compute.departure import Departure
from metadata_proxy.agents.compute.drop_poller import DropPoller
from metadata_proxy.agents.compute.explainer import ComputeExplainer
from metadata_proxy.agents.compute.guest_table import GuestTable
from metadata_proxy.agents.compute.packet_loop import PacketLoop
from metadata_proxy.agents.compute.settings import HostSettings
from metadata_proxy.agents.compute.state_store import StateStore
from metadata_proxy.agents.compute.succession import Succession
from metadata_proxy.agents.compute.table_updater import TableUpdater
from metadata_proxy.agents.compute.tap_lookup import TapLookup
from metadata_proxy.agents.compute.tap_pinner import TapDevices, TapPinner
from metadata_proxy.config.settings import Settings
from metadata_proxy.http.server import HttpListener
from metadata_proxy.model.guest_status import GuestStatus
from metadata_proxy.model.port import Port
from metadata_proxy.model.port_source import PortQuery, PortSource
from metadata_proxy.monitoring import activity, metrics
from metadata_proxy.privileged import nft_rules, system
from metadata_proxy.privileged.links import LinkReader
from metadata_proxy.protocols.dhcp import policy
from metadata_proxy.protocols.dns.resolver import Resolver
from metadata_proxy.protocols.dns.zone_cache import ZoneCache
from metadata_proxy.protocols.metadata.nova_client import NovaClient
from metadata_proxy.protocols.metadata.nova_readiness import NovaReadiness
from metadata_proxy.protocols.metadata.settings import MetadataSettings
from metadata_proxy.runtime.thread_group import ThreadGroup
from metadata_proxy.sources.neutron.client import RpcClient
from metadata_proxy.sources.neutron.inventory import InventoryScope
from metadata_proxy.sources.neutron.source import NeutronSource

LOG = logging.getLogger(__name__)

# For this long after a hand-over, DHCP requests do not wait for a sync. The previous worker has
# kept the table current, and this worker's first sync must still connect to the broker.
_INHERITED_FRESH_SECONDS = 3


def description(table: GuestTable) -> dict[str, object]:
    """Return the heartbeat's state. It has no topic, so Neutron schedules no network here."""
    networks = table.inventory.networks.values()
    counts = {
        "networks": len(networks),
        "subnets": sum(len(network.subnets) for network in networks),
        "ports": len(table.entries),
    }
    return {"topic": "N/A", "configurations": counts}


class ComputeAgent:
    """Serves this host's guests. `metadata` is None if they get metadata from routers instead."""

    def __init__(
        self,
        settings: Settings,
        host_settings: HostSettings,
        metadata: MetadataSettings | None,
        client: RpcClient,
        folder: Path | None,
        succession: Succession,
    ) -> None:
        self._settings, self._threads, self._succession = settings, ThreadGroup(), succession
        self._taps = taps.TapMonitor()
        self._rule_sync = rule_sync.RuleSync(self._redirects, host_settings, succession.is_owner)
        self._change_log = ChangeLog()
        table = self._table = GuestTable(
            host_settings, self._changed, local_metadata=bool(metadata)
        )
        zones = ZoneCache(self._ports_of, host_settings.dhcp_settings.domain)
        store = self._store = StateStore(
            settings.host, folder, succession, table, self._rule_sync, zones
        )
        self._pinner = TapPinner(table, store.devices)
        is_inherited = store.load(self._taps.present)
        self._fresh_until = time.monotonic() + _INHERITED_FRESH_SECONDS if is_inherited else 0
        self._pinner.update()
        self._drop_poller = DropPoller(table, succession.is_owner)
        scope = InventoryScope(settings.host, not metadata, host_settings.dns.routed_only)
        self._source: PortSource = NeutronSource(
            client, scope, host_settings.timing, self._threads, hints=host_settings.fanout_hints
        )
        source, self._call_seconds = self._source, host_settings.timing.call
        self._updater = TableUpdater(source, table, self._on_synced, zones.expire)
        self._skipped: set[tuple[str, str]] = set()
        self._unmatched: set[taps.Tap] = set()
        if not store.has_inventory:
            source.refresh()

        succession.open_sockets()
        sockets = succession.sockets
        datagrams, streams, listeners = (
            [each for name, each in sockets.items() if name.startswith(kind)]
            for kind in ("dns-udp", "dns-tcp", "http")
        )
        self._packet_loop = PacketLoop(
            sockets["frames"], table, self._sync_pending, self._check_port
        )
        resolver = self._resolver = Resolver(
            store.guest_at, lambda: table.inventory, zones, host_settings.dns
        )
        self.http_listeners: list[HttpListener] = []
        self._nova: NovaReadiness | None = None
        nova = NovaClient(metadata.nova) if metadata else None
        self.finder = source
        self.explainer = ComputeExplainer(
            table, self._rule_sync, self.offer, self._update_activity, source, nova, settings.host
        )
        if metadata and nova:
            lookup = TapLookup(table, TapDevices(read=LinkReader().read), source.refresh_for_guest)
            self._threads.start("lookups", lookup.run)
            self.http_listeners, self._nova = metadata_listener.http_listeners(
                listeners, table.entry_at, lookup, nova, metadata
            )
        self._departure = Departure(
            succession,
            store,
            self._rule_sync,
            self._packet_loop,
            resolver,
            self._drop_poller,
            self._pinner,
        )
        self._threads.start("packets", self._departure.serve_frames)
        self._rule_sync.start(self._threads)
        self._threads.start("resolver", functools.partial(resolver.run, datagrams, streams))
        self._threads.start("taps", self._follow_taps)
        self._threads.start("pins", self._pinner.run)
        self._threads.start("saver", store.saver.run)
        self._threads.start("drops", self._drop_poller.run)
        self._threads.start("change log", self._change_log.run)
        self._threads.start("hand-over", self._departure.run)
        self._updater.start()

    def _sync_pending(self) -> bool:
        return self._source.sync_pending() and time.monotonic() > self._fresh_until

    def _check_port(self, port_id: str) -> bool:
        return self._source.check_port(port_id) and time.monotonic() > self._fresh_until

    def _ports_of(self, network_id: str) -> list[Port]:
        query, deadline = PortQuery(frozenset([network_id])), time.monotonic() + self._call_seconds
        return self._source.find_ports(query, deadline).result().ports

    def _redirects(self) -> dict[int, nft_rules.TapRedirect]:
        return {
            entry.redirect.redirect_id: entry.redirect for entry in self._table.entries.values()
        }

    def _changed(self) -> None:
        self._rule_sync.changed.set()
        table = self._table
        self._change_log.note(table.inventory, table.states)
        metrics.GUESTS.set(len(table.entries))
        metrics.UNMATCHED.set(len(readiness.unmatched(table.inventory, table.states)))
        metrics.UNUSABLE.set(len(table.inventory.unusable) + len(table.unserved))
        self._store.changed()

    def _on_synced(self) -> None:
        self._store.synced()
        self.explainer.note_sync()
        self._pinner.changed.set()
        unmatched = set(readiness.unmatched(*self._table.snapshot()))
        if new := unmatched - self._unmatched:
            host, names = self._settings.host, readiness.names(new)
            LOG.warning("Neutron lists no usable port on host %s for %s", host, names)
        self._unmatched = unmatched
        present = [entry.handler.guest for entry in self._table.entries.values()]
        skipped = {(g.port.id, reason) for g in present for reason in g.offer.extras.skipped}
        for port_id, reason in skipped - self._skipped:
            LOG.warning("Port %s: skipped the option %s", port_id, reason)
        self._skipped = skipped

    def _follow_taps(self) -> None:
        while True:
            self._taps.wait()
            time.sleep(0.005)  # Making a device takes several events.
            self._updater.taps_changed(self._taps.present())
            # When a tap joins the switch, the only event is a change of its flags.
            self._pinner.changed.set()
            self._rule_sync.devices_changed()

    def prepare_restart(self) -> None:
        """Do the slow part of `stop` early, while guests are still served."""
        self._source.close()

    def stop(self, final: bool) -> None:
        """Stop. Unless this is `final`, the rules and sockets stay for the next worker."""
        self._update_activity()  # What this worker has not recorded by its end is lost.
        if self._succession.wait_for_ownership() and final:
            self._rule_sync.close()
        self._store.saver.finish()
        self._source.close()
        if not final:
            self._departure.finish()
            self._update_activity()

    def describe(self) -> dict[str, object]:
        return description(self._table)

    def reported(self, reply: str) -> None:
        self._source.on_heartbeat(reply)

    def readiness_error(self) -> str | None:
        sync, table = self._source.status(), self._table
        if not self._store.has_inventory:
            return "; ".join(
                filter(None, ["first sync: waiting for Neutron's list", sync.last_error])
            )
        # The nftables table is usually created, empty, before the first guests are known.
        wanted, applied = self._redirects(), self._rule_sync.applied
        if applied is None or (wanted and wanted.keys().isdisjoint(applied)):
            cause = self._rule_sync.error or self._succession.problem()
            return cause or "setting up the nftables rules for guests' taps"
        return (
            self._rule_sync.error
            or sync.outage
            or readiness.serves_nobody(self._settings.host, *table.snapshot(), table.unserved)
            or self._pinner.error
            or self._succession.problem()
        )

    def problems(self) -> dict[str, str]:
        """Return the faults of the rules, DNS and Nova that fail all guests, by `/readyz` part."""
        checks = [self._rule_sync.problems, self._resolver.problems]
        checks += [self._nova.problems] if self._nova else []
        # The checks run in parallel, since together they could outlast the probe's deadline.
        with ThreadPoolExecutor(len(checks), "problems") as pool:
            results = [pool.submit(check) for check in checks]
        return {part: why for each in results for part, why in each.result().items()}

    def liveness_error(self) -> str | None:
        if time.monotonic() - self._packet_loop.last_iteration_at > self._settings.child_timeout:
            return "its packet loop is stuck"
        if self._rule_sync.is_stuck():
            return "its privileged helper does not answer"
        if not system.has_device(nft_rules.STACK):
            return f"its device {nft_rules.STACK} has been deleted"
        if handover_state.is_running_out(self._table.builder.last_redirect_id):
            return "its private addresses are running out"
        return self._threads.liveness_error()

    def networks(self) -> list[dict[str, object]]:
        error = self._rule_sync.error or self._source.status().last_error
        applied = self._rule_sync.applied or {}
        unusable = readiness.network_errors(*self._table.snapshot(), self._table.unserved)
        found: dict[str, list[bool]] = {network_id: [] for network_id in unusable}
        for entry in self._table.entries.values():
            in_place = applied.get(entry.redirect.redirect_id) == entry.redirect
            found.setdefault(entry.handler.guest.network.id, []).append(in_place)
            if refusal := self._rule_sync.refused.get(entry.redirect.redirect_id):
                unusable[entry.handler.guest.network.id] = f"{entry.tap.name}: {refusal}"

        def state(network_id: str) -> str:
            if network_id in unusable:
                return "failing"
            return "served" if all(found[network_id]) else "failing" if error else "pending"

        return [
            {
                "id": network_id,
                "state": state(network_id),
                "ports": len(ports),
                "pids": [],
                "error": unusable.get(network_id, error),
            }
            for network_id, ports in sorted(found.items())
        ]

    def _update_activity(self) -> None:
        self._drop_poller.refresh()
        self._packet_loop.recorder.flush()
        self._resolver.recorder.flush()

    def guests(self) -> list[GuestStatus]:
        self._update_activity()
        table, rules = self._table, self._rule_sync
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

    def offer(self, port_id: str) -> dict[str, object] | None:
        for guest in (entry.handler.guest for entry in self._table.entries.values()):
            if guest.port.id == port_id:
                return policy.describe(guest.port, guest.offer, guest.network, guest.options)
        return None

    def resync(self, *, confirm_removal: bool) -> None:
        self._source.refresh()
