"""Run a costly readiness check only when guests have failed, and back off while nothing changes."""

import logging
import threading
import time
from collections.abc import Callable

from metadata_proxy.protocols.metadata import nova_check
from metadata_proxy.runtime.upstream_health import Unavailable

LOG = logging.getLogger(__name__)
# The gap between checks doubles while their result stays the same.
_FIRST_GAP_SECONDS, _LONGEST_GAP_SECONDS = 2, 16


class DeepCheck:
    """Runs `check`, which raises Unavailable, after a suspected failure and at a limited rate."""

    def __init__(self, check: Callable[[], None], served_at: Callable[[], float]) -> None:
        self._check, self._served_at = check, served_at
        self._lock = threading.Lock()
        self._fault: Unavailable | None = None
        self._gap: float = _FIRST_GAP_SECONDS
        self._began = self._ended = self._suspected_at = float("-inf")
        self.required = False  # Whether it must run even if guests are served.

    def suspect(self) -> None:
        self._suspected_at = time.monotonic()

    def has_seen_failure(self) -> bool:
        return bool(self._fault) or self._suspected_at > max(self._began, self._served_at())

    def restart(self) -> None:
        """Discard the last result and require a new check. Call this after an outage."""
        with self._lock:
            self._fault, self._ended, self.required = None, float("-inf"), True

    def problems(self) -> dict[str, str]:
        with self._lock:
            waited = time.monotonic() - self._ended
            if (self.required or self.has_seen_failure()) and (
                waited > self._gap or self._is_disproved()
            ):
                self._run(after_long_pause=waited > 2 * _LONGEST_GAP_SECONDS)
            return {self._fault.peer: self._fault.reason} if self._fault else {}

    def _is_disproved(self) -> bool:
        """Whether a guest has been served since the failed check, so that it is worth repeating.

        That proves nothing if the server is not Nova or ignores signatures: both may answer guests.
        """
        fault = self._fault
        if isinstance(fault, nova_check.NovaMisconfigured) and fault.cause != "wrong secret":
            return False
        has_waited = time.monotonic() - self._ended > _FIRST_GAP_SECONDS
        return bool(fault) and has_waited and self._served_at() > self._ended

    def _run(self, *, after_long_pause: bool) -> None:
        self._began, before = time.monotonic(), self._fault
        try:
            self._check()
            self._fault = None
        except Unavailable as error:
            self._fault = error
        self._ended, self.required = time.monotonic(), False
        changed = bool(before) != bool(self._fault)
        longer = min(2 * self._gap, _LONGEST_GAP_SECONDS)
        self._gap = _FIRST_GAP_SECONDS if changed or after_long_pause else longer
        if self._fault and changed:
            LOG.error("Guests cannot be served: %s", self._fault)
        elif before and changed:
            LOG.info("Guests can be served by %s again", before.peer)
