"""`check` on a sealed host, with real Open vSwitch, nftables and dnsmasq."""

import http.server
import os
import socket
import subprocess
import sys
import threading

import pytest

from tests.lab import install
from tests.support import ctl

LINUX_BRIDGES = {"interface_driver": "linuxbridge"}


@pytest.fixture
def check(site, monkeypatch):
    install.apt("dnsmasq-base", "haproxy", "openvswitch-switch")
    monkeypatch.setenv("OVS_RUNDIR", str(site.folder / "ovs"))

    def check(*argv, services="dhcp", ovs="", prefix=(), **options):
        site.configure(**options)
        with site.config.open("a") as file:
            file.write(f"[ovs]\n{ovs}\n")
        argv = [*argv, "--config-file", site.config, "--config-dir=/dev/null"]
        argv += [f"--services={services}"] if services else []
        return ctl.findings(*argv, prefix=[*site.host.prefix, *prefix])

    return check


def assert_found(found, part, level, text):
    assert (found[part][0], text in found[part][1]) == (level, True), found[part]


def test_stock_command_line_is_accepted_and_nothing_is_written(site, check):
    log = site.folder / "dhcp-agent.log"
    argv = ["/usr/bin/neutron-dhcp-agent", "--log-file", log, f"--log-dir={site.folder}", "-d"]
    argv += ["--nouse-journal", "--use-syslog", "--syslog-log-facility", "LOG_LOCAL0"]
    site.configure()
    before = set(site.folder.iterdir())
    found = check(*argv, services=None, **LINUX_BRIDGES)
    assert_found(found, "folders", "ok", str(log))
    assert [part for part, (level, _) in found.items() if level == "error"] == []
    assert "stock" not in found
    assert (found["dnsmasq"][0], "nova" in found) == ("ok", False)
    assert set(site.folder.iterdir()) == before
    assert ctl.run("check", "--offline", "--no-such-flag").returncode == 2


def test_stock_dhcp_agent_running_on_the_same_files_is_reported(site, check):
    site.configure()
    (script := site.folder / "neutron-dhcp-agent").write_text("print(flush=True); input()")
    command = [*site.host.prefix, sys.executable, script, "--config-file", site.config]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as stock:
        stock.stdout.readline()
        found = check(**LINUX_BRIDGES)
        stock.kill()
    assert_found(found, "stock", "warning", f"pid {stock.pid} on the same files")


def test_a_bad_value_stops_only_the_checks_that_depend_on_it(site, check):
    found = check(services="metadata", metadata_workers="many")
    assert [found[part][0] for part in ("config", "neutron", "secret")] == ["error", "ok", "ok"]
    asked = len(site.nova.seen)
    found = check(services="metadata", nova_metadata_host="not a host")
    assert (found["neutron"][0], "nova" in found, len(site.nova.seen)) == ("ok", False, asked)


def test_another_http_service_is_not_taken_for_nova(site, check):
    with site.host.inside():
        other = http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler)
    with other:
        threading.Thread(target=other.serve_forever, args=[0.02], daemon=True).start()
        site.callback(other.shutdown)
        taken = f"--health-bind=127.0.0.1:{other.server_port}"
        found = check(taken, services="metadata", nova_metadata_port=other.server_port)
    assert_found(found, "nova", "error", "This is not Nova's metadata API")
    assert "secret" not in found
    assert_found(found, "health", "error", "already in use")


def test_all_faults_of_a_network_node_are_reported_in_one_run(site, check):
    (own := site.folder / "dnsmasq.conf").write_text("bogus-option=1\n")
    found = check(
        "--log-file=/no/folder/agent.log",
        ovs="ovsdb_connection = tcp:127.0.0.1:1",
        dnsmasq_config_file=own,
        enable_isolated_metadata=True,
        dnsmasq_dns_servers="127.0.0.53",
    )
    assert_found(found, "switch", "error", "cannot reach [ovs] ovsdb_connection tcp:127.0.0.1:1")
    assert_found(found, "dnsmasq", "error", "dnsmasq_config_file")
    assert_found(found, "socket", "error", "nothing listens on metadata_proxy_socket")
    assert_found(found, "folders", "error", "there is no folder /no/folder")
    assert_found(found, "dns", "warning", "is on loopback")
    assert (found["haproxy"][0], found["neutron"][0]) == ("ok", "ok")


