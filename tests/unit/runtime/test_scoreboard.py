"""The scoreboard's shared memory."""

import itertools
import os

from metadata_proxy.monitoring import metrics
from metadata_proxy.runtime import scoreboard


def test_a_reader_sums_every_used_row_and_allocates_no_others(monkeypatch):
    monkeypatch.setattr(scoreboard, "_table", scoreboard._Table())
    descriptor = scoreboard.create()
    try:
        for row in 7, 0, 3:
            scoreboard.attach(descriptor, row)
            metrics.DROPPED_LINES.add(amount=row + 1)
        assert metrics.DROPPED_LINES.read() == 8 + 1 + 4
        found = os.fstat(descriptor)
        assert found.st_blocks * 512 < found.st_size * 0.6

        scoreboard.attach(descriptor, scoreboard.ROWS - 1)
        metrics.DROPPED_LINES.add()
        assert metrics.DROPPED_LINES.read() == 14
    finally:
        os.close(descriptor)


def test_a_gauge_is_readable_while_new_processes_attach(monkeypatch):
    monkeypatch.setattr(scoreboard, "_table", table := scoreboard._Table())
    descriptor, rows, column = scoreboard.create(), itertools.count(1), table.column

    def column_after_an_attach(index):
        scoreboard.attach(descriptor, next(rows))
        return column(index)

    try:
        scoreboard.attach(descriptor, 0)
        metrics.GUESTS.set(5)
        monkeypatch.setattr(table, "column", column_after_an_attach)
        assert (metrics.GUESTS.read(), metrics.GUESTS.set_since(0)) == (5, {5})
    finally:
        os.close(descriptor)


def test_an_upgraded_reporter_runs_without_writing_to_an_earlier_masters_table(monkeypatch):
    monkeypatch.setattr(scoreboard, "_table", scoreboard._Table())
    descriptor = scoreboard.create()
    try:
        os.ftruncate(descriptor, size := 1024 * 512 * 8)
        scoreboard.attach(descriptor, 4)
        metrics.DROPPED_LINES.add()
        assert metrics.DROPPED_LINES.read() == 1
        assert os.pread(descriptor, size, 0).count(0) == size
    finally:
        os.close(descriptor)
