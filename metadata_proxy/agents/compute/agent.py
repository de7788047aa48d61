"""The DHCP worker in host mode: a tap server that has DHCP and DNS, with ports from Neutron."""

import logging
import time
from pathlib import Path

from metadata_proxy.agents.compute import (
    readiness,
    taps,
)
from metadata_proxy.agents.compute.explainer import ComputeExplainer
from metadata_proxy.agents.compute.guest_table import GuestTable
from metadata_proxy.agents.compute.host_services import HostServices
from metadata_proxy.agents.compute.settings import HostSettings
from metadata_proxy.agents.compute.succession import Succession
from metadata_proxy.agents.compute.tap_pinner import TapDevices
from metadata_proxy.agents.compute.tap_server import TapServer
from metadata_proxy.config.settings import Settings
from metadata_proxy.model.guest_status import GuestStatus
from metadata_proxy.model.port import Port
from metadata_proxy.model.port_source import PortQuery
from metadata_proxy.protocols.dhcp import policy
from metadata_proxy.protocols.dns.resolver import Resolver
from metadata_proxy.protocols.dns.zone_cache import ZoneCache
from metadata_proxy.protocols.metadata.settings import MetadataSettings
from metadata_proxy.sources.neutron.client import RpcClient
from metadata_proxy.sources.neutron.inventory import InventoryScope
from metadata_proxy.sources.neutron.source import NeutronSource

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
        self._settings, self._host_settings = settings, host_settings
        self._skipped: set[tuple[str, str]] = set()
        self._unmatched: set[taps.Tap] = set()
        zones = ZoneCache(self._ports_of, host_settings.dhcp_settings.domain)
        services = HostServices(host_settings, bool(metadata))
        server = self._server = TapServer(settings, services, self, folder, succession, zones)
        table, self._rule_sync = server.table, server.rules
        scope = InventoryScope(settings.host, not metadata, host_settings.dns.routed_only)
        source = NeutronSource(
            client, scope, host_settings.timing, server.threads, hints=host_settings.fanout_hints
        )
        self._table, self._source, self.finder = table, source, source
        self._resolver = Resolver(
            server.store.guest_at, lambda: table.inventory, zones, host_settings.dns
        )
        self.explainer = ComputeExplainer(server, self.offer, source, settings.host)
        server.start(source, metadata, self._on_synced, self._resolver)
        self.http_listeners = server.http_listeners

    def drop_flow_bridge(self) -> str:
        return self._host_settings.drop_flow_bridge

    def devices(self) -> TapDevices:
        return TapDevices()

    def _ports_of(self, network_id: str) -> list[Port]:
        deadline = time.monotonic() + self._host_settings.timing.call
        return self._source.find_ports(PortQuery(frozenset([network_id])), deadline).result().ports

    def _on_synced(self) -> None:
        self.explainer.note_sync()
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
        sync, table = self._source.status(), self._table
        if not self._server.store.has_inventory:
            return "; ".join(
                filter(None, ["first sync: waiting for Neutron's list", sync.last_error])
            )
        return self._server.readiness_error(
            sync.outage
            or readiness.serves_nobody(self._settings.host, *table.snapshot(), table.unserved)
        )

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
