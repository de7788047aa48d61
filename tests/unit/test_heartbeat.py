"""When the next heartbeat goes, after Neutron's restart has discarded one."""

from unittest import mock

import pytest

from metadata_proxy.peers import Unavailable
from reporter import heartbeat

INTERVAL = 30
LOST, DISCARDED = Unavailable("neutron", "no reply"), None


@pytest.mark.parametrize(
    ("story", "in_step"),
    [
        ([(30, DISCARDED)], True),
        ([(30, DISCARDED), (60, DISCARDED)], False),
        ([(30, LOST), (40, DISCARDED)], False),
        ([(30, LOST), (32, "alive"), (30, DISCARDED)], True),
        ([(None, DISCARDED)], False),
    ],
)
def test_only_the_first_miss_waits_a_whole_interval(tmp_path, monkeypatch, story, in_step):
    client = mock.Mock(**{"overdue_seconds.return_value": 0})
    beat = heartbeat.Heartbeat("dhcp", tmp_path, INTERVAL, client)
    for age, reply in story:
        state = {"agent_state": {}, "heartbeat_age": age}
        monkeypatch.setattr(heartbeat.unix, "ask", mock.Mock(return_value=state))
        client.call.side_effect = [reply]
        period = beat._attempt()
    assert client.call.call_count == len(story)
    assert period == INTERVAL if in_step else period <= 4
