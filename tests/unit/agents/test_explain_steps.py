"""How `explain` judges a guest's last DHCP exchange and metadata request."""

from dataclasses import replace

import pytest

from metadata_proxy.agents.explaining import steps
from metadata_proxy.http.fair_queue import QueueKey
from metadata_proxy.http.wsgi import RequestState
from metadata_proxy.model.guest_status import GuestStatus, LeaseAttempts
from metadata_proxy.model.identity import Identity
from metadata_proxy.monitoring import activity
from metadata_proxy.protocols.metadata.request_counter import RequestCounter
from tests.support import dhcp_samples

NOW = 1000
PORT = replace(dhcp_samples.port(), device_id="vm")
SIBLING = replace(PORT, id="sibling")


@pytest.fixture(autouse=True)
def _own_table(monkeypatch):
    monkeypatch.setattr(activity, "TABLE", activity.ActivityTable())


@pytest.mark.parametrize(
    ("attempts", "result"),
    [
        (LeaseAttempts(NOW - 900, "ack", 0), "ok"),
        (LeaseAttempts(NOW - 9, "offer", 4), "unknown"),
        (LeaseAttempts(NOW - 11, "offer", 1), "broken"),
        (LeaseAttempts(NOW, "nak", 5), "broken"),
        (None, "broken"),
    ],
)
def test_ipv4_decides_the_dhcp_step(attempts, result):
    ipv4 = steps.last_exchange(4, attempts, 0, "", NOW)
    for ipv6 in None, LeaseAttempts(NOW, "reply", 0):
        assert steps.dhcp([ipv4, steps.last_exchange(6, ipv6, 0, "", NOW)]).result == result


def answer(port, status, *, by_nova):
    identity = Identity(port.device_id, "project", port.id, "network", "lookup")
    state = RequestState(0, QueueKey("network", "10.0.0.5"), identity=identity if by_nova else None)
    RequestCounter(lambda _: activity.GuestKey.of(port)).count(state, status)


def verdict(*, must_ask=False):
    return steps.last_metadata(activity.TABLE.read(), PORT, "", NOW, must_ask=must_ask).result


def test_a_404_is_ok_only_if_nova_gave_it():
    answer(PORT, 404, by_nova=False)
    assert verdict() == "unknown"
    assert activity.TABLE.read().fill(GuestStatus.of(PORT, "served")).metadata.last_result == 404
    answer(PORT, 404, by_nova=True)
    assert verdict() == "ok"


def test_no_request_is_broken_only_if_the_guest_has_asked_for_nothing_at_all():
    assert (verdict(), verdict(must_ask=True)) == ("unknown", "broken")


def test_another_port_counts_only_if_the_same_instance_was_served_through_it():
    answer(replace(SIBLING, device_id="other"), 200, by_nova=True)
    answer(SIBLING, 404, by_nova=False)
    assert verdict() == "unknown"
    answer(SIBLING, 200, by_nova=True)
    assert verdict() == "ok"
