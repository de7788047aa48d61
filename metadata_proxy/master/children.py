"""The gunicorn workers: what each kind of child does between the fork and its exit."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from gunicorn.workers.base import Worker
from setproctitle import setproctitle

from metadata_proxy.agents.worker_spec import ListenAddress
from metadata_proxy.config import files
from metadata_proxy.config.settings import Settings
from metadata_proxy.http.drain import DRAIN_SECONDS, SHORT_DRAIN_SECONDS, drain
from metadata_proxy.http.server import HttpServer, WorkerApp
from metadata_proxy.master import privileges
from metadata_proxy.master.kept_sockets import KeptSockets
from metadata_proxy.master.start_error import StartError
from metadata_proxy.model.account import Account
from metadata_proxy.monitoring import activity, guru_report
from metadata_proxy.monitoring.health.descriptors import DescriptorShortage
from metadata_proxy.monitoring.health.process_list import ProcessList
from metadata_proxy.monitoring.health.worker_problems import WorkerProblems
from metadata_proxy.monitoring.logs.writer import LogReceiver
from metadata_proxy.monitoring.usage import UsageMeter
from metadata_proxy.runtime import liveness, scoreboard, supervision
from metadata_proxy.runtime.handover import Dismissed, Handover
from metadata_proxy.runtime.liveness import Phase

LOG = logging.getLogger(__name__)

_TICK_SECONDS = 0.2


@dataclass(frozen=True)
class Role:
    """One kind of child process. WorkerSpec explains the fields that the two share."""

    name: str
    title: str
    kind: type["Child"]
    count: int = 1
    singleton: bool = False
    addresses: Mapping[str, ListenAddress] = field(default_factory=dict)
    # Only a WsgiWorker uses the remaining fields.
    prepare: Callable[["Child"], Callable[[], WorkerApp]] | None = None
    account: Account | None = None
    keeps_privileges: bool = False
    opens_all_files: bool = False
    handover_key: str = ""


@dataclass(frozen=True)
class SharedResources:
    """What children inherit from the master. It includes no shared mutex and no connection."""

    master: int
    log_sending: socket.socket
    log_receiving: socket.socket
    scoreboard: int
    processes: ProcessList
    listeners: Mapping[ListenAddress, socket.socket]
    state_locks: list[int]
    kept_sockets: Mapping[str, KeptSockets]
    worker_problems: WorkerProblems = field(default_factory=WorkerProblems)


class Child(Worker):  # type: ignore[misc]
    """A child process. The object is made in the master, which uses its copy to track the child."""

    def assign(
        self, role: Role, scoreboard_row: int, settings: Settings, shared: SharedResources
    ) -> None:
        self.role, self.scoreboard_row = role, scoreboard_row
        self.settings, self.shared = settings, shared
        self.started = time.monotonic()
        self.phase = Phase.STARTING
        self.was_ready = self.dismissed = self.stopping = self.restarting = False
        self.handover: Handover | None = None
        self.start_error = StartError()
        self.reload_pending = False  # Whether a failure to start would undo a reload.
        self.notify()

    def init_process(self) -> None:
        """Run the child, then exit. gunicorn's version halts the master if a child cannot start."""
        status = 1
        try:
            self._set_up_process()
            self.run()
            status = 0
        except BaseException as error:
            self.start_error.write(error)
            LOG.exception("The %s process failed", self.role.name)
        finally:
            # Threads may be blocked inside a library, and a normal exit would wait for them.
            os._exit(status)

    def why_not_started(self) -> str:
        """Why the child ended before it was ready. The master calls this after reaping it."""
        return self.start_error.read() or ("it froze" if self.aborted else "it was killed")

    def _set_up_process(self) -> None:
        privileges.die_with(self.ppid)
        scoreboard.attach(self.shared.scoreboard, self.scoreboard_row)
        activity.TABLE.attach(self.scoreboard_row)
        self.usage = UsageMeter(self.role.name)
        self.listeners = {n: self.shared.listeners[a] for n, a in self.role.addresses.items()}
        for listener in set(self.shared.listeners.values()) - set(self.listeners.values()):
            listener.close()
        for lock in self.shared.state_locks:
            os.close(lock)
        for key, kept in self.shared.kept_sockets.items():
            if key == self.role.handover_key:
                self.handover = kept.in_worker(lambda: not self.alive)
            else:
                kept.close()
        if not isinstance(self, LogWriter):
            self.shared.log_receiving.close()
        self.init_signals()
        setproctitle(self.role.title)
        LOG.info("Started the %s process", self.role.name)

    def init_signals(self) -> None:
        for number in (*self.SIGNALS, signal.SIGTTIN, signal.SIGTTOU):
            signal.signal(number, signal.SIG_DFL)
        # A terminal or `pkill` sends these to every process, and only the master should act.
        for number in signal.SIGINT, signal.SIGQUIT, signal.SIGHUP, signal.SIGUSR1:
            signal.signal(number, signal.SIG_IGN)
        for number in signal.SIGTERM, supervision.RETIRE, supervision.RESTART:
            signal.signal(number, self._leave)
        signal.signal(
            signal.SIGUSR2, lambda _, frame: guru_report.report(self.settings.conf, frame)
        )
        if not isinstance(self, ReporterChild):
            signal.pthread_sigmask(signal.SIG_SETMASK, [])

    def _leave(self, number: int, _: object) -> None:
        self.alive = False
        self.stopping |= number != supervision.RETIRE
        self.restarting |= number == supervision.RESTART

    def enter(self, phase: Phase) -> None:
        liveness.enter(self.tmp.fileno(), phase)


