"""Which children a config asks for. Everything that can be wrong with it is found here."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from metadata_proxy.agents import metadata_settings
from metadata_proxy.agents.metadata import agent as metadata
from metadata_proxy.config import options
from metadata_proxy.config.settings import Settings, load
from metadata_proxy.http.server import WorkerApp
from metadata_proxy.master.children import Child, LogWriter, ReporterChild, Role, WsgiWorker
from metadata_proxy.master.listeners import ListenAddress, parse_health_bind
from metadata_proxy.model.constants import STOCK_NAMES
from metadata_proxy.monitoring.health import service as health
from metadata_proxy.monitoring.health import status
from metadata_proxy.monitoring.logs import senders, writer
from metadata_proxy.sources.neutron import preload

LOG_WRITER = "log-writer"


@dataclass(frozen=True)
class ProcessPlan:
    settings: Settings
    log_levels: senders.Levels
    roles: Sequence[Role]

    @property
    def addresses(self) -> list[ListenAddress]:
        return [address for role in self.roles for address in role.addresses.values()]

    def renewing(self, addresses: set[ListenAddress]) -> "ProcessPlan":
        """A child is current while its Role is, so a copy of the Role has it replaced."""
        roles = [replace(r) if addresses & {*r.addresses.values()} else r for r in self.roles]
        return replace(self, roles=roles)


def read(argv: Sequence[str], program: str) -> ProcessPlan:
    """Raises ConfigError."""
    settings = load(argv, program, options.MASTER)
    writer.check(settings.conf)
    preload.driver(settings.conf)
    roles = [Role(LOG_WRITER, "metadata-proxy: log writer", LogWriter, singleton=True)]
    roles += [_SERVICES[name](settings) for name in settings.services]
    roles.append(_health(settings))
    if settings.report_interval and settings.conf.reporter == "child":
        roles.append(Role("reporter", "metadata-proxy: starting", ReporterChild, singleton=True))
    return ProcessPlan(settings, senders.levels(settings.conf), roles)


def _title(service: str) -> str:
    # Deployers' probes look for the stock name on a process that is connected to the broker.
    return f"metadata-proxy: {service} worker ({STOCK_NAMES[service]})"


def _metadata(settings: Settings) -> Role:
    own = metadata_settings.parse(settings.conf)

    def prepare(child: Child) -> Callable[[], WorkerApp]:
        child.shared.processes.close()
        return functools.partial(
            metadata.build,
            settings,
            own,
            child.listeners,
            child.scoreboard_row,
            child.shared.worker_problems,
        )

    addresses = {
        "guests": ListenAddress(own.socket, own.socket_mode, own.backlog),
        "status": ListenAddress(settings.private_folder(metadata.NAME) / status.SOCKET),
    }
    return Role(
        metadata.NAME,
        _title(metadata.NAME),
        WsgiWorker,
        count=own.workers,
        addresses=addresses,
        prepare=prepare,
        account=own.account,
    )


def _dhcp(settings: Settings) -> Role:
    # A master that serves only metadata should not carry this code, nor oslo.privsep.
    from metadata_proxy.master import dhcp_role

    return dhcp_role.role(settings, _title("dhcp"))


def _health(settings: Settings) -> Role:
    folders = {service: settings.private_folder(service) for service in settings.services}

    def prepare(child: Child) -> Callable[[], WorkerApp]:
        shared = child.shared.processes, child.shared.worker_problems
        return functools.partial(
            health.build, health.open_folders(folders), child.listeners, *shared
        )

    addresses = {
        service: ListenAddress(folder / health.SOCKET) for service, folder in folders.items()
    }
    if settings.conf.health_bind:
        addresses[health.PUBLIC] = parse_health_bind(settings.conf.health_bind)
    return Role(
        "health", "metadata-proxy: health", WsgiWorker, addresses=addresses, prepare=prepare
    )


_SERVICES = {metadata.NAME: _metadata, "dhcp": _dhcp}
