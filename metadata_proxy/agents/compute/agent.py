"""The DHCP worker on a compute host: a tap server that has DHCP and DNS, with a mode's ports."""

import logging
from pathlib import Path

from metadata_proxy.agents.compute import readiness, taps
from metadata_proxy.agents.compute.guest_table import GuestTable
from metadata_proxy.agents.compute.mode import ComputeMode
from metadata_proxy.agents.compute.succession import Succession
from metadata_proxy.agents.compute.tap_server import TapServer
from metadata_proxy.config.settings import Settings
from metadata_proxy.model.guest_status import GuestStatus
from metadata_proxy.protocols.dhcp import policy
from metadata_proxy.protocols.dns.resolver import Resolver
from metadata_proxy.protocols.dns.zone_cache import ZoneCache
from metadata_proxy.protocols.metadata.settings import MetadataSettings

LOG = logging.getLogger(__name__)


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
    """Serves this host's guests. `metadata` is None if they get metadata elsewhere."""

    def __init__(
        self,
        settings: Settings,
        mode: ComputeMode,
        metadata: MetadataSettings | None,
        folder: Path | None,
        succession: Succession,
    ) -> None:
        self._settings, self._mode = settings, mode
        self._skipped: set[tuple[str, str]] = set()
        self._unmatched: set[taps.Tap] = set()
        zones = ZoneCache(mode.ports_of, mode.domain)
        server = self._server = TapServer(settings, mode.services, mode, folder, succession, zones)
        table, self._rule_sync = server.table, server.rules
        source = mode.open_source(server.threads)
        self._table, self._source, self.finder = table, source, source
        self._resolver = Resolver(server.store.guest_at, lambda: table.inventory, zones, mode.dns)
        self.explainer = mode.explainer(server, self.offer)
        server.start(source, metadata, self._on_synced, self._resolver)
        self.http_listeners = server.http_listeners

    def _on_synced(self) -> None:
        self.explainer.note_sync()
        self._mode.on_synced(self._table)
        unmatched = set(readiness.unmatched(*self._table.snapshot()))
        if new := unmatched - self._unmatched:
            details = self._mode.source_name, self._settings.host, readiness.names(new)
            LOG.warning("%s lists no usable port on host %s for %s", *details)
        self._unmatched = unmatched
        present = [entry.handler.guest for entry in self._table.entries.values()]
        skipped = {(g.port.id, reason) for g in present for reason in g.offer.extras.skipped}
        for port_id, reason in skipped - self._skipped:
            LOG.warning("Port %s: skipped the option %s", port_id, reason)
        self._skipped = skipped

    def prepare_restart(self) -> None:
        """Do the slow part of `stop` early, while guests are still served."""
        self._source.close()

    def stop(self, final: bool) -> None:
        self._server.stop(final)

    def describe(self) -> dict[str, object]:
        return description(self._table)

    def reported(self, reply: str) -> None:
        self._source.on_heartbeat(reply)

    def readiness_error(self) -> str | None:
        sync = self._source.status()
        if not self._server.store.has_inventory:
            waiting = f"first sync: waiting for {self._mode.source_name}'s list"
            return "; ".join(filter(None, [waiting, sync.last_error]))
        return self._server.readiness_error(sync.outage or self._mode.serves_nobody(self._table))

    def problems(self) -> dict[str, str]:
        return self._server.problems(self._resolver.problems)

    def liveness_error(self) -> str | None:
        return self._server.liveness_error()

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

    def guests(self) -> list[GuestStatus]:
        return self._server.guests()

    def offer(self, port_id: str) -> dict[str, object] | None:
        for guest in (entry.handler.guest for entry in self._table.entries.values()):
            if guest.port.id == port_id:
                return policy.describe(guest.port, guest.offer, guest.network, guest.options)
        return None

    def resync(self, *, confirm_removal: bool) -> None:
        self._source.refresh()
