"""`check` on a node with serve_routers = false."""

import socket

import pytest

from metadata_proxy.config import settings
from metadata_proxy.ctl.checks import node


@pytest.fixture
def levels(tmp_path, monkeypatch):
    """Return a function that checks a node which has these namespaces."""
    (namespaces := tmp_path / "netns").mkdir()
    monkeypatch.setattr(node, "_NAMESPACES", namespaces)

    def find(*names, serve_routers=False):
        for name in names:
            (namespaces / name).touch()
        (config := tmp_path / "agent.ini").write_text(
            f"[DEFAULT]\ndhcp_mode = host\nserve_routers = {serve_routers}\n"
            f"metadata_proxy_socket = {tmp_path}/socket\n"
        )
        argv = ["--config-file", str(config), "--services", "metadata,dhcp"]
        return [each.level for each in node.routers(settings.load(argv, "metadata-proxy"))]

    return find


def test_a_node_without_routers_passes(levels):
    assert levels("qdhcp-1") == ["ok"]


def test_a_router_that_nothing_answers_is_a_warning(levels):
    assert levels("qrouter-1") == ["warning"]


def test_another_metadata_agent_may_answer_the_routers(levels, tmp_path):
    with socket.create_server(str(tmp_path / "socket"), family=socket.AF_UNIX):
        assert levels("qrouter-1") == ["ok"]


def test_nothing_is_said_while_routers_are_served(levels):
    assert levels("qrouter-1", serve_routers=True) == []
