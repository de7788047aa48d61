"""Each process records its own CPU time and memory in the scoreboard.

The health process does not read them from /proc. ProtectProc and hidepid hide other users'
processes there, and a process that ended between two scrapes would take its CPU time with it.
"""

import contextlib
import os
import time
from collections.abc import Callable
from pathlib import Path

from metadata_proxy.monitoring import metrics

INTERVAL_SECONDS = 1


def resident_bytes() -> int:
    # Each read_text would leave a string in Python's method cache, which looks like a slow leak.
    return int(Path("/proc/self/statm").read_bytes().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def _of_this_process() -> tuple[float, int]:
    return time.process_time(), resident_bytes()


class UsageMeter:
    """Records one process under its role. `measure` returns its total CPU seconds and its bytes."""

    def __init__(
        self, role: str, measure: Callable[[], tuple[float, int]] = _of_this_process
    ) -> None:
        self._role, self._measure = role, measure
        self._recorded_seconds = self._due = 0.0

    def record(self) -> None:
        """Call this as often as is convenient. It measures at most once per INTERVAL_SECONDS."""
        if (now := time.monotonic()) < self._due:
            return
        self._due = now + INTERVAL_SECONDS
        # A process that is out of file descriptors catches up at a later call.
        with contextlib.suppress(OSError):
            seconds, memory = self._measure()
            metrics.CPU_SECONDS.add(self._role, seconds - self._recorded_seconds)
            metrics.MEMORY_BYTES.set(memory, self._role)
            self._recorded_seconds = seconds
