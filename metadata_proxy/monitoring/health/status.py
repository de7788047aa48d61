"""The routes on a service's private socket, which the reporter and the health process use.

GET /state      what to report to Neutron; any answer at all shows that the service is alive
                (the reporter that holds the lock adds ?reporter, to show that it is working)
GET /problems   each failing part that keeps the service from working, with the reason
POST /reported  Neutron's reply to a heartbeat
"""

import socket
import time
from collections.abc import Callable, Mapping

import webob

from metadata_proxy.http.routes import Handler, Routes, json_reply
from metadata_proxy.http.server import HttpListener
from metadata_proxy.model.constants import OVN_SERVICE, STATUS_SOCKET
from metadata_proxy.monitoring.health import heartbeats
from metadata_proxy.runtime import agent_state

SOCKET = STATUS_SOCKET
PROBE_SECONDS = 2.5

_STUCK_SECONDS = 30


def overdue(service: str, interval: float, started: float) -> str | None:
    """Why this service's heartbeats are overdue, if they are. `started` is the agent's start."""
    accepted, asked = (
        time.monotonic() - max(started, event.read(service))
        for event in (agent_state.LAST_HEARTBEAT, agent_state.REPORTER_ASKED)
    )
    peer = "the southbound database" if service == OVN_SERVICE else "Neutron"
    return heartbeats.overdue(interval, accepted, asked, peer)


def routes(
    service: str,
    describe: Callable[[], Mapping[str, object]],
    problems: Callable[[], Mapping[str, str]],
    reported: Callable[[str], None] = lambda reply: None,
) -> dict[str, Handler]:
    def state(request: webob.Request) -> webob.Response:
        if "reporter" in request.GET:
            agent_state.REPORTER_ASKED.set(time.monotonic(), service)
        description = describe()
        registered = agent_state.is_registered(service, description["host"])
        return json_reply(
            {
                "agent_state": description,
                "heartbeat_age": agent_state.heartbeat_age(service) if registered else None,
                "reporter_age": agent_state.reporter_age(service),
            }
        )

    def take_reply(request: webob.Request) -> webob.Response:
        # The heartbeat may have carried the state of a worker from before a reload.
        host = request.json_body.get("host") or describe()["host"]
        agent_state.record_heartbeat(service, host)
        reported(request.json_body["reply"])
        return json_reply({})

    return {
        "GET /state": state,
        "GET /problems": lambda _: json_reply(problems()),
        "POST /reported": take_reply,
    }


def http_listener(listener: socket.socket, handlers: Mapping[str, Handler]) -> HttpListener:
    return HttpListener([listener], Routes(handlers), threads=8, deadline=4 * PROBE_SECONDS)


class StuckRpcDetector:
    """Detects RPC calls that stay blocked while heartbeats pass through the same broker.

    Otherwise a worker with a hung transport would look alive and answer only 503.
    """

    def __init__(
        self,
        service: str,
        overdue_seconds: Callable[[], float],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._service, self._overdue_seconds, self._clock = service, overdue_seconds, clock
        self._broker_seen_at: float | None = None

    def liveness_error(self) -> str | None:
        overdue, now = self._overdue_seconds(), self._clock()
        if not overdue:
            self._broker_seen_at = None
        elif self._broker_seen_at is None:
            if agent_state.LAST_HEARTBEAT.read(self._service) > now - overdue:
                self._broker_seen_at = now
        elif now - self._broker_seen_at > _STUCK_SECONDS:
            return "its calls to Neutron hang, although heartbeats get through"
        return None
