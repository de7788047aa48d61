"""Describes the network agent's worker in the built-in mode to the master."""

import asyncio
import dataclasses
import functools

from metadata_proxy.agents import dhcp_service
from metadata_proxy.agents.network.agent import NetworkAgent
from metadata_proxy.agents.network.builtin import settings as builtin_settings
from metadata_proxy.agents.network.builtin import unused_lines
from metadata_proxy.agents.network.builtin.driver import BuiltinDriver
from metadata_proxy.agents.network.builtin.guest_server import GuestServer
from metadata_proxy.agents.network.builtin.succession import NetworkSuccession
from metadata_proxy.agents.network.node_check import check_node
from metadata_proxy.agents.neutron_peer import NeutronPeer
from metadata_proxy.agents.worker_locks import WorkerLocks
from metadata_proxy.agents.worker_spec import WorkerContext, WorkerSpec
from metadata_proxy.config.settings import Settings
from metadata_proxy.http.server import WorkerApp
from metadata_proxy.privileged import dhcp_sockets, helper_usage
from metadata_proxy.runtime.thread_group import ThreadGroup

_HELPER_TIMEOUTS = 3


def spec(settings: Settings) -> WorkerSpec:
    own = builtin_settings.parse(settings.conf)

    def build(locks: WorkerLocks, context: WorkerContext) -> WorkerApp:
        assert context.handover
        neutron = NeutronPeer(settings, context)
        dhcp_sockets.restrict(dataclasses.asdict(own.network.driver))
        unused_lines.warn(own)
        server, threads = GuestServer(own, settings.host, context.handover), ThreadGroup()
        succession = NetworkSuccession(context.handover, locks, server)
        succession.inherit()
        agent = NetworkAgent(settings, own.network, neutron.client, BuiltinDriver(server))
        app = dhcp_service.build(
            settings,
            neutron,
            agent,
            context.listeners["status"],
            [server.http_listener],
            succession.stop,
        )
        # Until here, a failure leaves the previous worker serving.
        context.handover.take()
        threads.start("guests", lambda: asyncio.run(server.serve()))
        threads.start("hand-over", functools.partial(succession.run, agent.start))

        def liveness_error() -> str | None:
            if server.silent_seconds() > settings.child_timeout:
                return "its thread for DHCP and DNS is stuck"
            if helper_usage.silent_seconds() > _HELPER_TIMEOUTS * settings.child_timeout:
                return "its privileged helper does not respond"
            return threads.liveness_error() or app.liveness_error()

        return dataclasses.replace(app, liveness_error=liveness_error)

    return dataclasses.replace(
        dhcp_service.worker_spec(settings, lambda locks: functools.partial(build, locks)),
        singleton=False,
        handover_key="builtin",
        relies_on=("metadata",),
        # Root must replace files that dnsmasq and the stock agent have left.
        opens_all_files=True,
        check_node=functools.partial(check_node, settings),
    )
