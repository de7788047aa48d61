"""The scoreboard's shared memory."""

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
