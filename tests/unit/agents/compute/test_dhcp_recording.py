"""What a batch of DHCP exchanges leaves in a guest's activity."""

from metadata_proxy.agents.compute.dhcp_recording import ExchangeRecorder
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
