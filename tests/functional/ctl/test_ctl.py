import re
import socket
import subprocess
import sys

from tests.support import ctl, wait
from tests.support.agent import WORKER
from tests.support.deployment import new_id


def test_status_lists_every_process_and_upstream(shared):
    shared.heartbeats(2)
    wait.until(lambda: shared.health("/readyz")[0] == 200, what="/readyz to pass")
    found = ctl.data("--config-file", shared.config, "status")
    assert found["peers"] == {"broker": "ok", "neutron": "ok", "nova": "ok"}
    assert {each["pid"] for each in found["processes"]} == {p.pid for p in shared.agent.session()}
    assert found["heartbeat_age"]["metadata"] >= 0
    text = ctl.run("status", "--config-file", shared.config).stdout
    assert ["metadata", str(shared.agent.child(WORKER).pid), "ready"] in [
        line.split()[:3] for line in text.splitlines()
    ]


def test_status_fails_with_nova_but_liveness_does_not(shared):
    files = ("--config-file", shared.config)
    with shared.nova.outage():
        wait.until(lambda: shared.health("/readyz")[0] == 503, what="/readyz to fail")
        found = ctl.data("status", *files)
        assert (found["ok"], list(found["failing"])) == (False, ["nova"])
        assert ctl.run("status", "--live", *files).returncode == 0
        level, message = ctl.findings(*files)["nova"]
        assert (level, "nova_metadata_host" in message) == ("error", True)


def test_missing_agent_or_config_file_is_reported(site):
    site.configure()
    for argv, message in (
        (["--config-file", site.config], "no agent is listening"),
        (["--config-file", "/nonexistent.ini"], "cannot read /nonexistent.ini"),
    ):
        result = ctl.run("status", *argv)
        assert (result.returncode, result.stdout) == (1, "")
        assert message in result.stderr


def test_check_says_what_to_fix(site):
    site.configure(metadata_proxy_shared_secret="not-novas", metadata_wokers=2)
    stock = site.folder / "neutron-metadata-agent"
    stock.write_text("input()")
    with subprocess.Popen(
        [sys.executable, stock], stdin=subprocess.PIPE, stderr=subprocess.PIPE
    ) as other:
        everything = ctl.data("check", "--config-file", site.config)["findings"]
        other.kill()
    said = [(each["level"], each["message"]) for each in everything]
    for level, text in (
        ("warning", "did you mean metadata_workers?"),
        ("error", "Nova refuses our shared secret"),
        ("ok", "answers a lookup"),
    ):
        assert any(level == found and text in message for found, message in said), said
    assert re.search(
        rf"neutron-metadata-agent is running as pid [0-9, ]*\b{other.pid}\b", str(said)
    )
    assert "not-novas" not in str(said)


def test_check_names_the_broker(site):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        site.configure(transport_url=f"rabbit://u:pa55@127.0.0.1:{closed.getsockname()[1]}/")
        found = ctl.findings("--config-file", site.config)
    assert (found["broker"][0], found["secret"][0]) == ("error", "ok")
    assert "transport_url" in found["broker"][1]
    assert "pa55" not in str(found)


def test_explain_shows_how_a_request_would_be_identified(shared):
    def explain(*argv):
        return ctl.data("explain", "--config-file", shared.config, *argv)

    vm, router = shared.boot(), new_id()
    assert "has no interfaces" in explain("--router", router, vm.address)["why"]
    shared.attach(router, vm.network)
    found = explain("--router", router, vm.address)
    assert (found["port"], found["instance"]) == (vm.port["id"], vm.instance.id)
    twin = shared.boot(vm.address, vm.network)
    refused = explain("--network", vm.network, vm.address)
    assert refused["status"] == 404
    assert twin.port["id"] in refused["why"]