def test_old_dnsmasq_unusable_folder_and_low_inotify_limit_are_reported(site, check):
    (stub := site.folder / "dnsmasq").write_text("#!/bin/sh\necho Dnsmasq version 2.80\n")
    stub.chmod(0o755)
    # A user namespace has its own limit, so the machine's limit is not changed.
    script = f'echo 0 > /proc/sys/user/max_inotify_instances && PATH={site.folder}:$PATH exec "$@"'
    with socket.create_server(str(site.socket), family=socket.AF_UNIX):
        found = check(
            prefix=["unshare", "--user", "--map-root-user", "sh", "-c", script, "sh"],
            dhcp_confs=stub / "dhcp",
            force_metadata=True,
            **LINUX_BRIDGES,
        )
    assert_found(found, "dnsmasq", "error", "2.80 is too old")
    assert_found(found, "folders", "error", f"dhcp_confs cannot be written: {stub} is not a folder")
    assert_found(found, "inotify", "error", "max_inotify_instances is 0")
    assert found["socket"][0] == "ok"


@pytest.mark.usefixtures("switch")
def test_missing_bridge_and_wrong_datapath_type_are_reported(site, check):
    database = f"ovsdb_connection = unix:{site.folder}/ovs/db.sock"
    assert check(ovs=database)["switch"][0] == "ok"
    found = check(ovs=f"{database}\nintegration_bridge = br-itn")
    assert_found(found, "switch", "error", "br-itn does not exist")
    assert_found(check(dhcp_mode="host"), "switch", "error", "set [ovs] datapath_type = netdev")
    found = check(dhcp_mode="host", ovs="datapath_type = netdev")
    assert (found["switch"][0], found["nft"][0]) == ("ok", "ok")
    assert site.host.run("nft", "list", "ruleset") == ""


def test_host_mode_reports_failing_nft_and_unreachable_switch(check):
    found = check(
        prefix=["setpriv", "--bounding-set=-net_admin", "--inh-caps=-net_admin"],
        dhcp_mode="host",
        ovs="datapath_type = netdev",
    )
    assert_found(found, "nft", "error", "Operation not permitted")
    assert_found(found, "switch", "error", "database connection failed")


def test_silent_and_refusing_dns_forwarders_are_reported(site, check):
    with site.host.inside():
        site.enter_context(socket.socket(type=socket.SOCK_DGRAM)).bind(("127.0.0.2", 53))
    server = ["dnsmasq", "--conf-file=/dev/null", "--no-resolv", "--pid-file", "--bind-interfaces"]
    site.host.run(*server, "--listen-address=127.0.0.1", "--local=/example/")
    found = check(dhcp_mode="host", dnsmasq_dns_servers="/example/127.0.0.1")
    assert (found["dns"][0], found["switch"][0]) == ("ok", "note")
    found = check(dhcp_mode="host", dnsmasq_dns_servers="/example/127.0.0.1,127.0.0.2")
    assert_found(found, "dns", "error", "127.0.0.2 does not answer")
    found = check(dhcp_mode="host", dnsmasq_dns_servers="127.0.0.1")
    assert_found(found, "dns", "error", "127.0.0.1 refuses")


@pytest.mark.usefixtures("switch")
def test_checks_that_need_more_privileges_give_a_note(site, check):
    (state := site.folder / "state").mkdir()
    (own := site.folder / "dnsmasq.conf").write_text("dhcp-option-force=26,1400\n")
    for path in state, own, (database := site.folder / "ovs/db.sock"):
        os.chown(path, 1, 1)
        path.chmod(0o700)
    # This user still reads the installation, but has none of root's capabilities.
    common = {
        "prefix": ["unshare", "--user", "--map-user=1000"],
        "ovs": f"ovsdb_connection = unix:{database}\n[agent]\nroot_helper = false",
        "state_path": state,
    }
    found = check(**common, dnsmasq_config_file=own, force_metadata=True)
    assert {found[part][0] for part in ("folders", "switch", "dnsmasq", "socket")} == {"note"}
    found = check(**common, dhcp_mode="host")
    assert {found[part][0] for part in ("folders", "switch", "nft")} == {"note"}
