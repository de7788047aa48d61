"""What the DHCP workers of all modes share: their start, and these routes on the status socket.

GET /networks        each network, with its state and last error
GET /guests          each guest, with its state and its last requests
GET /offer?port=ID   the addresses and options that DHCP offers that port
POST /resync         fetch everything from Neutron or etcd again

All also serve the routes of `explaining.routes`. Two more are of use only in dnsmasq mode:

POST /restart        restart the daemons of one network, or of all
GET /restart         the outcome of each requested restart
"""

import collections
import functools
import logging
import os
import socket
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol, runtime_checkable

import webob

from metadata_proxy.agents import helper_start
from metadata_proxy.agents.explaining.routes import explain_routes
from metadata_proxy.agents.worker_locks import WorkerLocks
from metadata_proxy.agents.worker_spec import ListenAddress, WorkerContext, WorkerSpec
from metadata_proxy.config.settings import Settings
from metadata_proxy.http.routes import Handler, json_reply
from metadata_proxy.http.server import HttpListener, WorkerApp
from metadata_proxy.model.diagnosis import Explainer
from metadata_proxy.model.guest_status import GuestStatus
from metadata_proxy.model.port_source import PortFinder
from metadata_proxy.monitoring import metrics
from metadata_proxy.monitoring.health import guest_list, status
from metadata_proxy.privileged import helper

LOG = logging.getLogger(__name__)

NAME = "dhcp"
_COUNT_SECONDS = 3

BuildApp = Callable[[WorkerContext], WorkerApp]


class ControlPlane(Protocol):
    """The peer from which a worker gets its ports."""

    @property
    def name(self) -> str: ...

    def problems(self) -> dict[str, str]:
        """Say why the peer does not answer, by `/readyz` part."""

    def liveness_error(self) -> str | None:
        """Say why only a new worker could reach the peer again."""


class DhcpAgent(Protocol):
    """What the routes need from the compute agent or the network agent."""

    @property
    def explainer(self) -> Explainer: ...

    @property
    def finder(self) -> PortFinder: ...

    def describe(self) -> dict[str, Any]:
        """This mode's part of the state that is reported to Neutron."""

    def reported(self, reply: str) -> None: ...

    def readiness_error(self) -> str | None: ...

    def liveness_error(self) -> str | None: ...

    def networks(self) -> list[dict[str, object]]: ...

    def guests(self) -> list[GuestStatus]: ...

    def offer(self, port_id: str) -> dict[str, object] | None: ...

    def resync(self, *, confirm_removal: bool) -> None: ...


@runtime_checkable
class RunsDaemons(Protocol):
    def restart(self, network_id: str | None) -> list[str] | None: ...

    def restarts(self) -> list[dict[str, object]]: ...


def _restart_routes(agent: DhcpAgent) -> dict[str, Handler]:
    if not isinstance(agent, RunsDaemons):
        return {"POST /restart": lambda _: json_reply(None)}
    return {
        "POST /restart": lambda request: json_reply(agent.restart(request.json_body["network"])),
        "GET /restart": lambda _: json_reply(agent.restarts()),
    }


def worker_spec(settings: Settings, prepare_agent: Callable[[WorkerLocks], BuildApp]) -> WorkerSpec:
    """The part of the spec that all modes share. `prepare_agent` has the master's privileges."""

    def prepare(context: WorkerContext, locks: WorkerLocks) -> Callable[[], WorkerApp]:
        return functools.partial(prepare_agent(locks), context)

    return WorkerSpec(
        NAME,
        addresses={"status": ListenAddress(settings.private_folder(NAME) / status.SOCKET)},
        prepare=functools.partial(helper_start.prepare, settings, NAME, prepare),
        singleton=True,
        check_node=helper_start.check_kernel,
        # Host mode removes its nftables rules only when the whole agent stops.
        fixed_options={"dhcp_mode": settings.mode},
        stock_name=settings.stock_name(NAME),
    )


def agent_state(settings: Settings, description: dict[str, Any]) -> dict[str, object]:
    configurations = description["configurations"] | {
        "dhcp_lease_duration": settings.conf.dhcp_lease_duration,
        "log_agent_heartbeats": bool(settings.conf.agent.log_agent_heartbeats),
    }
    return description | {
        "agent_type": settings.agent_type(NAME),
        "binary": settings.stock_name(NAME),
        "host": settings.host,
        "configurations": configurations,
    }


def _count_networks(agent: DhcpAgent) -> None:
    """Keep the `networks` metric current. Setting every state replaces an earlier worker's."""
    while True:
        try:
            counts = collections.Counter(each["state"] for each in agent.networks())
        except Exception:
            LOG.exception("Cannot count the networks for the metrics")
        else:
            for state in metrics.NETWORKS.columns:
                metrics.NETWORKS.set(counts[state], state)
        time.sleep(_COUNT_SECONDS)


def build(
    settings: Settings,
    control_plane: ControlPlane,
    agent: DhcpAgent,
    listener: socket.socket,
    http_listeners: Sequence[HttpListener] = (),
    stop: Callable[[bool], None] = lambda final: None,
    more_problems: Callable[[], dict[str, str]] = dict,
) -> WorkerApp:
    threading.Thread(target=_count_networks, args=(agent,), name="count", daemon=True).start()

    def problems() -> dict[str, str]:
        found = control_plane.problems() | more_problems()
        return found | ({"sync": why} if (why := agent.readiness_error()) else {})

    def resync(request: webob.Request) -> webob.Response:
        agent.resync(confirm_removal=request.json_body["confirm_removal"])
        return json_reply({})

    metadata_socket = os.path.abspath(settings.conf.metadata_proxy_socket or "")
    routes = status.routes(
        NAME, lambda: agent_state(settings, agent.describe()), problems, agent.reported
    )
    routes |= {
        "GET /networks": lambda _: json_reply(agent.networks()),
        "GET /offer": lambda request: json_reply(agent.offer(request.GET["port"])),
        "POST /resync": resync,
        **explain_routes(agent.explainer, agent.finder, metadata_socket, control_plane.name),
        **guest_list.routes(agent.guests),
        **_restart_routes(agent),
    }
    return WorkerApp(
        http_listeners=[*http_listeners, status.http_listener(listener, routes)],
        liveness_error=lambda: (
            helper.liveness_error() or agent.liveness_error() or control_plane.liveness_error()
        ),
        stop=stop,
    )
