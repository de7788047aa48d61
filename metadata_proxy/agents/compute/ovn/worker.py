"""Describes the OVN worker to the master, and gives it its routes."""

import functools
from collections.abc import Callable
from pathlib import Path

from metadata_proxy.agents import helper_start
from metadata_proxy.agents.compute import state_file
from metadata_proxy.agents.compute.ovn import probe_socket
from metadata_proxy.agents.compute.ovn import settings as ovn_settings
from metadata_proxy.agents.compute.ovn.agent import OvnAgent
from metadata_proxy.agents.compute.succession import Succession
from metadata_proxy.agents.explaining.routes import explain_routes
from metadata_proxy.agents.worker_locks import WorkerLocks
from metadata_proxy.agents.worker_spec import ListenAddress, WorkerContext, WorkerSpec
from metadata_proxy.config.settings import Settings
from metadata_proxy.http.server import WorkerApp
from metadata_proxy.model.constants import OVN_SERVICE
from metadata_proxy.monitoring.health import guest_list, status
from metadata_proxy.privileged import helper


def spec(settings: Settings) -> WorkerSpec:
    own, private = ovn_settings.parse(settings.conf), settings.private_folder(OVN_SERVICE)

    def build(context: WorkerContext, locks: WorkerLocks, folder: Path | None) -> WorkerApp:
        assert context.handover
        agent = OvnAgent(settings, own, folder, Succession(context.handover, locks))
        routes = {
            **status.routes(OVN_SERVICE, agent.describe, agent.problems),
            **explain_routes(agent.explainer, agent.source),
            **guest_list.routes(agent.guests),
        }
        return WorkerApp(
            http_listeners=[
                *agent.server.http_listeners,
                status.http_listener(context.listeners["status"], routes),
                probe_socket.http_listener(context.listeners["probe"]),
            ],
            liveness_error=lambda: helper.liveness_error() or agent.server.liveness_error(),
            stop=agent.stop,
            prepare_stop=agent.prepare_stop,
        )

    def prepare(context: WorkerContext, locks: WorkerLocks) -> Callable[[], WorkerApp]:
        folder = state_file.open_folder(private / "host", None)
        return functools.partial(build, context, locks, folder)

    return WorkerSpec(
        OVN_SERVICE,
        addresses={
            "status": ListenAddress(private / status.SOCKET),
            "probe": ListenAddress(probe_socket.own_path(own.metadata.socket), mode=0o666),
        },
        prepare=functools.partial(helper_start.prepare, settings, OVN_SERVICE, prepare),
        handover_key=OVN_SERVICE,
        # Open vSwitch's socket and OVN's keys usually belong to other users.
        opens_all_files=True,
        check_node=helper_start.check_kernel,
    )
