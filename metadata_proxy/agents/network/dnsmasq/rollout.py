"""Decide when a working daemon may be restarted.

No daemon is restarted with settings that fail the preflight checks. A change that affects every
network is applied to one network first, then to a few at a time, and stops as soon as a daemon does
not come back.
"""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from metadata_proxy.agents.network.dnsmasq import conffile, programs
from metadata_proxy.runtime import disk

LOG = logging.getLogger(__name__)

AT_ONCE = 4

# Preflight results expire, because they also depend on users and folders that we do not watch.
_TEST_SECONDS = 5
# A failed restart is seldom retried, because each attempt interrupts a working daemon.
_RETRY_SECONDS = 300


class RestartDeferred(Exception):
    """Too many restarts are running. The network gets another pass when it may restart."""


class Rollout:
    """Paces all restarts. `test` lists a program's problems; `wake` queues a deferred network."""

    def __init__(
        self, config_file: str, test: Callable[[str], list[str]], wake: Callable[[str], None]
    ) -> None:
        self._config_file, self._test, self._wake = config_file, test, wake
        self._testing, self._changed = threading.Lock(), threading.Condition()
        self._tested: dict[str, tuple[str, float, str]] = {}
        self._working_versions: set[str] = set()
        self._halted: dict[str, str] = {}
        self._running = 0
        self._deferred: dict[str, None] = {}

    @property
    def problem(self) -> str | None:
        """Why restarts have stopped, if they have."""
        with self._changed:
            return next(iter(self._halted.values()), None)

    def resume(self) -> None:
        """Forget earlier results and failures, because the operator asks for another attempt."""
        with self._changed:
            self._tested, self._working_versions, self._halted = {}, set(), {}

    def _version(self, program: str) -> str:
        config = conffile.read(self._config_file).digest if program == "dnsmasq" else ""
        return f"{program} {programs.digest(program)} {config}"

    def preflight_problem(self, program: str) -> str:
        """Return why the program fails the preflight checks, or "" if it passes."""
        version = self._version(program)
        with self._testing:
            tested, when, found = self._tested.get(program, ("", 0, ""))
            if tested != version or time.monotonic() > when + _TEST_SECONDS:
                earlier, found = found, "; ".join(self._test(program))
                self._tested[program] = version, time.monotonic(), found
                if found and found != earlier:
                    LOG.error("No working %s is restarted until this is fixed: %s", program, found)
            return found

    def has_failed(self, program: str) -> bool:
        """Return whether a start with this change has failed, here or on another network."""
        return self._version(program) in self._halted

    @contextlib.contextmanager
    def permit(
        self,
        network_id: str,
        program: str,
        *,
        wait: bool,
        forced: bool,
        failure_halts_rollout: bool = True,
    ) -> Iterator[None]:
        """Hold one of the limited permits to restart a daemon.

        Raises RestartDeferred if none is free and `wait` is false, or OSError if the rollout has
        halted. An OSError inside the block halts the rollout if `failure_halts_rollout` is true.
        """
        version = self._version(program)
        with self._changed:
            while True:
                if reason := self.problem if forced else self._halted.get(version):
                    raise OSError(reason)
                if self._running < (AT_ONCE if version in self._working_versions else 1):
                    break
                if not wait:
                    self._deferred[network_id] = None
                    raise RestartDeferred
                self._changed.wait()
            self._running += 1
        try:
            yield
        except OSError as error:
            if not failure_halts_rollout:
                raise
            reason = (
                f"restarts have stopped, since the {program} of network {network_id} did not come "
                f"back: {error}. Correct that, then reload or run `metadata-proxy-ctl resync`"
            )
            LOG.error("%s", reason)
            with self._changed:
                self._halted.setdefault(version, reason)
            raise
        else:
            with self._changed:
                self._working_versions.add(version)
                self._halted = {
                    k: v for k, v in self._halted.items() if self._still_halts(k, version)
                }
        finally:
            with self._changed:
                self._running -= 1
                self._changed.notify_all()
            self.wake_deferred()

    @staticmethod
    def _still_halts(halted: str, working: str) -> bool:
        """Return whether a halt remains: another working version of its program lifts it."""
        return halted == working or halted.split()[0] != working.split()[0]

    def wake_deferred(self) -> None:
        """Queue the networks whose restart was deferred.

        Also call this on a timer: a queued network may skip its restart, and not queue the next.
        """
        with self._changed:
            woken = [*self._deferred][: None if self._halted else AT_ONCE - self._running]
            for network_id in woken:
                del self._deferred[network_id]
        for network_id in woken:
            self._wake(network_id)


class Restarter:
    """One daemon's part in the rollout. Only one thread at a time may use it.

    `needs_review` asks for a restart if the program or its config has changed, and `is_forced` for
    one in any case. `refusal` says why the last restart did not happen.
    `failure_halts_rollout` is false if this network's own data could cause a failure, so that the
    other networks still restart.
    """

    def __init__(
        self, rollout: Rollout, network_id: str, program: str, folders: Sequence[Path]
    ) -> None:
        self._rollout, self._network_id, self._program = rollout, network_id, program
        self._folders = folders
        self.needs_review, self.is_forced, self.is_deferred = True, False, False
        self.refusal, self.failure_halts_rollout = "", True
        self._failed: tuple[object, float, str] | None = None

    def ask(self, *, force: bool) -> None:
        self.needs_review, self.is_forced = True, self.is_forced or force
        self.refusal, self._failed = "", None

    def clear_request(self) -> None:
        self.needs_review = self.is_forced = self.is_deferred = False

    def preflight_problem(self) -> str:
        return self._rollout.preflight_problem(self._program)

    def has_failed(self, change: object) -> bool:
        """Whether a start with this change has already failed, here or on another network."""
        return bool(self._recent_failure(change)) or self._rollout.has_failed(self._program)

    def _recent_failure(self, change: object) -> str:
        failed, until, reason = self._failed or (None, 0, "")
        return reason if failed == change and time.monotonic() < until else ""

    def disk_problem(self) -> str:
        return next(filter(None, map(disk.write_problem, self._folders)), "")

    def replace(
        self, restart: Callable[[], None], change: object, *, everywhere: bool, urgent: bool
    ) -> bool:
        """Call `restart` if allowed, and return whether it worked. If it fails, the daemon is down.

        `everywhere` says that other networks face the same change, so the restart needs a permit.
        An `urgent` restart waits for the permit here; any other is deferred to a later pass.
        """
        permit: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
        place = self._network_id, self._program
        if everywhere or self.is_forced:
            permit = self._rollout.permit(
                *place,
                wait=urgent,
                forced=self.is_forced,
                failure_halts_rollout=self.failure_halts_rollout,
            )
        earlier, self.refusal = (
            self.refusal,
            self._recent_failure(change) or self.preflight_problem(),
        )
        if not self.refusal and (problem := self.disk_problem()):
            self.refusal = problem
            if problem != earlier:
                LOG.error("Network %s: %s is not restarted: %s", *place, problem)
        try:
            if not self.refusal:
                with permit:
                    self._attempt(restart, change)
        except RestartDeferred:
            self.is_deferred = True
            return False
        except OSError as error:
            self.refusal = str(error)
        self.clear_request()
        return not self.refusal

    def _attempt(self, restart: Callable[[], None], change: object) -> None:
        LOG.info("Network %s: restarting %s", self._network_id, self._program)
        try:
            restart()
        except OSError as error:
            self._failed = change, time.monotonic() + _RETRY_SECONDS, str(error)
            raise
