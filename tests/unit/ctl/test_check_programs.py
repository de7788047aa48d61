from pathlib import Path
from unittest import mock

import pytest

from metadata_proxy.config.settings import load
from metadata_proxy.ctl.checks import builtin, node, programs
from metadata_proxy.model.constants import STOCK_NAMES
from metadata_proxy.privileged import system

DHCP_UNIT = "metadata-proxy-dhcp"


@pytest.mark.parametrize(
    ("options", "needed"),
    [
        ("", ["ip", "dnsmasq", "ovs-vsctl"]),
        ("interface_driver = linuxbridge\nforce_metadata = true", ["ip", "dnsmasq", "haproxy"]),
        ("dhcp_mode = host", ["ip", "nft"]),
        ("dhcp_mode = builtin\nforce_metadata = true", ["ip", "nft", "ovs-vsctl"]),
    ],
)
def test_check_names_the_programs_that_dhcp_lacks(tmp_path, monkeypatch, options, needed):
    (config := tmp_path / "conf").write_text(f"[DEFAULT]\nservices = dhcp\n{options}\n")
    settings = load(["--config-file", str(config), "--config-dir", "/dev/null"], "metadata-proxy")
    monkeypatch.setattr(system, "search_path", lambda: str(tmp_path))
    [found] = programs.installed(settings)
    assert found.message == f"DHCP needs {', '.join(needed)}, which must be installed"
    for name in needed:
        (tmp_path / name).write_text("#!/bin/sh\n")
        (tmp_path / name).chmod(0o755)
    assert [each.level for each in programs.installed(settings)] == ["ok"]
    (tmp_path / "ip").write_text("#!/bin/sh\necho no libbpf >&2; exit 127")
    *_, broken = programs.installed(settings)
    assert (broken.level, broken.message) == ("error", "`ip -V` failed: no libbpf")


@pytest.mark.parametrize(
    ("services", "unit"),
    [("metadata", "metadata-proxy"), ("dhcp", DHCP_UNIT), ("metadata,dhcp", DHCP_UNIT)],
)
def test_check_promises_a_stop_only_of_agents_that_the_unit_conflicts_with(services, unit):
    text = (Path(__file__).parents[3] / f"etc/systemd/{unit}.service").read_text()
    for name in map(STOCK_NAMES.get, services.split(",")):
        remedy = node.stock_remedy(name, services.split(","))
        assert ("systemd unit stops it" in remedy) == (f"Conflicts={name}.service" in text)


@pytest.mark.parametrize(
    ("networks", "level"),
    [(0, "ok"), (96, "ok"), (97, "warning"), (127, "warning"), (128, "error")],
)
def test_each_dnsmasq_needs_an_inotify_instance(networks, level):
    assert node.judge_inotify("the limit", 128, networks).level == level


@pytest.mark.parametrize(
    ("limit", "networks", "is_agents", "level", "words"),
    [
        (65536, 2000, True, "ok", "the DHCP worker may open 65536"),
        (65536, 3000, True, "warning", "other nodes"),
        (1024, 19, True, "ok", "19 networks"),
        (1024, 20, True, "warning", "LimitNOFILE"),
        (1024, 300, True, "error", "LimitNOFILE"),
        (1024, 300, False, "warning", "this shell"),
    ],
)
def test_each_network_needs_descriptors(limit, networks, is_agents, level, words):
    found = builtin.judge_descriptors(limit, networks, is_agents=is_agents)
    assert (found.level, words in found.message) == (level, True)


@pytest.mark.parametrize(("mode", "level"), [("dnsmasq", "note"), ("builtin", "error")])
def test_the_built_in_mode_itself_must_reach_the_socket(tmp_path, monkeypatch, mode, level):
    text = f"[DEFAULT]\nservices = dhcp\ndhcp_mode = {mode}\nstate_path = {tmp_path}\n"
    (config := tmp_path / "conf").write_text(text)
    settings = load(["--config-file", str(config), "--config-dir", "/dev/null"], "metadata-proxy")
    monkeypatch.setattr(node.unix, "is_listening", mock.Mock(side_effect=PermissionError))
    assert [each.level for each in node.metadata_socket(settings)] == [level]


@pytest.mark.parametrize(
    ("enforce", "modules", "levels"),
    [("0", "base", []), ("1", "base", ["warning"]), ("1", f"base {node.SELINUX_MODULE}", ["ok"])],
)
def test_enforcing_selinux_needs_our_module(tmp_path, monkeypatch, enforce, modules, levels):
    (tmp_path / "enforce").write_text(enforce)
    (tmp_path / "semodule").write_text(f"#!/bin/sh\nprintf '%s\\n' {modules}")
    (tmp_path / "semodule").chmod(0o755)
    monkeypatch.setattr(node, "_ENFORCE", tmp_path / "enforce")
    monkeypatch.setattr(system, "search_path", lambda: str(tmp_path))
    settings = load(["--config-file=/dev/null", "--config-dir=/dev/null"], "metadata-proxy")
    assert [each.level for each in node.selinux(settings)] == levels
