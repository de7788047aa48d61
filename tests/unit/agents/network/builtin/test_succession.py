"""What a new worker makes of the previous worker's state."""

import json
import socket
from unittest import mock

from metadata_proxy.agents.network.builtin.succession import NetworkSuccession
from metadata_proxy.runtime import handover
from tests.support.dhcp_served import NETWORK, SEGMENT, served


def test_an_unusable_network_costs_no_other_its_sockets(server, caplog):
    good = json.loads(server.encode(served()))
    with socket.socket(socket.AF_UNIX) as ours, socket.socket(socket.AF_UNIX) as theirs:
        kept = {handover.inode(each.fileno()): each for each in (theirs, ours)}
        sockets = [
            [key, SEGMENT, [1, 2], {"dhcp4": inode}]
            for key, inode in zip(["unusable", NETWORK.id], kept, strict=True)
        ]
        state = {"layout": 1, "networks": [good | {"version": 2}, good], "sockets": sockets}
        previous = mock.Mock(request=lambda: json.dumps(state), kept_sockets=lambda: kept)
        NetworkSuccession(previous, mock.Mock(), server).inherit()
        assert [*server.networks] == [NETWORK.id]
        assert server.sockets.take_all() == [ours]
    assert "its format is 2" in caplog.text
