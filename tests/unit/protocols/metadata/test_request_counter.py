"""A refusal before the lookup counts for the right guest, or for none."""

import pytest

from metadata_proxy.http.fair_queue import QueueKey
from metadata_proxy.http.wsgi import RequestState
from metadata_proxy.model.identity import Identity
from metadata_proxy.monitoring import activity, metrics
from metadata_proxy.protocols.metadata.request_counter import RequestCounter

SENDER = QueueKey("network", "10.0.0.5")


@pytest.fixture(autouse=True)
def _own_table(monkeypatch):
    monkeypatch.setattr(activity, "TABLE", activity.ActivityTable())


def dropped():
    return {key: each.metadata.dropped for key, each in activity.TABLE.read().guests.items()}


@pytest.mark.parametrize("limit", ["connections", "queue", "reply_memory"])
def test_host_mode_knows_a_refused_guest_by_its_source_address(limit):
    guests = {"100.64.0.1": activity.GuestKey("port", "vm", "network", "10.0.0.5")}
    before = metrics.DROPS.read(f"metadata_{limit}")
    RequestCounter(guests.get).count(RequestState(0, SENDER, "100.64.0.1", refused_by=limit), 503)
    assert dropped() == {("port", "vm"): 1}
    assert metrics.DROPS.read(f"metadata_{limit}") == before + 1


def test_refusals_stop_counting_for_a_guest_once_its_address_is_unknown():
    counter, identity = RequestCounter(), Identity("vm", "project", "port", "network", "lookup")
    counter.count(RequestState(0, SENDER, identity=identity), 200)
    counter.count(RequestState(0, SENDER, refused_by="queue"), 503)
    counter.count(RequestState(0, SENDER), 404)
    counter.count(RequestState(0, SENDER, refused_by="queue"), 503)
    assert dropped() == {("port", "vm"): 1}
