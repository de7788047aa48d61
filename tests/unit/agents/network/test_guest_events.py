"""The lines about ready ports are bounded for each port, and for a restart as a whole."""

import logging

import pytest

from metadata_proxy.agents.network import guest_events
from metadata_proxy.model.port import Port
from metadata_proxy.monitoring.logs import guest_log


@pytest.fixture
def log(caplog, monkeypatch):
    caplog.set_level(logging.INFO)
    monkeypatch.setattr(guest_events, "LINES_PER_SECOND", 0)
    monkeypatch.setattr(guest_log, "LINES_PER_SECOND", 0)
    return guest_events.ReadyLog()


def test_restart_with_10000_ports_logs_100_and_a_summary(log, caplog):
    ports = [Port(str(n), "n", "", (), active=n >= 4000) for n in range(10_000)]
    log.reported(ports[:5000], False, False)
    log.reported(ports[5000:], False, True)
    assert len(caplog.messages) == guest_events.LINES_AT_ONCE + 1
    assert caplog.messages[-1].endswith("6000 that were ACTIVE already, and 3900 others")


def test_a_port_that_keeps_changing_does_not_silence_another(log, caplog):
    log.reported([Port("noisy", "n", "", ())] * 500 + [Port("quiet", "n", "", ())], True, True)
    assert len(caplog.messages) == guest_log.LINES_AT_ONCE + 1
    assert caplog.messages[-1] == "Port quiet of network n is reported as ready"
