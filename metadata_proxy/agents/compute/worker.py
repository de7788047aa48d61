"""Describes the compute agent's worker, the DHCP worker of host and Calico mode, to the master."""

import dataclasses
import functools
from pathlib import Path

from metadata_proxy.agents import dhcp_service, metadata_settings
from metadata_proxy.agents.compute import state_file
from metadata_proxy.agents.compute.agent import ComputeAgent
from metadata_proxy.agents.compute.mode import MakeMode
from metadata_proxy.agents.compute.succession import Succession
from metadata_proxy.agents.worker_locks import WorkerLocks
from metadata_proxy.agents.worker_spec import WorkerContext, WorkerSpec
from metadata_proxy.config import accounts
from metadata_proxy.config.settings import Settings
from metadata_proxy.http.server import WorkerApp


def spec(settings: Settings, make_mode: MakeMode) -> WorkerSpec:
    conf = settings.conf
    user, group = conf.metadata_proxy_user, conf.metadata_proxy_group
    account = accounts.find(user, group) if user or group else None
    metadata = metadata_settings.parse(conf) if "metadata" in settings.services else None

    def build(folder: Path | None, locks: WorkerLocks, context: WorkerContext) -> WorkerApp:
        assert context.handover
        mode, succession = make_mode(context), Succession(context.handover, locks)
        agent = ComputeAgent(settings, mode, metadata, folder, succession)
        peer, listener = mode.control_plane, context.listeners["status"]
        app = dhcp_service.build(
            settings, peer, agent, listener, agent.http_listeners, agent.stop, agent.problems
        )
        return dataclasses.replace(app, prepare_restart=agent.prepare_restart)

    def prepare(locks: WorkerLocks) -> dhcp_service.BuildApp:
        path = settings.private_folder(dhcp_service.NAME) / settings.mode
        return functools.partial(build, state_file.open_folder(path, account), locks)

    shared = dhcp_service.worker_spec(settings, prepare)
    return dataclasses.replace(shared, account=account, singleton=False, handover_key=settings.mode)
