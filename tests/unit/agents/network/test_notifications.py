from types import SimpleNamespace

import oslo_messaging
import pytest
from oslo_config import cfg

from metadata_proxy.agents.network import notifications


@pytest.mark.parametrize(("listens", "silent"), [(False, 40), (True, 0)])
def test_unstarted_listener_counts_as_silent_once_a_heartbeat_succeeds(
    monkeypatch, listens, silent
):
    client = SimpleNamespace(transport=oslo_messaging.get_rpc_transport(cfg.ConfigOpts(), "fake:/"))
    listener, now = (
        notifications.NotificationListener(client, "node", state=None, want_sync=None, period=1),
        1000,
    )
    monkeypatch.setattr(notifications, "time", SimpleNamespace(monotonic=lambda: now))
    if listens:
        listener.listener.listening.set()
    now += 500
    assert listener.silent_seconds() == 0, "the broker may be down"
    for _ in range(2):
        listener.broker_works()
        now += 20
    assert listener.silent_seconds() == silent
