"""Join the etcd source and the routed services to the compute agent."""

import logging

from metadata_proxy.agents.compute import readiness, worker
from metadata_proxy.agents.compute.calico import gateways
from metadata_proxy.agents.compute.calico import settings as calico_settings
from metadata_proxy.agents.compute.calico.explainer import CalicoExplainer
from metadata_proxy.agents.compute.calico.services import RoutedServices
from metadata_proxy.agents.compute.explainer import DescribeOffer
from metadata_proxy.agents.compute.guest_table import GuestTable
from metadata_proxy.agents.compute.tap_pinner import TapDevices
from metadata_proxy.agents.compute.tap_server import TapServer
from metadata_proxy.agents.worker_spec import WorkerSpec
from metadata_proxy.config.settings import Settings
from metadata_proxy.model.port import Port
from metadata_proxy.monitoring.health import status
from metadata_proxy.runtime.thread_group import ThreadGroup
from metadata_proxy.runtime.upstream_health import UpstreamProbe
from metadata_proxy.sources.calico import settings as etcd_settings
from metadata_proxy.sources.calico.client import EtcdClient
from metadata_proxy.sources.calico.keys import Keys
from metadata_proxy.sources.calico.source import CalicoSource

LOG = logging.getLogger(__name__)

_NOT_IN_ETCD = (
    "etcd has no endpoint for host = {host}, but there are taps ({taps}); check `host` and "
    "openstack_region, or delete the taps if they are left over"
)


def spec(settings: Settings) -> WorkerSpec:
    services = RoutedServices(calico_settings.parse(settings.conf), "metadata" in settings.services)
    etcd, keys = etcd_settings.parse(settings.conf), Keys.of(settings)
    return worker.spec(settings, lambda _: CalicoMode(services, EtcdClient(etcd), keys))


class EtcdPeer:
    """Implements ControlPlane."""

    name = "etcd"

    def __init__(self, etcd: EtcdClient, keys: Keys) -> None:
        def ask() -> None:
            etcd.read(lambda session: session.count(keys.endpoints), status.PROBE_SECONDS)

        self._probe = UpstreamProbe([etcd.health], ask)

    def problems(self) -> dict[str, str]:
        return self._probe.problems()

    def liveness_error(self) -> str | None:
        return None  # Every read has a connection of its own, and a deadline.


class CalicoMode:
    """Implements ComputeMode."""

    source_name, is_routed = "etcd", True

    def __init__(self, services: RoutedServices, etcd: EtcdClient, keys: Keys) -> None:
        self._etcd, self._keys = etcd, keys
        self.control_plane, self.services = EtcdPeer(etcd, keys), services
        self.dns, self.domain = services.settings.dns, services.settings.dhcp_settings.domain
        self._without_route: set[str] = set()
        self._without_subnet: set[tuple[str, str]] = set()

    def drop_flow_bridge(self) -> None:
        """There is no switch."""

    def devices(self) -> TapDevices:
        return TapDevices(switch_instances=lambda: None)

    def open_source(self, threads: ThreadGroup) -> CalicoSource:
        self._source = CalicoSource(self._etcd, self._keys, threads)
        return self._source

    def ports_of(self, network_id: str) -> list[Port]:
        return []  # As with Calico's own agent, only the guests on this host have names.

    def explainer(self, server: TapServer, offer: DescribeOffer) -> CalicoExplainer:
        return CalicoExplainer(server, offer, self._source, self._keys.host)

    def serves_nobody(self, table: GuestTable) -> str | None:
        host, named = self._keys.host, _gateways(table)
        if named and len(missing := gateways.without_route(named)) == len(named):
            return f"{gateways.problem(missing[0])}; {gateways.FIX}"
        ports = [entry.handler.guest.port for entry in table.entries.values()]
        if ports and all(map(readiness.without_subnet, ports)):
            # Otherwise DHCP may be off on purpose for these guests.
            if self._source.has_no_subnets:
                return f"no guest is served: etcd has no subnet under {self._keys.subnets}"
            if unusable := [each for each in table.inventory.unusable if each.kind == "subnet"]:
                return f"no guest is served: {unusable[0]}"
        return readiness.serves_nobody(host, *table.snapshot(), table.unserved, _NOT_IN_ETCD)

    def on_synced(self, table: GuestTable) -> None:
        missing = {*gateways.without_route(_gateways(table))}
        for each in missing - self._without_route:
            LOG.warning("Guests are cut off: %s; %s", gateways.problem(each), gateways.FIX)
        self._without_route = missing
        ports = table.inventory.ports.values()
        problems = {(port.id, text) for port in ports if (text := readiness.without_subnet(port))}
        for port_id, problem in problems - self._without_subnet:
            LOG.warning("Port %s gets no lease: %s", port_id, problem)
        self._without_subnet = problems


def _gateways(table: GuestTable) -> set[str]:
    return {each for entry in table.entries.values() for each in entry.redirect.gateways}
