"""What the driver does before the agent's first pass."""

from unittest import mock

from metadata_proxy.agents.network import network_plan
from metadata_proxy.agents.network.builtin import network_file
from metadata_proxy.agents.network.builtin.driver import BuiltinDriver
from metadata_proxy.agents.network.builtin.network_sockets import NetworkSockets
from tests.support.dhcp_served import NETWORK, SEGMENT, served


def test_start_opens_the_saved_networks_sockets_although_another_fails(server, caplog):
    folder = network_plan.folder(server.settings.network.folder, NETWORK.id, SEGMENT)
    folder.mkdir(parents=True)
    network_file.write(folder, server.encode(served()))
    driver = BuiltinDriver(server)
    driver.create_backend("broken", ()).load = mock.Mock(side_effect=KeyError("a bug"))
    driver.create_backend(NETWORK.id, driver.found()[NETWORK.id])
    with mock.patch.object(NetworkSockets, "open") as opened:
        driver.start(threads=mock.Mock(), request_pass=mock.Mock())
    opened.assert_called_once_with(network := server.networks[NETWORK.id], mock.ANY)
    assert network.index.ports.keys() == served().index.ports.keys()
    assert "a bug" in caplog.text
