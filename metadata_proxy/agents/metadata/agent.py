"""Assemble one metadata worker. This runs after the fork."""

import contextlib
import socket
import threading
from collections.abc import Mapping

from metadata_proxy.agents.explaining.routes import explain_routes
from metadata_proxy.agents.metadata.caching_lookup import CachingLookup
from metadata_proxy.agents.metadata.explainer import MetadataExplainer
from metadata_proxy.agents.metadata.neutron_readiness import NeutronReadiness
from metadata_proxy.agents.metadata.port_lookup import PortLookup
from metadata_proxy.config.settings import Settings
from metadata_proxy.http.server import WorkerApp
from metadata_proxy.model.constants import STOCK_NAMES
from metadata_proxy.monitoring.health import guest_list, status
from metadata_proxy.monitoring.health.worker_problems import WorkerProblems
from metadata_proxy.protocols.metadata.app import MetadataApp
from metadata_proxy.protocols.metadata.listener import guest_listener
from metadata_proxy.protocols.metadata.nova_client import NovaClient
from metadata_proxy.protocols.metadata.nova_readiness import NovaReadiness
from metadata_proxy.protocols.metadata.settings import MetadataSettings
from metadata_proxy.runtime.thread_group import ThreadGroup
from metadata_proxy.runtime.upstream_health import Unavailable
from metadata_proxy.sources.neutron import port_finder
from metadata_proxy.sources.neutron.client import RpcClient
from metadata_proxy.sources.neutron.port_finder import NeutronPortFinder

NAME = "metadata"

# On a busy node, TLS and a quorum queue can take longer than a probe waits.
_CONNECT_SECONDS = 20


def agent_state(settings: Settings, metadata: MetadataSettings) -> dict[str, object]:
    """Return the heartbeat's state. The stock agent's type and host make it keep that entry."""
    return {
        "agent_type": settings.agent_type(NAME),
        "binary": STOCK_NAMES[NAME],
        "host": settings.host,
        "topic": "N/A",
        "configurations": {
            "metadata_proxy_socket": str(metadata.socket),
            "nova_metadata_host": ",".join(metadata.nova.hosts),
            "nova_metadata_port": metadata.nova.port,
            "log_agent_heartbeats": bool(settings.conf.agent.log_agent_heartbeats),
        },
    }


def _connect(client: RpcClient) -> None:
    """Connect at once, so that the first guest does not wait, and deployers' probes pass."""
    with contextlib.suppress(Unavailable):
        port_finder.ping(client, _CONNECT_SECONDS)


def build(
    settings: Settings,
    metadata: MetadataSettings,
    listeners: Mapping[str, socket.socket],
    scoreboard_row: int,
    worker_problems: WorkerProblems,
) -> WorkerApp:
    client, nova = RpcClient(settings.conf, f"{NAME}{scoreboard_row}"), NovaClient(metadata.nova)
    threading.Thread(target=_connect, args=(client,), name="connect", daemon=True).start()
    finder = NeutronPortFinder(client)
    threads, port_lookup = ThreadGroup(), PortLookup(finder)
    cached = None
    if metadata.cache_seconds:
        cached = CachingLookup(client, port_lookup, metadata.cache_seconds)
        threads.start("fanouts", cached.listen)
    of_neutron = NeutronReadiness(client, cached or port_lookup, port_lookup)
    of_nova, stuck_rpc = NovaReadiness(nova), status.StuckRpcDetector(NAME, client.overdue_seconds)
    guests = guest_listener(
        [listeners["guests"]], MetadataApp(of_neutron, nova, of_nova.record), metadata
    )

    def has_seen_failure() -> bool:
        return of_neutron.has_seen_failure() or of_nova.has_seen_failure()

    def problems() -> dict[str, str]:
        return of_neutron.problems() | of_nova.problems()

    if metadata.workers > 1:
        threads.start(
            "problems", lambda: worker_problems.publish(scoreboard_row, has_seen_failure, problems)
        )
    routes = status.routes(NAME, lambda: agent_state(settings, metadata), problems)
    routes |= guest_list.routes()
    routes |= explain_routes(MetadataExplainer(port_lookup, nova), finder)
    return WorkerApp(
        http_listeners=[guests, status.http_listener(listeners["status"], routes)],
        liveness_error=lambda: stuck_rpc.liveness_error() or threads.liveness_error(),
        stop=lambda final: cached.fanouts.close() if cached else None,
    )
