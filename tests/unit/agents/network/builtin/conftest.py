from unittest import mock

import pytest

from metadata_proxy.agents.network.builtin import settings
from metadata_proxy.agents.network.builtin.guest_server import GuestServer
from metadata_proxy.config import options
from metadata_proxy.config.settings import load
from tests.support.dhcp_served import HOST


@pytest.fixture
def server(tmp_path):
    ini = tmp_path / "agent.ini"
    ini.write_text(f"[DEFAULT]\nstate_path = {tmp_path}\ninterface_driver = linuxbridge\n")
    argv = ["--config-file", str(ini), "--services", "dhcp"]
    conf = load(argv, "metadata-proxy", options.MASTER).conf
    return GuestServer(settings.parse(conf), HOST, keeper=mock.Mock())
