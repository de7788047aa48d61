"""How the master shares the time of a stop between the workers and the log writer."""

from types import SimpleNamespace
from unittest import mock

import pytest

from metadata_proxy.http.drain import DRAIN_SECONDS
from metadata_proxy.master import arbiter
from metadata_proxy.master.process_plan import LOG_WRITER

WORKER, WRITER = 11, 12


@pytest.mark.parametrize(("drain", "grace_seconds"), [(0, 3), (DRAIN_SECONDS - 1, 1.6), (60, 0.6)])
def test_log_writer_gets_the_time_that_the_drain_left_over(monkeypatch, drain, grace_seconds):
    def end(pids, seconds):
        given.append((pids, seconds))
        clock.monotonic.return_value += drain

    given, clock = [], mock.Mock(**{"monotonic.return_value": 0})
    monkeypatch.setattr(arbiter, "time", clock)
    roles = {WORKER: "metadata", WRITER: LOG_WRITER}
    children = {pid: SimpleNamespace(role=SimpleNamespace(name=n)) for pid, n in roles.items()}
    arbiter.Master.stop(mock.Mock(WORKERS=children, _end=end, _is_restarting=False))
    assert [pids for pids, _ in given] == [{WORKER}, {WRITER}]
    assert given[-1][1] == pytest.approx(grace_seconds)
