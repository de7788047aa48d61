"""Liveness and readiness, found by asking each service's workers on their private socket."""

import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from metadata_proxy.health import status
from metadata_proxy.web import unix

Failing = dict[str, str]

_ANSWER_SECONDS = 3
_REUSE_SECONDS = 0.25


class _Shared:
    """However many probes arrive, one question is out at a time, and a few a second at most."""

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


class Checks:
    """Each check returns the failing parts with their reasons; empty means all is well."""

    def __init__(self, folders: Mapping[str, Path]) -> None:
        self._sockets = {service: folder / status.SOCKET for service, folder in folders.items()}
        self.live = _Shared(self._live)
        self._problems = _Shared(self._ask_problems)

    def ready(self) -> Failing:
        return self.live() or self._problems()

    def _live(self) -> Failing:
        failing = {}
        for service, path in self._sockets.items():
            try:
                unix.ask(path, "/state", _ANSWER_SECONDS)
            except OSError as error:
                failing[service] = f"no worker answers: {error}"
        return failing

    def _ask_problems(self) -> Failing:
        failing: Failing = {}
        for service, path in self._sockets.items():
            try:
                failing |= unix.ask(path, "/problems", 3 * status.PROBE_SECONDS)
            except OSError as error:
                failing[service] = f"no worker answers: {error}"
        return failing
