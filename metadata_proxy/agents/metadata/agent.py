"""One metadata worker, assembled after the fork."""

import contextlib
import socket
import threading
from collections.abc import Mapping

from metadata_proxy.agents.metadata.caching_lookup import CachingLookup
from metadata_proxy.agents.metadata.neutron_readiness import NeutronReadiness
from metadata_proxy.agents.metadata.port_lookup import PortLookup
from metadata_proxy.config.settings import Settings
from metadata_proxy.http.server import WorkerApp
from metadata_proxy.model.constants import STOCK_NAMES
from metadata_proxy.monitoring.health import status
from metadata_proxy.monitoring.health.worker_problems import WorkerProblems
from metadata_proxy.protocols.metadata.app import Identify, MetadataApp
from metadata_proxy.protocols.metadata.listener import guest_listener
from metadata_proxy.protocols.metadata.nova import NovaClient
from metadata_proxy.protocols.metadata.nova_readiness import NovaReadiness
from metadata_proxy.protocols.metadata.settings import MetadataSettings
from metadata_proxy.runtime.thread_group import ThreadGroup
from metadata_proxy.runtime.upstream_health import Unavailable
from metadata_proxy.sources.neutron import ports
from metadata_proxy.sources.neutron.client import RpcClient

NAME = "metadata"

# On a busy node, TLS and a quorum queue can take longer than a probe waits.
_CONNECT_SECONDS = 20


def agent_state(settings: Settings, own: MetadataSettings) -> dict[str, object]:
    """The type and host are the key of the stock agent's row, which this takes over."""
    return {
        "agent_type": settings.agent_type(NAME),
        "binary": STOCK_NAMES[NAME],
        "host": settings.host,
        "topic": "N/A",
        "configurations": {
            "metadata_proxy_socket": str(own.socket),
            "nova_metadata_host": own.nova.host,
            "nova_metadata_port": own.nova.port,
            "log_agent_heartbeats": bool(settings.conf.agent.log_agent_heartbeats),
        },
    }


def _connect(client: RpcClient) -> None:
    """The first guest should not wait for the connection, and deployers' probes look for it."""
    with contextlib.suppress(Unavailable):
        ports.ping(client, _CONNECT_SECONDS)


def build(
    settings: Settings,
    own: MetadataSettings,
    listeners: Mapping[str, socket.socket],
    scoreboard_row: int,
    worker_problems: WorkerProblems,
) -> WorkerApp:
    client, nova = RpcClient(settings.conf, f"{NAME}{scoreboard_row}"), NovaClient(own.nova)
    threading.Thread(target=_connect, args=(client,), name="connect", daemon=True).start()
    thread_group, port_lookup = ThreadGroup(), PortLookup(client)
    of_neutron, of_nova = NeutronReadiness(client, port_lookup), NovaReadiness(nova)
    identify: Identify = port_lookup.identify
    cached = None
    if own.cache_seconds:
        cached = CachingLookup(
            client, port_lookup, own.cache_seconds, f"{settings.host}.{NAME}{scoreboard_row}"
        )
        thread_group.start("pushes", cached.listen)
        identify = cached.identify
    identify = of_neutron.watching(identify)
    wedge = status.StuckRpcDetector(NAME, client.overdue_seconds)
    guests = guest_listener([listeners["guests"]], MetadataApp(identify, nova, of_nova.saw), own)

    def suspects() -> bool:
        return of_neutron.suspects() or of_nova.suspects()

    def problems() -> dict[str, str]:
        return of_neutron.problems() | of_nova.problems()

    if own.workers > 1:
        thread_group.start(
            "findings", lambda: worker_problems.publish(scoreboard_row, suspects, problems)
        )
    routes = status.routes(NAME, lambda: agent_state(settings, own), problems)
    return WorkerApp(
        http_listeners=[guests, status.http_listener(listeners["status"], routes)],
        liveness_error=lambda: wedge.liveness_error() or thread_group.liveness_error(),
        stop=lambda final: cached.fanout_listener.close() if cached else None,
    )
