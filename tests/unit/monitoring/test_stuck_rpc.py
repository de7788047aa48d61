from metadata_proxy.monitoring.health.status import StuckRpcDetector
from metadata_proxy.runtime.agent_state import LAST_HEARTBEAT


def test_blocked_calls_are_a_fault_only_once_heartbeats_get_through(monkeypatch):
    now, blocked_since, heartbeat = 1000, 1000, 990
    monkeypatch.setattr(LAST_HEARTBEAT, "read", lambda _: heartbeat)
    detector = StuckRpcDetector("metadata", lambda: now - blocked_since, lambda: now)
    for now in range(1001, 1200):  # noqa: B007
        assert detector.liveness_error() is None, "the broker is down for the reporter too"
    heartbeat = 1199
    for now in range(1200, 1231):  # noqa: B007
        assert detector.liveness_error() is None, "the library gets time to reconnect"
    now = 1232
    assert "hang" in detector.liveness_error()
    blocked_since = now
    assert detector.liveness_error() is None
