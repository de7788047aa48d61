"""The master: gunicorn's arbiter, extended to run children in several roles.

gunicorn's main loop, signal queue, forking and reaping are used as they are. Each pass of the loop
compares the children wanted with those that exist, and repairs the difference. The master never
starts a thread or connects to anything, and its loop never waits for a child or a disk.
"""

import itertools
import logging
import os
import signal
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from gunicorn.arbiter import Arbiter
from gunicorn.errors import HaltServer
from setproctitle import setproctitle

from metadata_proxy import __version__
from metadata_proxy.config.files import ConfigError
from metadata_proxy.http.drain import DRAIN_SECONDS
from metadata_proxy.master import forkcheck, respawn_policy, restart, start_error
from metadata_proxy.master.application import Application
from metadata_proxy.master.children import Child, Role, SharedResources
from metadata_proxy.master.listeners import Listeners
from metadata_proxy.master.pending_reload import PendingReload
from metadata_proxy.master.process_plan import LOG_WRITER, ProcessPlan
from metadata_proxy.master.systemd_status import SystemdStatus
from metadata_proxy.monitoring import guru_report, metrics
from metadata_proxy.monitoring.health.process_list import MasterStatus, ProcessInfo
from metadata_proxy.monitoring.logs import senders
from metadata_proxy.monitoring.usage import UsageMeter
from metadata_proxy.runtime import liveness, scoreboard, supervision
from metadata_proxy.runtime.liveness import Phase
from metadata_proxy.runtime.systemd import SystemdNotifier

LOG = logging.getLogger(__name__)


