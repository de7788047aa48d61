"""Reads and checks the config, and lists the child processes that it asks for."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from metadata_proxy.agents import workers
from metadata_proxy.agents.worker_spec import ListenAddress, WorkerContext, WorkerSpec
from metadata_proxy.config import options
from metadata_proxy.config.files import ConfigError
from metadata_proxy.config.settings import Settings, load
from metadata_proxy.http.server import WorkerApp
from metadata_proxy.master.children import Child, LogWriter, ReporterChild, Role, WsgiWorker
from metadata_proxy.master.listeners import parse_health_bind
from metadata_proxy.monitoring.health import service as health
from metadata_proxy.monitoring.logs import senders, writer
from metadata_proxy.sources.neutron import preload

LOG_WRITER = "log-writer"


@dataclass(frozen=True)
class ProcessPlan:
    settings: Settings
    log_levels: senders.Levels
    workers: Sequence[WorkerSpec]
    roles: Sequence[Role]

    @property
    def addresses(self) -> list[ListenAddress]:
        return [address for role in self.roles for address in role.addresses.values()]

    @property
    def handover_keys(self) -> set[str]:
        return {role.handover_key for role in self.roles if role.handover_key}

    def check_reload(self, new: "ProcessPlan") -> None:
        """Raise ConfigError if only a restart can apply the new plan."""
        has_same_services = new.settings.services == self.settings.services
        if not has_same_services or set(new.addresses) != set(self.addresses):
            raise ConfigError(
                "a change of services, serve_routers, state_path, metadata_proxy_socket or "
                "health_bind needs a restart"
            )
        running = {name: value for w in self.workers for name, value in w.fixed_options.items()}
        for worker in new.workers:
            for name, value in worker.fixed_options.items():
                if running.get(name) != value:
                    raise ConfigError(f"a change of {name} needs a restart")

    def with_new_roles_for(self, addresses: set[ListenAddress]) -> "ProcessPlan":
        """A plan that has the master replace the children that listen on these addresses.

        The master compares Roles by identity, so copying a Role makes its children outdated.
        """
        roles = [replace(r) if addresses & {*r.addresses.values()} else r for r in self.roles]
        return replace(self, roles=roles)


def read(argv: Sequence[str], program: str) -> ProcessPlan:
    """Raises ConfigError."""
    settings = load(argv, program, options.MASTER)
    writer.check(settings.conf)
    if settings.uses_broker:
        preload.driver(settings.conf)
    specs = workers.specs(settings)
    roles = [Role(LOG_WRITER, "metadata-proxy: log writer", LogWriter, singleton=True)]
    roles += [*map(_worker, specs), _health(settings)]
    if settings.report_interval and settings.conf.reporter == "child":
        roles.append(Role("reporter", "metadata-proxy: starting", ReporterChild, singleton=True))
    return ProcessPlan(settings, senders.levels(settings.conf), specs, roles)


def _worker(spec: WorkerSpec) -> Role:
    def prepare(child: Child) -> Callable[[], WorkerApp]:
        child.shared.processes.close()
        problems = child.shared.worker_problems
        return spec.prepare(
            WorkerContext(
                child.listeners,
                child.scoreboard_row,
                problems,
                child.reload_pending,
                child.handover,
            )
        )

    return Role(
        spec.name,
        spec.title,
        WsgiWorker,
        count=spec.count,
        singleton=spec.singleton,
        handover_key=spec.handover_key,
        addresses=spec.addresses,
        prepare=prepare,
        account=spec.account,
        keeps_privileges=spec.keeps_privileges,
        opens_all_files=spec.opens_all_files,
    )


def _health(settings: Settings) -> Role:
    folders = {service: settings.private_folder(service) for service in settings.worker_services}

    def prepare(child: Child) -> Callable[[], WorkerApp]:
        shared = child.shared.processes, child.shared.worker_problems
        return functools.partial(
            health.build,
            health.open_folders(folders),
            settings.services,
            settings.mode,
            child.listeners,
            *shared,
        )

    addresses = {
        service: ListenAddress(folder / health.SOCKET) for service, folder in folders.items()
    }
    if settings.conf.health_bind:
        addresses[health.PUBLIC] = parse_health_bind(settings.conf.health_bind)
    return Role(
        "health", "metadata-proxy: health", WsgiWorker, addresses=addresses, prepare=prepare
    )
