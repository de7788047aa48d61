"""One metadata worker, assembled after the fork."""

import contextlib
import socket
import threading
from collections.abc import Mapping

from metadata_proxy.agents.metadata.caching_lookup import Remembering
from metadata_proxy.agents.metadata.neutron_readiness import NeutronReadiness
from metadata_proxy.agents.metadata.port_lookup import Identifier
from metadata_proxy.config.settings import Settings
from metadata_proxy.http.server import Service
from metadata_proxy.model.constants import STOCK_NAMES
from metadata_proxy.monitoring.health import status
from metadata_proxy.monitoring.health.worker_problems import Findings
from metadata_proxy.protocols.metadata.app import App, Identify
from metadata_proxy.protocols.metadata.listener import guests_door
from metadata_proxy.protocols.metadata.nova import Nova
from metadata_proxy.protocols.metadata.nova_readiness import NovaReadiness
from metadata_proxy.protocols.metadata.settings import MetadataSettings
from metadata_proxy.runtime.thread_group import Crew
from metadata_proxy.runtime.upstream_health import Unavailable
from metadata_proxy.sources.neutron import ports
from metadata_proxy.sources.neutron.client import Client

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


def _connect(client: Client) -> None:
    """The first guest should not wait for the connection, and deployers' probes look for it."""
    with contextlib.suppress(Unavailable):
        ports.ping(client, _CONNECT_SECONDS)


def build(
    settings: Settings,
    own: MetadataSettings,
    listeners: Mapping[str, socket.socket],
    slot: int,
    findings: Findings,
) -> Service:
    client, nova = Client(settings.conf, f"{NAME}{slot}"), Nova(own.nova)
    threading.Thread(target=_connect, args=(client,), name="connect", daemon=True).start()
    crew, identifier = Crew(), Identifier(client)
    of_neutron, of_nova = NeutronReadiness(client, identifier), NovaReadiness(nova)
    identify: Identify = identifier.identify
    cached = None
    if own.cache_seconds:
        cached = Remembering(client, identifier, own.cache_seconds, f"{settings.host}.{NAME}{slot}")
        crew.start("pushes", cached.listen)
        identify = cached.identify
    identify = of_neutron.watching(identify)
    wedge = status.WedgeDetector(NAME, client.overdue_seconds)
    guests = guests_door([listeners["guests"]], App(identify, nova, of_nova.saw), own)

    def suspects() -> bool:
        return of_neutron.suspects() or of_nova.suspects()

    def problems() -> dict[str, str]:
        return of_neutron.problems() | of_nova.problems()

    if own.workers > 1:
        crew.start("findings", lambda: findings.publish(slot, suspects, problems))
    routes = status.routes(NAME, lambda: agent_state(settings, own), problems)
    return Service(
        doors=[guests, status.door(listeners["status"], routes)],
        trouble=lambda: wedge.trouble() or crew.trouble(),
        stop=lambda for_good: cached.pushes.close() if cached else None,
    )
