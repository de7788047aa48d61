"""The DHCP worker in host mode: its parts, its threads, and what it says of itself."""

import functools
import logging
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from metadata_proxy.agents.compute import metadata_listener, readiness, rule_sync, taps
from metadata_proxy.agents.compute.guest_table import GuestTable
from metadata_proxy.agents.compute.packet_loop import PacketLoop
from metadata_proxy.agents.compute.settings import HostSettings
from metadata_proxy.agents.compute.state_file import StateFile
from metadata_proxy.agents.compute.state_saver import StateSaver
from metadata_proxy.agents.compute.tap_lookup import TapLookup
from metadata_proxy.agents.compute.tap_pinner import TapDevices, TapPinner
from metadata_proxy.config.settings import Settings
from metadata_proxy.http.server import HttpListener
from metadata_proxy.monitoring import metrics
from metadata_proxy.privileged import nft_rules, system
from metadata_proxy.protocols.dhcp import policy
from metadata_proxy.protocols.dns.resolver import Resolver
from metadata_proxy.protocols.metadata.nova_readiness import NovaReadiness
from metadata_proxy.protocols.metadata.settings import MetadataSettings
from metadata_proxy.runtime.thread_group import ThreadGroup
from metadata_proxy.sources.neutron.client import RpcClient
from metadata_proxy.sources.neutron.source import NeutronSource

LOG = logging.getLogger(__name__)


def description(guest_table: GuestTable) -> dict[str, object]:
    """With no topic and its own agent type, Neutron lists it but schedules nothing on it."""
    networks = guest_table.inventory.networks.values()
    counts = {
        "networks": len(networks),
        "subnets": sum(len(network.subnets) for network in networks),
        "ports": len(guest_table.entries),
    }
    return {"topic": "N/A", "configurations": counts}


