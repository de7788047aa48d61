"""When heartbeats are sent, by which reporter, and what is logged when Neutron accepts none."""

import itertools
import threading
import time
from unittest import mock

import pytest

from metadata_proxy.config.settings import load
from metadata_proxy.monitoring.health import heartbeats
from metadata_proxy.runtime.upstream_health import Unavailable
from metadata_proxy.sources.neutron import client as neutron_client
from reporter import heartbeat, main, report_loop
from reporter.lock import ReporterLock

INTERVAL = 30
LOST, DISCARDED = Unavailable("neutron", "no reply"), None


@pytest.mark.parametrize(
    ("history", "waits_full_interval"),
    [
        ([(30, DISCARDED)], True),
        ([(30, DISCARDED), (60, DISCARDED)], False),
        ([(30, LOST), (40, DISCARDED)], False),
        ([(30, LOST), (32, "alive"), (30, DISCARDED)], True),
        ([(None, DISCARDED)], False),
    ],
)
def test_only_the_first_miss_waits_a_whole_interval(
    tmp_path, monkeypatch, history, waits_full_interval
):
    client = mock.Mock(**{"overdue_seconds.return_value": 0})
    beat = heartbeat.Heartbeat("dhcp", tmp_path, INTERVAL, client)
    for age, reply in history:
        state = {"agent_state": {}, "heartbeat_age": age}
        monkeypatch.setattr(report_loop.unix, "ask", mock.Mock(return_value=state))
        client.call.side_effect = [reply]
        period = beat._attempt()
    assert client.call.call_count == len(history)
    assert period == INTERVAL if waits_full_interval else period <= 4


@pytest.mark.parametrize(("reply", "latest"), [(DISCARDED, 20 + 25), (LOST, INTERVAL)])
def test_hosts_whose_calls_end_together_retry_apart(tmp_path, monkeypatch, reply, latest):
    """Each call has waited 20 s in Neutron's queue, which is longer than the back-off."""
    state = {"agent_state": {}, "heartbeat_age": 3 * INTERVAL}
    monkeypatch.setattr(report_loop.unix, "ask", mock.Mock(return_value=state))
    clock = mock.Mock(**{"monotonic.side_effect": itertools.count(step=20)})
    monkeypatch.setattr(heartbeat, "time", clock)
    client = mock.Mock(**{"overdue_seconds.return_value": 0, "call.side_effect": [reply] * 400})
    beat, periods = heartbeat.Heartbeat("dhcp", tmp_path, INTERVAL, client, spread=125), []
    for _ in range(400):
        beat._failures = 1
        periods.append(beat._attempt())
    assert 20 <= min(periods) < 23
    assert latest - 3 < max(periods) <= latest


def attempts(folder, monkeypatch, replies, **state):
    client = mock.Mock(**{"overdue_seconds.return_value": 0, "call.side_effect": replies})
    state = {"agent_state": {}, "heartbeat_age": INTERVAL} | state
    monkeypatch.setattr(report_loop.unix, "ask", mock.Mock(return_value=state))
    beat = heartbeat.Heartbeat("dhcp", folder, INTERVAL, client)
    for _ in replies:
        beat._attempt()
    return client.call.call_count


@pytest.mark.parametrize(
    ("replies", "advised"),
    [
        ([LOST, DISCARDED, "alive"] * 3, False),
        ([DISCARDED, DISCARDED, "revived"], False),
        ([DISCARDED] * 5, True),
    ],
)
def test_clock_warning_is_logged_only_after_repeated_discards(
    tmp_path, monkeypatch, caplog, replies, advised
):
    attempts(tmp_path, monkeypatch, replies)
    assert caplog.text.count("check the clocks") == advised


@pytest.mark.parametrize(("silent", "taken_over"), [(INTERVAL, False), (2 * INTERVAL, True)])
def test_only_a_silent_reporter_loses_its_lock(tmp_path, monkeypatch, silent, taken_over):
    first = ReporterLock(tmp_path / "reporter.lock")
    assert first.hold()
    sent = attempts(tmp_path, monkeypatch, ["alive"], heartbeat_age=600, reporter_age=silent)
    assert (bool(sent), first.hold()) == (taken_over, not taken_over)


def test_a_stuck_heartbeat_thread_stops_the_reporters_signs_of_progress(tmp_path, monkeypatch):
    (config := tmp_path / "conf").write_text(f"[DEFAULT]\nstate_path = {tmp_path}\n")
    settings = load(["--config-file", str(config)], "metadata-proxy")
    entered, released, shown, before_the_hour = threading.Event(), threading.Event(), [], []
    client = mock.Mock(**{"overdue_seconds.return_value": 0})
    monkeypatch.setattr(neutron_client, "RpcClient", lambda *_, **__: client)
    monkeypatch.setattr(ReporterLock, "hold", lambda _: entered.set() or released.wait())
    turns = iter(range(4))

    def stopping():
        turn = next(turns)
        if turn == 1:
            assert entered.wait(30)
            before_the_hour.extend(shown)
            later = mock.Mock(monotonic=lambda: time.monotonic() + 3600)
            monkeypatch.setattr(report_loop, "time", later)
        if turn == 3:
            released.set()
        return released.is_set()

    main._report(main._heartbeats(settings), lambda: shown.append("progress"), stopping)
    assert shown == before_the_hour == ["progress"]


@pytest.mark.parametrize(
    ("interval", "accepted", "asked", "text"),
    [(30, 70, 10, "None"), (0, 900, 900, "None"), (30, 80, 10, "Neutron"), (30, 80, 80, "frozen")],
)
def test_overdue_message_names_neutron_or_the_reporter(interval, accepted, asked, text):
    assert text in str(heartbeats.overdue(interval, accepted, asked))
