"""Collects readiness problems from all the workers of a service, through shared memory.

A request on the service's socket reaches only one worker. So each worker that has seen a failure
flags it here, and probes its peers whenever readiness is checked. The other workers send no probe.
"""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from metadata_proxy.monitoring import metrics
from metadata_proxy.monitoring.health.process_list import ProcessInfo
from metadata_proxy.monitoring.health.shared_records import SharedRecords
from metadata_proxy.runtime import scoreboard

_SIZE = 2**14
_REASON_CHARACTERS = 400
_WORKER_POLL_SECONDS, _READER_POLL_SECONDS = 0.2, 0.02


class WorkerProblems:
    """Create it before forking. Each worker writes the record for its scoreboard row."""

    def __init__(self) -> None:
        self._records = SharedRecords(scoreboard.ROWS, _SIZE)

    def publish(
        self,
        scoreboard_row: int,
        has_seen_failure: Callable[[], bool],
        problems: Callable[[], Mapping[str, str]],
    ) -> None:
        """Keep this worker's record up to date. It never returns, so run it in a thread."""
        failing: dict[str, str] = {}
        checked_at = 0.0
        while True:
            if not has_seen_failure():
                failing = {}
            elif metrics.READINESS_ASKED.read() > checked_at:
                self._write(scoreboard_row, True, checked_at, failing)
                failing = {part: why[:_REASON_CHARACTERS] for part, why in problems().items()}
                checked_at = time.monotonic()
            self._write(scoreboard_row, has_seen_failure(), checked_at, failing)
            time.sleep(_WORKER_POLL_SECONDS)

    def _write(
        self, scoreboard_row: int, has_seen_failure: bool, at: float, failing: Mapping[str, str]
    ) -> None:
        record = {"pid": os.getpid(), "has_failed": has_seen_failure, "at": at, "failing": failing}
        self._records.write(scoreboard_row, record)

    def ask(self) -> float:
        """Ask the workers that have seen a failure to probe. Returns `asked_at` for `collect`."""
        metrics.READINESS_ASKED.set(now := time.monotonic())
        return now

    def collect(
        self, workers: Sequence[ProcessInfo], asked_at: float, until: float
    ) -> dict[str, str]:
        """Wait for the workers' probes. If one is not done by `until`, use its last result."""
        while True:
            records = [record for each in workers if (record := self._flagged_record(each))]
            if all(each["at"] >= asked_at for each in records) or time.monotonic() > until:
                return {part: why for each in records for part, why in each["failing"].items()}
            time.sleep(_READER_POLL_SECONDS)

    def _flagged_record(self, worker: ProcessInfo) -> Any:
        try:
            record = self._records.read(worker.scoreboard_row)
        except TimeoutError:
            return None  # The worker is frozen: it serves nobody, and will be replaced.
        return record if record and record["pid"] == worker.pid and record["has_failed"] else None
