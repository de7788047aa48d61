"""What every kind of heartbeat shares: its loop, its lock, and its questions to the workers."""

import abc
import logging
import threading
import time
from pathlib import Path
from typing import Any

from metadata_proxy.http import unix
from metadata_proxy.model.constants import STATUS_SOCKET
from metadata_proxy.monitoring.health import heartbeats
from reporter.lock import ReporterLock

LOG = logging.getLogger("reporter.heartbeat")

LOCAL_RETRY_SECONDS = 1

_WORKER_SECONDS = 3
_LONGEST_CALL_SECONDS = 30
# Extra time for an attempt, which makes two requests to the workers besides its call to Neutron.
_STUCK_SECONDS = 15


class ReportLoop(abc.ABC):
    """Reports for one service, while this reporter holds the service's lock."""

    def __init__(self, service: str, folder: Path, interval: float) -> None:
        self.service, self._folder, self._interval = service, folder, interval
        self._lock = ReporterLock(folder / "reporter.lock")
        self._call_seconds = min(
            max(interval, heartbeats.SHORTEST_CALL_SECONDS), _LONGEST_CALL_SECONDS
        )
        self._created = self._next_attempt = time.monotonic()
        self._problem = ""

    @abc.abstractmethod
    def _report(self) -> float:
        """Make one attempt. Returns the seconds from its start to the next. May raise OSError."""

    def failure(self) -> str | None:
        """Say why only a new process can go on reporting, if that is so."""
        return None

    def is_stuck(self) -> bool:
        """Whether an attempt has outlasted all its timeouts, as it may on a stalled disk."""
        return time.monotonic() > self._next_attempt + self._call_seconds + _STUCK_SECONDS

    def run(self, stop: threading.Event) -> None:
        pause = 0.0
        while not stop.wait(pause):
            started = self._next_attempt = time.monotonic()
            try:
                period = self._attempt()
            except OSError as error:
                self._log_problem(f"its workers do not answer ({error})")
                period = min(self._interval, LOCAL_RETRY_SECONDS)
            pause = max(0, started + period - time.monotonic())
            self._next_attempt = time.monotonic() + pause

    def _attempt(self) -> float:
        if self._lock.hold() or self._take_over():
            return self._report()
        self._log_problem("another reporter sends them")
        return min(self._interval, LOCAL_RETRY_SECONDS)

    def _ask_state(self) -> dict[str, Any]:
        return dict(unix.ask(self._folder / STATUS_SOCKET, "/state?reporter", _WORKER_SECONDS))

    def _tell_reply(self, reply: str, state: dict[str, Any]) -> None:
        outcome = {"reply": reply, "host": state["agent_state"].get("host")}
        unix.ask(self._folder / STATUS_SOCKET, "/reported", _WORKER_SECONDS, post=outcome)

    def _take_over(self) -> bool:
        """Take the lock from a reporter that has stopped asking the workers."""
        state = unix.ask(self._folder / STATUS_SOCKET, "/state", _WORKER_SECONDS)
        ages = [age for key in ("reporter_age", "heartbeat_age") if (age := state.get(key))]
        silent = min(ages, default=time.monotonic() - self._created)
        if silent <= heartbeats.longest_silence(self._interval) or not self._lock.seize():
            return False
        LOG.warning("Taking over %s from a reporter frozen for %.0f s", self.service, silent)
        return True

    def _log_problem(self, why: str) -> None:
        """Log only the first problem since the last accepted heartbeat."""
        if not self._problem:
            LOG.warning("No heartbeats for %s: %s", self.service, why)
        self._problem = why