class Master(Arbiter):  # type: ignore[misc]
    WORKERS: dict[int, Child]

    def __init__(
        self,
        plan: ProcessPlan,
        reread: Callable[[], ProcessPlan],
        listeners: Listeners,
        shared: SharedResources,
        notifier: SystemdNotifier,
    ) -> None:
        self._plan, self._reread = plan, reread
        self._listeners, self._shared = listeners, shared
        self._notifier, self._systemd = notifier, SystemdStatus(notifier)
        self._is_restarting = False
        self._usage = UsageMeter("master")
        self._back_off: dict[str, respawn_policy.BackOff] = defaultdict(respawn_policy.BackOff)
        self._awake_since = self._last_pass = time.monotonic()
        self._all_ready = False
        self._pending_reload: PendingReload | None = None
        # The last plan whose workers all became ready. A failed reload rolls back to it.
        self._last_good_plan: ProcessPlan | None = None
        self._refusal: str | None = None
        self._start_errors: dict[str, str] = {}
        super().__init__(Application(self._before_fork, self._child_ended))

    def start(self) -> None:
        """Unlike gunicorn's, this opens no listeners and does not yet tell systemd we are ready."""
        self.pid = self._shared.master
        self.init_signals()
        self._adopt(self._plan)
        services = " and ".join(self._plan.settings.services)
        public = ", ".join(str(each) for each in self._plan.addresses if each.mode != 0o600)
        where = f", and listens on {public}" if public else ""
        LOG.info("metadata-proxy %s runs %s%s", __version__, services, where)

    def _adopt(self, plan: ProcessPlan) -> None:
        self._plan = plan
        self.timeout = plan.settings.child_timeout
        senders.send_to(self._shared.log_sending, plan.log_levels)
        for warning in plan.settings.warnings:
            LOG.warning("%s", warning)

    def maybe_promote_master(self) -> None:
        """Set the process title. gunicorn calls this on each pass, after setting its own."""
        setproctitle(f"metadata-proxy: master ({','.join(self._plan.settings.services)})")

    def wait_for_signals(self, timeout: float = 1.0) -> Any:
        return super().wait_for_signals(0.5 if self._all_ready else 0.02)

    def murder_workers(self) -> None:
        """Kill the children that have shown no progress for too long."""
        now = time.monotonic()
        if now - self._last_pass > self.timeout / 2:
            self._awake_since = now  # The master was paused, so the children probably were too.
        self._last_pass = now
        for pid, child in self.WORKERS.items():
            start_allowance = self._back_off[child.role.name].starting_allowance()
            allowed = self.timeout * (1 if child.was_ready else start_allowance)
            silent = now - max(liveness.read(child.tmp.fileno())[1], self._awake_since)
            if silent > allowed and not child.aborted:
                LOG.error(
                    "Killing the %s process %d: frozen for %.0f s", child.role.name, pid, silent
                )
                child.aborted = True
                self.kill_worker(pid, signal.SIGKILL)

    def manage_workers(self) -> None:
        for child in self.WORKERS.values():
            _read_phase(child)
        for kept in self._shared.kept_sockets.values():
            kept.answer_workers()
        if rebound := self._listeners.repair(self._plan.addresses):
            self._plan = self._plan.with_new_roles_for(rebound)
            if self._last_good_plan:
                self._last_good_plan = self._last_good_plan.with_new_roles_for(rebound)
        if self._pending_reload and self._pending_reload.failure and self._last_good_plan:
            self._roll_back(self._last_good_plan, self._pending_reload.failure)
        roles = self._plan.roles
        for pid, child in list(self.WORKERS.items()):
            if all(role.name != child.role.name for role in roles):
                self._dismiss(pid, supervision.RETIRE)
        for role in roles:
            self._manage(role)
        children = list(self.WORKERS.values())
        self._all_ready = self._systemd.update(self._plan, children)
        if self._systemd.ready:
            self._commit_plan()
        self._publish(children)
        self._usage.record()

    def _publish(self, children: list[Child]) -> None:
        processes = [ProcessInfo("master", self.pid, "ready", self._systemd.started)]
        for child in children:
            state = child.phase.name.lower()
            processes.append(
                ProcessInfo(child.role.name, child.pid, state, child.started, child.scoreboard_row)
            )
            if child.phase is Phase.READY:
                self._start_errors.pop(child.role.name, None)
        interval = self._plan.settings.report_interval
        status = MasterStatus(interval, self._refusal, self._socket_problem(), self._start_errors)
        self._shared.processes.publish(processes, status)

    def _socket_problem(self) -> str | None:
        for worker in self._plan.workers:
            for address, check in worker.socket_checks.items():
                if problem := self._listeners.why_lost(address) or check():
                    return problem
        return None

    def _manage(self, role: Role) -> None:
        snapshots = [
            respawn_policy.ChildSnapshot(pid, child.phase, current=child.role is role)
            for pid, child in self.WORKERS.items()
            if child.role.name == role.name
        ]
        step = respawn_policy.plan(snapshots, role.count, singleton=role.singleton)
        for pid in step.retire:
            self._dismiss(pid, supervision.RETIRE)
        if time.monotonic() >= self._back_off[role.name].until:
            for _ in range(step.spawn):
                self._spawn(role)

    def _spawn(self, role: Role) -> None:
        if hazard := forkcheck.hazard():
            raise HaltServer(f"The master refuses to fork, because {hazard}; report this", 1)
        self.worker_class, self._spawning = role.kind, role
        # Until the child sets its handlers, a signal would go to its copy of the master's queue.
        unblocked = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            self.spawn_worker()
        except OSError as error:
            LOG.error("Cannot start a %s process: %s", role.name, error)
            self._back_off[role.name].died(time.monotonic(), 0, was_ready=False)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, unblocked)

    def _before_fork(self, _: Arbiter, child: Child) -> None:
        taken = {sibling.scoreboard_row for sibling in self.WORKERS.values()}
        scoreboard_row = next(row for row in itertools.count(1) if row not in taken)
        if scoreboard_row >= scoreboard.ROWS:
            raise OSError("too many children are still running")
        child.assign(self._spawning, scoreboard_row, self._plan.settings, self._shared)
        child.reload_pending = self._pending_reload is not None

    def reap_workers(self) -> None:
        for child in self.WORKERS.values():
            _read_phase(child)
        super().reap_workers()

    def _child_ended(self, _: Arbiter, child: Child) -> None:
        key = child.role.handover_key
        if key and all(each.role.handover_key != key for each in self.WORKERS.values()):
            self._shared.kept_sockets[key].no_worker_left()
        # An outdated worker that has handed over leaves without being told to.
        is_outdated = all(child.role is not role for role in self._plan.roles)
        was_replaced = key and is_outdated and child.phase is Phase.LEAVING
        if not (child.dismissed or was_replaced):
            now = time.monotonic()
            LOG.warning("The %s process %d ended; replacing it", child.role.name, child.pid)
            metrics.RESPAWNS.add(child.role.name)
            self._back_off[child.role.name].died(
                now, now - child.started, was_ready=child.was_ready
            )
            if not child.was_ready:
                self._start_errors[child.role.name] = child.why_not_started()
            if self._pending_reload:
                self._pending_reload.died(child, self._plan)

    def _dismiss(self, pid: int, signal_number: int) -> None:
        child = self.WORKERS[pid]
        child.dismissed, child.phase = True, Phase.LEAVING
        self.kill_worker(pid, signal_number)

    def reload(self) -> None:
        """Replace the children one by one. If the new config is unusable, change nothing."""
        try:
            plan = self._reread()
            self._plan.check_reload(plan)
            self._listeners.apply_mode_and_backlog(plan.addresses)
        except Exception as error:
            self._refuse(str(error), trace=not isinstance(error, ConfigError))
            return
        self._pending_reload = PendingReload()
        self._adopt(plan)
        self._back_off.clear()
        self._systemd.reloading()

    def _commit_plan(self) -> None:
        if self._pending_reload:
            metrics.RELOADS.add("applied")
            LOG.info("Reloaded the config")
            if not self._pending_reload.superseded:
                self._refusal = None
        self._last_good_plan, self._pending_reload = self._plan, None

    def _roll_back(self, fallback: ProcessPlan, reason: str) -> None:
        """Return to the old plan: keep its workers that still run, and replace the others."""
        self._pending_reload = None
        try:
            self._listeners.apply_mode_and_backlog(fallback.addresses)
        except OSError as error:
            LOG.error("Cannot give the sockets their old mode and backlog: %s", error)
        self._adopt(fallback)
        self._back_off.clear()
        self._refuse(reason)

    def _refuse(self, reason: str, *, trace: bool = False) -> None:
        LOG.error("Reload refused, so the old config stays: %s", reason, exc_info=trace)
        metrics.RELOADS.add("refused")
        self._systemd.refused(reason)
        self._refusal = start_error.one_line(reason)
        if self._pending_reload:
            self._pending_reload.superseded = True

    def handle_usr1(self) -> None:
        """Reopen the log, by replacing its writer."""
        for pid, child in list(self.WORKERS.items()):
            if child.role.name == LOG_WRITER:
                self._dismiss(pid, supervision.RETIRE)

    def handle_usr2(self) -> None:
        guru_report.report(self._plan.settings.conf)

    def handle_ttin(self) -> None:
        """Ignore gunicorn's signals for scaling: only the config sets the number of workers."""

    handle_ttou = handle_ttin

    def handle_int(self) -> None:
        self.handle_term()

    def handle_quit(self) -> None:
        """Stop for a restart: the systemd unit sends this as its RestartKillSignal."""
        self._is_restarting = self._notifier.is_supervised and restart.can_hand_over(
            self._plan, self._reread
        )
        self.handle_term()

    def halt(self, reason: str | None = None, exit_status: int = 0) -> None:
        LOG.log(logging.ERROR if reason else logging.INFO, "%s", reason or "Stopping")
        self.stop()
        if self._is_restarting and restart.store(self._shared.kept_sockets, self._notifier):
            os._exit(restart.HANDED_OVER)  # Guests wait, and a normal exit takes a while.
        # A reason also goes to stderr: there may have been no log writer to take it.
        raise SystemExit(reason or exit_status)

    def stop(self, graceful: bool = True) -> None:
        self._systemd.stopping()
        writers = {pid for pid, child in self.WORKERS.items() if child.role.name == LOG_WRITER}
        drained = time.monotonic() + DRAIN_SECONDS + 0.6
        if self._is_restarting:
            drained += restart.EXTRA_SECONDS
            self._hand_over(writers, drained)
        self._listeners.close()
        self._end(self.WORKERS.keys() - writers, drained - time.monotonic())
        LOG.info("Stopped")
        # The log writer stops last, and may use some of the time that the drain left over.
        self._end(writers, min(3, max(0.6, drained - time.monotonic())))

    def _hand_over(self, writers: set[int], deadline: float) -> None:
        """End the workers with kept sockets. Guests wait from then on, so others go first."""
        serving = {pid for pid, child in self.WORKERS.items() if child.role.handover_key}
        called = {name for worker in self._plan.workers for name in worker.relies_on}
        needed = {pid for pid, child in self.WORKERS.items() if child.role.name in called}
        if not needed:
            self._listeners.close()
        others = self.WORKERS.keys() - writers - serving - needed
        self._signal(others, signal.SIGTERM, restart.LEAD_SECONDS)
        self._signal(serving, supervision.RESTART, deadline - time.monotonic())

    def _end(self, pids: set[int], grace_seconds: float) -> None:
        self._signal(pids, signal.SIGTERM, grace_seconds)
        self._signal(pids, signal.SIGKILL, 0.3)

    def _signal(self, pids: set[int], signal_number: int, seconds: float) -> None:
        """Signal these children, and wait up to `seconds` for them to end."""
        for pid in pids & self.WORKERS.keys():
            self._dismiss(pid, signal_number)
        deadline = time.monotonic() + seconds
        while pids & self.WORKERS.keys() and time.monotonic() < deadline:
            time.sleep(0.01)
            self.reap_workers()
            for kept in self._shared.kept_sockets.values():
                kept.answer_workers()


def _read_phase(child: Child) -> None:
    """Update the master's record of the child's phase, which only ever advances."""
    phase, _ = liveness.read(child.tmp.fileno())
    child.was_ready |= phase is not Phase.STARTING
    child.phase = max(child.phase, phase)