class WsgiWorker(Child):
    def run(self) -> None:
        assert self.role.prepare
        build = self.role.prepare(self)
        if not self.role.keeps_privileges:
            if self.role.account and os.geteuid() == 0:
                os.fchown(self.tmp.fileno(), self.role.account.uid, -1)
                guru_report.preload()  # That user may be unable to read the installation.
            privileges.drop(self.role.account, opens_all_files=self.role.opens_all_files)
            privileges.die_with(self.ppid)
        with contextlib.suppress(Dismissed):
            asyncio.run(self._serve(build()))

    async def _serve(self, app: WorkerApp) -> None:
        server = HttpServer(app.http_listeners)
        await server.open()
        self.enter(Phase.READY)
        shortage = DescriptorShortage(self.role.name)
        while self.alive:
            await self._tick()
            if self.handover and self.handover.is_replaced:
                break
            if liveness_error := self._stuck(server, shortage) or app.liveness_error():
                LOG.error("Replacing this %s process: %s", self.role.name, liveness_error)
                break
        self.enter(Phase.LEAVING)
        if self.restarting:
            await asyncio.to_thread(app.prepare_restart)
        elif self.stopping and app.prepare_stop:
            await asyncio.to_thread(app.prepare_stop)
        stopped_accepting = self.handover.stopped_accepting.set if self.handover else lambda: None
        # A worker that prepares its stop has more to undo afterwards, within the master's grace.
        seconds = SHORT_DRAIN_SECONDS if app.prepare_stop and not self.restarting else DRAIN_SECONDS
        await drain(server, self._tick, lambda: self.stopping, stopped_accepting, seconds)
        server.close()
        app.stop(self.stopping and not self.restarting)

    def _stuck(self, server: HttpServer, shortage: DescriptorShortage) -> str | None:
        if shortage.seconds() > self.settings.child_timeout:
            return "it is out of file descriptors"
        stuck = server.overdue_seconds() > self.settings.child_timeout
        return "a request is stuck" if stuck else None

    async def _tick(self, seconds: float = _TICK_SECONDS) -> None:
        await asyncio.sleep(seconds)
        self.notify()
        self.usage.record()


class LogWriter(Child):
    def run(self) -> None:
        receiver = LogReceiver(self.shared.log_receiving, self.settings.conf)
        self.enter(Phase.READY)
        # A stalled disk blocks only the receiver's thread, and a new process would stall too.
        while self.alive and receiver.working():
            time.sleep(_TICK_SECONDS / 2)
            self.notify()
            self.usage.record()
        receiver.finish(has_successor=not self.stopping)


class ReporterChild(Child):
    """Executes the reporter. Signals stay blocked until the reporter has set its handlers."""

    def run(self) -> None:
        shared, settings = self.shared, self.settings
        config = files.in_memory(settings.files)
        os.set_inheritable(config, True)
        supervision.InheritedFds(
            shared.log_sending.fileno(), self.tmp.fileno(), shared.scoreboard, self.scoreboard_row
        ).export()
        arguments = ["--config-file", f"/proc/self/fd/{config}", "--config-dir", os.devnull]
        arguments += ["--services", ",".join(settings.services)]
        arguments += ["--debug" if settings.conf.debug else "--nodebug"]
        if settings.conf.log_config_append:
            arguments += ["--log-config-append", settings.conf.log_config_append]
        os.execv(sys.executable, [sys.executable, "-P", "-m", "reporter", *arguments])
