"""`serve_routers = false`: one worker and one heartbeat, with every command and metric working."""

import signal

import pytest

from tests.support import agent, ctl, wait
from tests.support.deployment import owner, past_503

OPTIONS = {"serve_routers": False}


@pytest.fixture(scope="module")
def vm(running):
    vm = running.boot(running.network("10.0.0.0/24"), "10.0.0.5")
    assert vm.lease("udhcpc").address == "10.0.0.5"
    assert owner(past_503(vm.configure().fetch)) == vm.port["device_id"]
    return vm


@pytest.fixture(params=["the agent's config", "only state_path"])
def config(request, running, tmp_path):
    """The command's flags. Operators often give it neither the services nor all the files."""
    if request.param == "the agent's config":
        return "--config-file", running.config, "--services", "metadata,dhcp"
    (path := tmp_path / "neutron.conf").write_text(f"[DEFAULT]\nstate_path = {running.folder}\n")
    # A host that served routers before keeps this folder.
    (running.folder / "metadata-proxy.metadata").mkdir(exist_ok=True)
    return "--config-file", path


def test_guests_are_served_without_a_metadata_worker_or_its_heartbeat(running, vm):
    assert not running.agent.children(agent.WORKER)
    assert not running.socket.exists()
    running.heartbeats(3)
    assert {each.state["agent_type"] for each in running.neutron.reports} == {"Host DHCP agent"}


def test_metrics_cover_metadata_but_no_second_heartbeat(running, vm):
    running.heartbeats(1)
    text = wait.until(lambda: b"peer_up" in (body := running.health("/metrics")[1]) and body)
    assert b'heartbeat_age_seconds{service="dhcp"}' in text
    assert b'heartbeat_age_seconds{service="metadata"}' not in text
    assert b"metadata_proxy_not_found_total" in text
    up = b'peer_up{peer="nova"} 1'
    wait.until(lambda: up in running.health("/metrics")[1], what="Nova's state")


def test_status_shows_nova_and_one_heartbeat(vm, config):
    found = wait.until(lambda: (data := ctl.data("status", *config))["ok"] and data)
    assert found["peers"] == {"broker": "ok", "neutron": "ok", "nova": "ok"}
    assert list(found["heartbeat_age"]) == ["dhcp"]


def test_guests_and_explain_do_not_miss_the_metadata_workers(vm, config):
    listed = ctl.data("guests", *config)
    assert listed["errors"] == []
    assert [each["metadata"]["last_result"] for each in listed["guests"]] == [200]
    found = ctl.data("explain", vm.port["id"], *config)
    assert found["ok"], found["steps"]
    assert {each["step"]: each["result"] for each in found["steps"]}["nova"] == "ok"


def test_a_reload_cannot_change_it(running, vm):
    before = running.config.read_text()
    running.config.write_text(before.replace("serve_routers = False", "serve_routers = True"))
    try:
        running.agent.signal(signal.SIGHUP)
        wait.until(lambda: "a change of services, serve_routers" in running.agent.output)
    finally:
        running.config.write_text(before)
    assert owner(past_503(vm.fetch)) == vm.port["device_id"]


def test_status_does_not_take_a_plain_dhcp_service_for_a_stopped_metadata_service(site):
    site.start("dhcp", serve_routers=False)
    site.wait_synced()
    result = ctl.run("status", "--config-file", site.config)
    assert result.returncode == 1
    assert "no agent is listening" in result.stderr


@pytest.mark.parametrize(("services", "mode"), [("metadata", "host"), ("metadata,dhcp", "dnsmasq")])
def test_it_is_refused_where_nothing_else_would_serve_metadata(site, services, mode):
    refused = site.start(services, dhcp_mode=mode, serve_routers=False)
    assert refused.popen.wait(60) == 78
    reason = "serve_routers = false needs dhcp_mode = host and --services metadata,dhcp"
    assert reason in refused.output
    flags = "--offline", "--config-file", site.config, "--services", services
    level, message = ctl.findings(*flags)["config"]
    assert (level, reason in message) == ("error", True)
