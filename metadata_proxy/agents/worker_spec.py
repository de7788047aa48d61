"""What an agent tells the master about its worker processes, and what a worker gets in return."""

import socket
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from metadata_proxy.config.files import ConfigError
from metadata_proxy.http.server import WorkerApp
from metadata_proxy.model.account import Account
from metadata_proxy.model.constants import STOCK_NAMES
from metadata_proxy.monitoring.health.worker_problems import WorkerProblems
from metadata_proxy.runtime.handover import Handover


class AlreadyInUse(ConfigError):
    """Another process holds a socket or folder that the config names.

    A later start may succeed: the holder may be our own last run, held up by a stalled disk.
    """


@dataclass(frozen=True)
class ListenAddress:
    """A unix socket's path, or a host and port. A reload may change `mode` and `backlog`."""

    where: Path | tuple[str, int]
    mode: int = field(default=0o600, compare=False)
    backlog: int = field(default=128, compare=False)

    def __str__(self) -> str:
        return str(self.where) if isinstance(self.where, Path) else "{}:{}".format(*self.where)


@dataclass(frozen=True)
class WorkerContext:
    """What one worker process gets from the master."""

    # The listening sockets, under the keys of WorkerSpec.addresses.
    listeners: Mapping[str, socket.socket]
    scoreboard_row: int
    worker_problems: WorkerProblems
    # Whether the master rolls a reload back if this worker fails to start.
    reload_pending: bool
    # Set if the worker's spec has a `handover_key`.
    handover: Handover | None = None


@dataclass(frozen=True)
class WorkerSpec:
    """Describes the workers of one service.

    A spec is made in the master, so making one must not connect to anything or start a thread.
    """

    name: str
    addresses: Mapping[str, ListenAddress]
    # Runs after the fork, with the master's privileges. The function that it returns builds the
    # app, and runs once the worker has dropped those privileges and become `account`.
    prepare: Callable[[WorkerContext], Callable[[], WorkerApp]]
    count: int = 1
    # Whether the old worker must exit before its replacement starts.
    singleton: bool = False
    # If set, the master keeps the sockets that a worker gives it, for the next worker and the next
    # master whose spec has the same key. See `runtime.handover`.
    handover_key: str = ""
    # The services that such a worker calls. In a restart, their workers stop after it.
    relies_on: tuple[str, ...] = ()
    account: Account | None = None
    keeps_privileges: bool = False
    # Whether a worker that runs as root keeps CAP_DAC_OVERRIDE.
    opens_all_files: bool = False
    # The master runs these two once, at its start: `check_node` before it locks the state folders
    # and `preflight` after. They may wait for commands, and they raise ConfigError.
    check_node: Callable[[], None] = lambda: None
    preflight: Callable[[], None] = lambda: None
    # For each socket that another program connects to: why that program cannot, or None.
    socket_checks: Mapping[ListenAddress, Callable[[], str | None]] = field(default_factory=dict)
    # The options that a reload may not change, with their values.
    fixed_options: Mapping[str, str] = field(default_factory=dict)
    # The program that the workers replace, if it is not the service's usual one.
    stock_name: str = ""

    @property
    def title(self) -> str:
        # Deployers' probes look for the stock name on a process that is connected to its peer.
        return f"metadata-proxy: {self.name} worker ({self.stock_name or STOCK_NAMES[self.name]})"
