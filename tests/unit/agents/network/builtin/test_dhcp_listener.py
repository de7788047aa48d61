"""What the listener logs when answering fails."""

import asyncio
import socket
from unittest import mock

from metadata_proxy.agents.network.builtin import dhcp_listener
from metadata_proxy.agents.network.builtin.dhcp_responder import DhcpResponder
from metadata_proxy.model.errors import MalformedPacket
from tests.support.dhcp_served import NETWORK, SEGMENT, served


def test_one_unexpected_error_a_minute_is_logged(monkeypatch, caplog):
    clock, failed = mock.Mock(), asyncio.Queue()
    requests = [
        (100, MalformedPacket("cut short")),
        (101, KeyError("first")),
        (160, KeyError("too soon")),
        (162, KeyError("later")),
    ]
    errors = (error for _, error in requests)

    def fail(*_):
        failed.put_nowait(None)
        raise next(errors)

    async def ask():
        listener = dhcp_listener.DhcpListener({NETWORK.id: served()}, mock.Mock())
        listener.listen(ours, f"{NETWORK.id}/{SEGMENT}")
        for now, _ in requests:
            clock.monotonic.return_value = now
            guests.send(b"request")
            await failed.get()

    monkeypatch.setattr(dhcp_listener, "time", clock)
    monkeypatch.setattr(DhcpResponder, "answer6", fail)
    ours, guests = socket.socketpair(type=socket.SOCK_DGRAM)
    with ours, guests:
        asyncio.run(ask())
    assert [each.exc_info[1].args[0] for each in caplog.records] == ["first", "later"]
