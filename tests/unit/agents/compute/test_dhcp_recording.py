"""What a batch of DHCP exchanges leaves in a guest's activity."""

import pytest

from metadata_proxy.agents.dhcp_recording import ExchangeRecorder
from metadata_proxy.monitoring import activity
from tests.support import host_packets as packets


def test_a_batch_counts_every_exchange_once_and_keeps_the_last_result(monkeypatch):
    monkeypatch.setattr(activity, "TABLE", activity.ActivityTable())
    handler, recorder = packets.handler(), ExchangeRecorder()
    discover, release = (packets.frame4(packets.message4(kind)) for kind in (1, 7))
    for frame in discover, release, discover:
        handler.respond(frame)
        recorder.events.append(handler.last_exchange)
    recorder.flush()
    recorder.flush()
    [guest] = activity.TABLE.read().guests.values()
    assert (guest.dhcp.requests, guest.dhcp.last_result) == (3, "offer")


OFFER, ACK, NAK, REPLY = map(activity.DHCP_RESULTS.index, ("offer", "ack", "nak", "reply"))
OFFERED, LEASED, REFUSED = (4, 1, OFFER), (4, 3, ACK), (4, 3, NAK)


@pytest.mark.parametrize(
    ("batches", "expected"),
    [
        pytest.param([[REFUSED, OFFERED, LEASED]], {4: 0}, id="leased"),
        pytest.param([[LEASED], [REFUSED] * 2, [OFFERED]], {4: 3}, id="failures add up"),
        pytest.param([[OFFERED, LEASED] * 9 + [OFFERED]], {4: 1}, id="only since the lease"),
        pytest.param([[REFUSED, (6, 3, REPLY)]], {4: 1, 6: 0}, id="each IP version"),
        pytest.param([[(4, 8, ACK), (6, 11, REPLY), (6, 8, REPLY)]], {}, id="inform and release"),
    ],
)
def test_failures_to_get_a_lease_are_counted(monkeypatch, batches, expected):
    monkeypatch.setattr(activity, "TABLE", activity.ActivityTable())
    guest, recorder = packets.handler().guest, ExchangeRecorder()
    for batch in batches:
        recorder.events.extend((guest, *exchange) for exchange in batch)
        recorder.flush()
    record = activity.TABLE.read()
    found = {version: record.lease_attempts(guest.port, version) for version in (4, 6)}
    assert {version: each.failures for version, each in found.items() if each} == expected