class ComputeAgent:
    """`local` holds the metadata service's settings, if guests get metadata from this worker."""

    def __init__(
        self,
        settings: Settings,
        own: HostSettings,
        local: MetadataSettings | None,
        client: RpcClient,
        folder: Path | None,
    ) -> None:
        self._settings, self._thread_group = settings, ThreadGroup()
        store, devices = StateFile(folder, settings.host, taps.epoch()), TapDevices()
        self._taps, self._is_synced = taps.TapMonitor(), False
        self._rule_sync = rule_sync.RuleSync(self._redirects, own)
        guest_table = self._guest_table = GuestTable(own, self._changed, local_metadata=bool(local))
        self._saver = StateSaver(lambda: store.save(*guest_table.snapshot()))
        self._pinner = TapPinner(guest_table, devices)
        present = self._taps.present()
        saved, states = store.load(devices.pins(present))
        self._has_saved = saved is not None
        guest_table.restore(present, saved or guest_table.inventory, states)
        self._pinner.update()
        source = self._source = NeutronSource(
            client, settings.host, own, guest_table, self._fetched, local_metadata=bool(local)
        )
        self._skipped: set[tuple[str, str]] = set()
        self._unmatched: set[taps.Tap] = set()
        if not self._has_saved:
            source.sync.request_urgent()

        sockets = rule_sync.open_service_sockets()
        datagrams, streams, listeners = (
            [each for name, each in sockets.items() if name.startswith(kind)]
            for kind in ("dns-udp", "dns-tcp", "http")
        )
        self._packet_loop = PacketLoop(sockets["frames"], guest_table, source.sync_pending)
        resolver = self._resolver = Resolver(
            guest_table.guest_at, lambda: guest_table.inventory, source.names, own.dns
        )
        identify = TapLookup(guest_table, devices, source.sync.for_guest).identify
        self.http_listeners: list[HttpListener] = []
        self._nova: NovaReadiness | None = None
        if local:
            self.http_listeners, self._nova = metadata_listener.http_listeners(
                listeners, guest_table.entry_at, identify, local
            )
        self._thread_group.start("responder", self._respond)
        self._rule_sync.start(self._thread_group)
        self._thread_group.start("resolver", functools.partial(resolver.run, datagrams, streams))
        self._thread_group.start("taps", self._follow_taps)
        self._thread_group.start("pins", self._pinner.run)
        self._thread_group.start("saver", self._saver.run)
        source.start(self._thread_group)

    def _respond(self) -> None:
        try:
            self._packet_loop.run()
        except OSError:
            if not self._rule_sync.closed:  # Closing deletes the device that it reads.
                raise

    def _redirects(self) -> dict[int, nft_rules.TapRedirect]:
        return {
            entry.redirect.redirect_id: entry.redirect
            for entry in self._guest_table.entries.values()
        }

    def _changed(self) -> None:
        self._rule_sync.changed.set()
        guest_table = self._guest_table
        metrics.GUESTS.set(len(guest_table.entries))
        metrics.UNMATCHED.set(len(readiness.unmatched(guest_table.inventory, guest_table.states)))
        metrics.UNUSABLE.set(len(guest_table.inventory.unusable) + len(guest_table.unserved))
        if self._is_synced:  # Until then the file knows at least as much as we do.
            self._saver.request()

    def _fetched(self) -> None:
        self._has_saved = self._is_synced = True
        self._pinner.changed.set()
        self._saver.request()
        unmatched = set(readiness.unmatched(*self._guest_table.snapshot()))
        if new := unmatched - self._unmatched:
            host, names = self._settings.host, readiness.names(new)
            LOG.warning("Neutron lists no usable port on host %s for %s", host, names)
        self._unmatched = unmatched
        present = [entry.handler.guest for entry in self._guest_table.entries.values()]
        skipped = {(g.port.id, reason) for g in present for reason in g.offer.extras.skipped}
        for port_id, reason in skipped - self._skipped:
            LOG.warning("Port %s: skipped the option %s", port_id, reason)
        self._skipped = skipped

    def _follow_taps(self) -> None:
        while True:
            self._taps.wait()
            time.sleep(0.005)  # Making a device takes several events.
            self._source.taps_changed(self._taps.present())
            # A tap's joining the switch shows only as a change of its flags.
            self._pinner.changed.set()
            self._rule_sync.devices_changed()

    def stop(self, final: bool) -> None:
        """In a reload the rules stay, and drop what they capture, until the next worker's come."""
        if final:
            self._rule_sync.close()
        self._saver.finish()
        self._source.hints.fanout_listener.close()

    def describe(self) -> dict[str, object]:
        return description(self._guest_table)

    def reported(self, reply: str) -> None:
        self._source.reported(reply)

    def readiness_error(self) -> str | None:
        sync, guest_table = self._source.sync, self._guest_table
        if not self._has_saved:
            return "first sync: waiting for Neutron's list" + f"; {sync.error}" * bool(sync.error)
        if self._rule_sync.applied is None:
            return self._rule_sync.error or "diverting guests' frames"
        return (
            self._rule_sync.error
            or sync.problem()
            or readiness.serves_nobody(
                self._settings.host, *guest_table.snapshot(), guest_table.unserved
            )
            or self._pinner.error
            or None
        )

    def problems(self) -> dict[str, str]:
        """What else keeps all guests from being served, by part."""
        checks = [self._rule_sync.problems, self._resolver.problems]
        checks += [self._nova.problems] if self._nova else []
        # In turn, their waits could outlast the probe's deadline.
        with ThreadPoolExecutor(len(checks), "problems") as pool:
            results = [pool.submit(check) for check in checks]
        return {part: why for each in results for part, why in each.result().items()}

    def liveness_error(self) -> str | None:
        if time.monotonic() - self._packet_loop.turned_at > self._settings.child_timeout:
            return "its responder is stuck"
        if self._rule_sync.is_stuck():
            return "its privileged helper does not answer"
        if not system.has_device(nft_rules.STACK):
            return f"its device {nft_rules.STACK} has been deleted"
        if self._guest_table.builder.last_redirect_id > nft_rules.MAX_REDIRECT_ID // 8 * 7:
            return "its private addresses are running out"
        return self._thread_group.liveness_error()

    def networks(self) -> list[dict[str, object]]:
        error = self._rule_sync.error or self._source.sync.error
        applied = self._rule_sync.applied or {}
        unusable = readiness.network_errors(
            *self._guest_table.snapshot(), self._guest_table.unserved
        )
        found: dict[str, list[bool]] = {network_id: [] for network_id in unusable}
        for entry in self._guest_table.entries.values():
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

    def offer(self, port_id: str) -> dict[str, object] | None:
        for guest in (entry.handler.guest for entry in self._guest_table.entries.values()):
            if guest.port.id == port_id:
                return policy.describe(guest.port, guest.offer, guest.network, guest.options)
        return None

    def resync(self, *, confirm_removal: bool) -> None:
        self._source.sync.request_urgent()
