"""Numbers that every process adds to and any process can read, with no lock between processes.

The master makes one table in shared memory. Each process writes only its own row, and readers
combine the rows. A new process reuses a dead one's row with its numbers, so totals never fall.
Columns are allocated as metrics are declared, so all processes must declare them in one order.
"""

import bisect
import math
import mmap
import os
import threading
import time
from collections.abc import Iterable, Iterator, Sequence

from metadata_proxy.runtime import kernel

ROWS = 1024
_COLUMNS = 512
# A byte for each row follows the rows, and is 1 once a process has used that row.
_ROWS_BYTES = ROWS * _COLUMNS * 8
_SIZE = _ROWS_BYTES + ROWS


class _Table:
    def __init__(self) -> None:
        # Private until `attach`, so that code which counts also runs without a master.
        self.use(mmap.mmap(-1, _SIZE), row=0)
        self.columns_used = 0

    def use(self, memory: mmap.mmap, row: int) -> None:
        self._memory, self.cells = memory, memoryview(memory)[:_ROWS_BYTES].cast("d")
        self.start, self.lock = row * _COLUMNS, threading.Lock()
        memory[_ROWS_BYTES + row] = 1

    def allocate(self, count: int) -> int:
        first, self.columns_used = self.columns_used, self.columns_used + count
        if self.columns_used > _COLUMNS:
            raise OverflowError("the scoreboard's rows are too short")
        return first

    def column(self, index: int) -> Sequence[float]:
        # Reading the unused rows too would make the kernel allocate a page for each.
        rows = self._memory.rfind(b"\1", _ROWS_BYTES) - _ROWS_BYTES + 1
        return self.cells[index : rows * _COLUMNS : _COLUMNS].tolist()


_table = _Table()


def create() -> int:
    """Create a zeroed table, and return its file descriptor."""
    descriptor = kernel.memory_file("scoreboard")
    os.ftruncate(descriptor, _SIZE)
    return descriptor


def attach(descriptor: int, row: int) -> None:
    """Map the shared table, and write to `row` from now on. Call this before starting threads."""
    # Between an upgrade and the restart, a new reporter gets an earlier master's table, whose
    # columns mean other things. The reporter then keeps its numbers to itself.
    if os.fstat(descriptor).st_size == _SIZE:
        _table.use(mmap.mmap(descriptor, _SIZE), row)


class Metric:
    """One number per value of a label, or a single number."""

    def __init__(self, name: str, doc: str, label: str = "", values: Sequence[str] = ("",)) -> None:
        self.name, self.doc, self.label = name, doc, label
        first = _table.allocate(len(values))
        self.columns = {value: first + offset for offset, value in enumerate(values)}


class Counter(Metric):
    def add(self, value: str = "", amount: float = 1) -> None:
        with _table.lock:
            _table.cells[_table.start + self.columns[value]] += amount

    def read(self, value: str = "") -> float:
        return sum(_table.column(self.columns[value]))


class Latest(Metric):
    """The highest number that any process has set, such as the time of an event."""

    def set(self, number: float, value: str = "") -> None:
        _table.cells[_table.start + self.columns[value]] = number

    def read(self, value: str = "") -> float:
        return max(_table.column(self.columns[value]))


class Gauge(Metric):
    """The number that was set last, by whichever process."""

    def __init__(self, name: str, doc: str, label: str = "", values: Sequence[str] = ("",)) -> None:
        super().__init__(name, doc, label, values)
        self._times = Metric(name, doc, label, values).columns

    def set(self, number: float, value: str = "") -> None:
        _table.cells[_table.start + self.columns[value]] = number
        _table.cells[_table.start + self._times[value]] = time.monotonic()

    def read(self, value: str = "") -> float:
        return max(self._times_and_numbers(value))[1]

    def set_since(self, moment: float, value: str = "") -> frozenset[float]:
        """The latest number of each process that has set one after this moment."""
        return frozenset(n for at, n in self._times_and_numbers(value) if at > max(moment, 0))

    def _times_and_numbers(self, value: str) -> Iterator[tuple[float, float]]:
        # A process that attaches between the two reads makes the second column longer.
        times, numbers = _table.column(self._times[value]), _table.column(self.columns[value])
        return zip(times, numbers, strict=False)


class PerProcess(Metric):
    """A number that lasts only as long as its process. The reader says whose rows are in use."""

    def set(self, number: float, value: str = "") -> None:
        _table.cells[_table.start + self.columns[value]] = number

    def total(self, rows: Iterable[int], value: str = "") -> float:
        return sum(_table.cells[row * _COLUMNS + self.columns[value]] for row in rows)


class Histogram:
    def __init__(self, name: str, doc: str, bounds: Sequence[float]) -> None:
        self.name, self.doc, self._bounds = name, doc, bounds
        self._sum = _table.allocate(1)
        self._first = _table.allocate(len(bounds) + 1)

    def observe(self, number: float) -> None:
        bucket = self._first + bisect.bisect_left(self._bounds, number)
        with _table.lock:
            _table.cells[_table.start + bucket] += 1
            _table.cells[_table.start + self._sum] += number

    def observe_all(self, numbers: Sequence[float]) -> None:
        ordered, below = sorted(numbers), 0
        with _table.lock:
            for offset, bound in enumerate([*self._bounds, math.inf]):
                up_to = bisect.bisect_right(ordered, bound)
                _table.cells[_table.start + self._first + offset] += up_to - below
                below = up_to
            _table.cells[_table.start + self._sum] += sum(ordered)

    def total(self) -> float:
        return sum(_table.column(self._sum))

    def buckets(self) -> Iterator[tuple[str, float]]:
        """Each upper bound, with the count of observations up to it."""
        count = 0.0
        for offset, bound in enumerate([*map(str, map(float, self._bounds)), "+Inf"]):
            count += sum(_table.column(self._first + offset))
            yield bound, count
