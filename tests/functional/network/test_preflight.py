"""The preflight checks refuse unusable settings, using the real dnsmasq and haproxy."""

import os
import subprocess

import pytest

from metadata_proxy.agents.network import settings
from metadata_proxy.agents.network.dnsmasq import conffile, launch, preflight
from metadata_proxy.config import options
from metadata_proxy.config.settings import load
from tests.support import wait


def parsed(ini):
    argv = ["--config-file", str(ini), "--services", "dhcp"]
    return settings.parse(load(argv, "metadata-proxy", options.MASTER).conf)


@pytest.fixture
def problems(tmp_path):
    def find(text="", **given):
        (config := tmp_path / "dnsmasq.conf").write_text(text)
        usual = {"interface_driver": "linuxbridge", "dnsmasq_config_file": config}
        lines = [f"{name} = {value}" for name, value in (usual | given).items()]
        (ini := tmp_path / "agent.ini").write_text("\n".join(["[DEFAULT]", *lines]))
        return preflight.problems(parsed(ini))

    return find


@pytest.mark.parametrize(
    "text",
    [
        "",
        "port=0",
        "dhcp-ignore=tag:!known",
        "#no-daemon\nuser=nobody # x",
        "except-interface=lo",
        "dhcp-mac=set:ours,fa:16:3e:*:*:*\ndhcp-ignore=tag:!ours",
    ],
)
def test_usable_settings_pass(problems, text):
    assert problems(text, force_metadata=True, dnsmasq_dns_servers="192.0.2.1") == []


@pytest.mark.parametrize(
    ("text", "given", "cause"),
    [
        ("bogus-option=1", {}, "bad option at line 1"),
        ("", {"dnsmasq_config_file": "/no/file"}, "cannot read /no/file"),
        ("conf-file=/no/include", {}, "cannot read /no/include"),
        ("conf-dir=/no/folder", {}, "/no/folder"),
        ("port = 0\ndhcp-ignore=tag:!known", {}, "port=0 and dhcp-ignore"),
        ("dhcp-ignore=tag:known", {}, "ignores every port"),
        ("no-dhcp-interface=eth0,ns-*", {}, "every network's device"),
        ("dhcp-ignore=tag:!knwon", {}, "nothing sets that tag"),
        ("no-dhcpv4-interface=*", {}, "every network's device"),
        ("dhcp-alternate-port", {}, "no guest uses"),
        ("no-daemon", {}, "foreground"),
        ("bind-interfaces", {}, "--bind-dynamic"),
        ("dhcp-leasefile=/tmp/leases", {}, "same lease file"),
        ("user=no-such-user", {}, "no-such-user does not exist"),
        ("log-facility=/no/folder/log", {}, "/no/folder"),
        ("enable-tftp\ntftp-root=/no/folder", {}, "/no/folder"),
        ("dnssec", {}, "trust-anchor"),
        ("", {"dnsmasq_dns_servers": "192.0.2.1#port"}, "refuses dnsmasq_dns_servers"),
        ("", {"force_metadata": True, "metadata_proxy_group": "no-such-group"}, "no-such-group"),
    ],
)
def test_each_problem_is_named(problems, text, given, cause):
    [found] = problems(text, **given)
    assert cause in found


@pytest.mark.parametrize(("version", "is_refused"), [("2.9", 1), ("2.80", 1), ("2.81rc1", 0)])
def test_an_old_dnsmasq_is_refused(problems, tmp_path, monkeypatch, version, is_refused):
    (stub := tmp_path / "dnsmasq").write_text(f"#!/bin/sh\necho Dnsmasq version {version}\n")
    stub.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    assert problems() == [f"dnsmasq {version} is too old; install 2.81 or later"] * is_refused


def test_root_only_config_file_is_tested_only_as_root(problems, tmp_path):
    assert problems("bogus-option=1")
    (config := tmp_path / "dnsmasq.conf").chmod(0o600)
    own, asked = parsed(tmp_path / "agent.ini"), []
    os.seteuid(65534)
    try:
        assert preflight.problems(own) == preflight.problems(own, asked.append) == []
    finally:
        os.seteuid(0)
    assert asked == [[f"--conf-file={config}"]]


@pytest.mark.parametrize("suffixes", ["", ",.bak", ",*.conf", ",*.conf,*.bak,b.conf"])
def test_a_folder_includes_the_files_that_dnsmasq_reads(tmp_path, suffixes):
    (folder := tmp_path / "d").mkdir()
    (config := tmp_path / "main").write_text(f"conf-dir={folder}{suffixes}\n")
    for name in "a.conf", "ab.conf", "a.bak", "plain", ".hidden.conf", "a~", "#a#":
        (folder / name).write_text("bogus\n")
        test = subprocess.run(["/usr/sbin/dnsmasq", "--test", "-C", config], capture_output=True)
        assert conffile.read(str(config)).lines == ["bogus"] * test.returncode, name
        (folder / name).unlink()


def test_a_file_removed_from_a_folder_is_a_change_to_an_adopted_process(tmp_path):
    (folder := tmp_path / "d").mkdir()
    (included := folder / "a.conf").write_text("cache-size=1\n")
    (config := tmp_path / "main").write_text(f"conf-dir={folder}\n")
    arguments, started_at = [f"--conf-file={config}"], config.stat().st_ctime
    assert launch.adopted(arguments, started_at) == launch.now(arguments)

    def has_the_clock_ticked():
        included.touch()
        return included.stat().st_ctime > started_at

    wait.until(has_the_clock_ticked)
    included.unlink()
    assert launch.adopted(arguments, started_at) != launch.now(arguments)


def test_only_real_comments_are_dropped(tmp_path):
    kept = ['txt-record=a,"b # c"', "server=192.0.2.1#53", "dhcp-ignore=#known"]
    (config := tmp_path / "main").write_text("# one\n" + "".join(f" {x} # two\n" for x in kept))
    assert conffile.read(str(config)).lines == kept
