"""What the backend does without a namespace. The contract tests have the rest."""

from dataclasses import replace
from unittest import mock

from metadata_proxy.agents.network.builtin import settings
from metadata_proxy.agents.network.builtin.backend import BuiltinBackend
from metadata_proxy.agents.network.builtin.guest_server import GuestServer
from metadata_proxy.agents.network.builtin.port_index import PortIndex
from metadata_proxy.config import options
from metadata_proxy.config.settings import load
from tests.support.dhcp_served import HOST, NEAR, NETWORK


def test_the_ports_of_a_network_that_needs_no_server_are_not_indexed(tmp_path):
    ini = tmp_path / "agent.ini"
    ini.write_text(f"[DEFAULT]\nstate_path = {tmp_path}\ninterface_driver = linuxbridge\n")
    argv = ["--config-file", str(ini), "--services", "dhcp"]
    conf = load(argv, "metadata-proxy", options.MASTER).conf
    server = GuestServer(settings.parse(conf), HOST, keeper=mock.Mock())
    backend = BuiltinBackend(NETWORK.id, (), server)
    with mock.patch.object(PortIndex, "update") as update:
        assert backend.apply(replace(NETWORK, up=False), {NEAR.id: NEAR}, verify=False) == set()
    update.assert_not_called()
    assert server.networks == {}
