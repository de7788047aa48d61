"""The master's list of processes and its status, in shared memory for the health process."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from metadata_proxy.monitoring.health.shared_records import SharedRecords

_PROCESSES, _MASTER_STATUS = 0, 1
_SIZE = 2**17


@dataclass(frozen=True)
class ProcessInfo:
    role: str
    pid: int
    state: str
    started: float  # By time.monotonic().
    scoreboard_row: int = 0


@dataclass(frozen=True)
class MasterStatus:
    report_interval: float = 0
    reload_refused: str | None = None
    # Why haproxy cannot reach the metadata workers.
    socket_problem: str | None = None
    # By role, why the last child ended before it was ready.
    start_errors: Mapping[str, str] = field(default_factory=dict)


class ProcessList:
    """The master writes it and the health process reads it. Create it before forking."""

    def __init__(self) -> None:
        self._records = SharedRecords(2, _SIZE)

    def publish(self, processes: Sequence[ProcessInfo], master_status: MasterStatus) -> None:
        self._records.write(_PROCESSES, [dataclasses.astuple(each) for each in processes])
        self._records.write(_MASTER_STATUS, dataclasses.asdict(master_status))

    def read(self) -> list[ProcessInfo]:
        return [ProcessInfo(*fields) for fields in self._records.read(_PROCESSES) or ()]

    def master_status(self) -> MasterStatus:
        return MasterStatus(**self._records.read(_MASTER_STATUS) or {})

    def close(self) -> None:
        self._records.close()
