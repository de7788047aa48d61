"""Log the events that a guest or its tenant can cause, with a limit for each guest."""

import logging
import threading
import time

from metadata_proxy.monitoring.logs.line_limit import LineLimit

LINES_AT_ONCE, LINES_PER_SECOND = 20, 0.1


class GuestLog:
    """`key` is whatever the limit is counted by: a port's id, a network's id or a tap's name."""

    def __init__(self, logger: logging.Logger) -> None:
        self._logger, self._lock = logger, threading.Lock()
        self._limit = LineLimit(LINES_AT_ONCE, LINES_PER_SECOND)

    def log(self, level: int, key: str, message: str, *args: object) -> None:
        if not self._logger.isEnabledFor(level):
            return
        with self._lock:
            skipped = self._limit.admit((key, level), time.monotonic())
        if skipped is not None:
            suffix = f" (suppressed={skipped})" if skipped else ""
            self._logger.log(level, "%s%s", message % args, suffix, stacklevel=2)
