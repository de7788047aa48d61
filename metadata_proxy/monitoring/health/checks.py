"""Liveness and readiness, found by asking each service's workers on their private socket."""

import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from metadata_proxy.http import unix
from metadata_proxy.monitoring.health import descriptors, status
from metadata_proxy.monitoring.health.process_list import ProcessList
from metadata_proxy.monitoring.health.worker_problems import WorkerProblems

Failing = dict[str, str]

_ANSWER_SECONDS = 3
_PROBLEMS_SECONDS = 4 * status.PROBE_SECONDS
_REUSE_SECONDS = 0.25


class _CoalescedCheck:
    """Runs one check at a time, and reuses its result briefly, however many probes arrive."""

    def __init__(self, find: Callable[[], Failing]) -> None:
        self._find = find
        self._lock = threading.Lock()
        self._found: Failing = {}
        self._found_at = float("-inf")

    def __call__(self) -> Failing:
        with self._lock:
            if time.monotonic() - self._found_at > _REUSE_SECONDS:
                self._found = self._find()
                self._found_at = time.monotonic()
            return self._found


class HealthChecks:
    """Each check returns the failing parts with their reasons; empty means all is well."""

    def __init__(
        self, folders: Mapping[str, Path], processes: ProcessList, worker_problems: WorkerProblems
    ) -> None:
        self._processes, self._worker_problems = processes, worker_problems
        self._sockets = {service: folder / status.SOCKET for service, folder in folders.items()}
        self.live = _CoalescedCheck(self._live)
        self._problems = _CoalescedCheck(self._ask_problems)

    def ready(self) -> Failing:
        master_status = self._processes.master_status()
        failing = dict(self.live() or self._problems())
        for service in self._sockets:
            if service in failing and (error := master_status.start_errors.get(service)):
                failing[service] += f"; the last one could not start: {error}"
            if shortage := descriptors.problem(service):
                failing["descriptors"] = shortage
        return failing | (
            {"socket": master_status.socket_problem} if master_status.socket_problem else {}
        )

    def _live(self) -> Failing:
        failing = {}
        for service, path in self._sockets.items():
            try:
                unix.ask(path, "/state", _ANSWER_SECONDS)
            except OSError as error:
                failing[service] = f"no worker answers: {error}"
        return failing

    def _ask_problems(self) -> Failing:
        asked_at = self._worker_problems.ask()
        failing: Failing = {}
        # Ask in parallel: in sequence, two services' timeouts would outlast the probe's deadline.
        with ThreadPoolExecutor(len(self._sockets), "problems") as pool:
            for found in pool.map(self._problems_of, self._sockets):
                failing |= found
        workers = [each for each in self._processes.read() if each.state == "ready"]
        return (
            self._worker_problems.collect(workers, asked_at, asked_at + _PROBLEMS_SECONDS) | failing
        )

    def _problems_of(self, service: str) -> Failing:
        try:
            return dict(unix.ask(self._sockets[service], "/problems", _PROBLEMS_SECONDS))
        except OSError as error:
            return {service: f"no worker answers: {error}"}
