"""A DHCP worker's RPC client, with the checks of whether Neutron answers through it."""

from metadata_proxy.agents import dhcp_service
from metadata_proxy.agents.worker_spec import WorkerContext
from metadata_proxy.config.settings import Settings
from metadata_proxy.monitoring.health import status
from metadata_proxy.runtime.upstream_health import UpstreamProbe
from metadata_proxy.sources.neutron import port_finder
from metadata_proxy.sources.neutron.client import RpcClient


class NeutronPeer:
    """Implements ControlPlane."""

    name = "neutron"

    def __init__(self, settings: Settings, context: WorkerContext) -> None:
        # Workers that overlap in a hand-over must not share their queues' names and lock.
        process = f"{dhcp_service.NAME}{context.scoreboard_row if context.handover else ''}"
        client = self.client = RpcClient(settings.conf, process, one_sender=settings.host_mode)
        self._probe = UpstreamProbe(
            [client.broker, client.server], lambda: port_finder.ping(client, status.PROBE_SECONDS)
        )
        self._stuck_rpc = status.StuckRpcDetector(dhcp_service.NAME, client.overdue_seconds)

    def problems(self) -> dict[str, str]:
        return self._probe.problems()

    def liveness_error(self) -> str | None:
        return self._stuck_rpc.liveness_error()
