"""Host mode: ports from Neutron, and taps that are attached to a switch."""

import functools
import time

import stevedore

from metadata_proxy.agents.compute import readiness, worker
from metadata_proxy.agents.compute import settings as compute_settings
from metadata_proxy.agents.compute.explainer import ComputeExplainer, DescribeOffer
from metadata_proxy.agents.compute.guest_table import GuestTable
from metadata_proxy.agents.compute.host_services import HostServices
from metadata_proxy.agents.compute.settings import HostSettings
from metadata_proxy.agents.compute.tap_pinner import TapDevices
from metadata_proxy.agents.compute.tap_server import TapServer
from metadata_proxy.agents.neutron_peer import NeutronPeer
from metadata_proxy.agents.worker_spec import WorkerContext, WorkerSpec
from metadata_proxy.config.settings import Settings
from metadata_proxy.model.port import Port
from metadata_proxy.model.port_source import PortQuery
from metadata_proxy.runtime.thread_group import ThreadGroup
from metadata_proxy.sources.neutron.inventory import InventoryScope
from metadata_proxy.sources.neutron.source import NeutronSource


def spec(settings: Settings) -> WorkerSpec:
    # Load the executor now: after changing user, the worker may be unable to read the installation.
    stevedore.DriverManager("oslo.messaging.executors", "threading")
    own = compute_settings.parse(settings.conf)
    return worker.spec(settings, functools.partial(HostMode, settings, own))


class HostMode:
    """Implements ComputeMode."""

    source_name, is_routed = "Neutron", False

    def __init__(self, settings: Settings, own: HostSettings, context: WorkerContext) -> None:
        self._host, self._own = settings.host, own
        self.control_plane = NeutronPeer(settings, context)
        self.services = HostServices(own, "metadata" in settings.services)
        self.dns, self.domain = own.dns, own.dhcp_settings.domain

    def drop_flow_bridge(self) -> str:
        return self._own.drop_flow_bridge

    def devices(self) -> TapDevices:
        return TapDevices()

    def open_source(self, threads: ThreadGroup) -> NeutronSource:
        own, client = self._own, self.control_plane.client
        scope = InventoryScope(self._host, not self.services.metadata, own.dns.routed_only)
        self._source = NeutronSource(client, scope, own.timing, threads, hints=own.fanout_hints)
        return self._source

    def ports_of(self, network_id: str) -> list[Port]:
        deadline = time.monotonic() + self._own.timing.call
        return self._source.find_ports(PortQuery(frozenset([network_id])), deadline).result().ports

    def explainer(self, server: TapServer, offer: DescribeOffer) -> ComputeExplainer:
        return ComputeExplainer(server, offer, self._source, self._host)

    def serves_nobody(self, table: GuestTable) -> str | None:
        return readiness.serves_nobody(self._host, *table.snapshot(), table.unserved)

    def on_synced(self, table: GuestTable) -> None:
        pass
