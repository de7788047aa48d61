"""Describes the compute agent's worker, the DHCP worker of host mode, to the master."""

import dataclasses
import functools
from pathlib import Path

import stevedore

from metadata_proxy.agents import dhcp_service, metadata_settings
from metadata_proxy.agents.compute import settings as compute_settings
from metadata_proxy.agents.compute import state_file
from metadata_proxy.agents.compute.agent import ComputeAgent
from metadata_proxy.agents.compute.succession import Succession
from metadata_proxy.agents.worker_locks import WorkerLocks
from metadata_proxy.agents.worker_spec import WorkerContext, WorkerSpec
from metadata_proxy.config import accounts
from metadata_proxy.config.settings import Settings
from metadata_proxy.http.server import WorkerApp
from metadata_proxy.sources.neutron.client import RpcClient


def spec(settings: Settings) -> WorkerSpec:
    conf = settings.conf
    user, group = conf.metadata_proxy_user, conf.metadata_proxy_group
    account = accounts.find(user, group) if user or group else None
    # Load the executor now: after changing user, the worker may be unable to read the installation.
    stevedore.DriverManager("oslo.messaging.executors", "threading")
    host_settings = compute_settings.parse(conf)
    metadata = metadata_settings.parse(conf) if "metadata" in settings.services else None

    def build(
        folder: Path | None, locks: WorkerLocks, context: WorkerContext, client: RpcClient
    ) -> WorkerApp:
        assert context.handover
        succession = Succession(context.handover, locks)
        agent = ComputeAgent(settings, host_settings, metadata, client, folder, succession)
        listener = context.listeners["status"]
        app = dhcp_service.build(
            settings, client, agent, listener, agent.http_listeners, agent.stop, agent.problems
        )
        return dataclasses.replace(app, prepare_restart=agent.prepare_restart)

    def prepare(locks: WorkerLocks) -> dhcp_service.BuildApp:
        path = settings.private_folder(dhcp_service.NAME) / "host"
        return functools.partial(build, state_file.open_folder(path, account), locks)

    shared = dhcp_service.worker_spec(settings, "host", prepare)
    return dataclasses.replace(shared, account=account, singleton=False, handover_key="host")
