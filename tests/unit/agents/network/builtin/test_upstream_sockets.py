"""The sockets for forwarding, when the helper cannot open them."""

import asyncio
import socket
from unittest import mock

from metadata_proxy.agents.network.builtin.upstream_sockets import UpstreamSockets
from metadata_proxy.privileged import dhcp_sockets


def test_the_log_says_why_a_network_cannot_forward(monkeypatch, caplog):
    monkeypatch.setattr(dhcp_sockets, "open_upstream", mock.Mock(side_effect=OSError("no room")))
    assert not asyncio.run(UpstreamSockets("qdhcp-a").fill([socket.AF_INET]))
    assert "forward DNS from qdhcp-a: no room" in caplog.text
