"""What the backend does without a namespace. The contract tests have the rest."""

from dataclasses import replace
from unittest import mock

from metadata_proxy.agents.network.builtin.backend import BuiltinBackend
from metadata_proxy.agents.network.builtin.port_index import PortIndex
from tests.support.dhcp_served import NEAR, NETWORK, V4, port


def test_the_ports_of_a_network_that_needs_no_server_are_not_indexed(server):
    backend = BuiltinBackend(NETWORK.id, (), server)
    with mock.patch.object(PortIndex, "update") as update:
        assert backend.apply(replace(NETWORK, up=False), {NEAR.id: NEAR}, verify=False) == set()
    update.assert_not_called()
    assert server.networks == {}


def test_a_skipped_option_is_logged_once_while_its_port_has_it(server, caplog):
    def logged(*names, address="10.0.0.5"):
        caplog.clear()
        held = port(1, (V4, address), options=[(name, "\n", 4) for name in names])
        backend.apply(NETWORK, {held.id: held}, verify=False)
        return [each.split('"')[1] for each in caplog.messages if "skipped the option" in each]

    backend = BuiltinBackend(NETWORK.id, (), server)
    assert logged("224") == ["224"]
    assert logged("224", address="10.0.0.6") == []
    assert logged("224", "225") == ["225"]
    assert logged() == []
    assert logged("224") == ["224"]
