"""Describes the metadata agent's workers to the master."""

import functools
from collections.abc import Callable

from metadata_proxy.agents import metadata_settings
from metadata_proxy.agents.metadata import agent, socket_access
from metadata_proxy.agents.worker_spec import ListenAddress, WorkerContext, WorkerSpec
from metadata_proxy.config.settings import Settings
from metadata_proxy.http.server import WorkerApp
from metadata_proxy.monitoring.health import status


def spec(settings: Settings) -> WorkerSpec:
    metadata_settings.require_routers(settings.conf)
    metadata = metadata_settings.parse(settings.conf)
    guests = ListenAddress(metadata.socket, metadata.socket_mode, metadata.backlog)
    group_named = bool(settings.conf.metadata_proxy_group)
    haproxy = socket_access.haproxy_account(metadata.account, group_named=group_named)

    def prepare(context: WorkerContext) -> Callable[[], WorkerApp]:
        return lambda: agent.build(
            settings, metadata, context.listeners, context.scoreboard_row, context.worker_problems
        )

    return WorkerSpec(
        agent.NAME,
        addresses={
            "guests": guests,
            "status": ListenAddress(settings.private_folder(agent.NAME) / status.SOCKET),
        },
        prepare=prepare,
        count=metadata.workers,
        account=metadata.account,
        socket_checks={guests: functools.partial(socket_access.problem, metadata.socket, haproxy)},
    )
