"""Heartbeats: one per interval, for as long as the workers answer."""

import json
import signal
import time

import pytest

from tests.support import wait
from tests.support.agent import REPORTER, WORKER

INTERVAL = 0.5


@pytest.mark.parametrize(("configured", "workers"), [(0, 1), (1, 1), (4, 4)])
def test_one_heartbeat_per_interval_while_children_are_killed(site, configured, workers):
    agent = site.start(metadata_workers=configured, report_interval=INTERVAL)
    site.assert_one_heartbeat_each(INTERVAL)
    for role in WORKER, REPORTER:
        before = agent.children(role)
        before[0].kill()
        agent.child(role, other_than=before)
        site.assert_one_heartbeat_each(INTERVAL)
    assert (len(agent.children(WORKER)), len(agent.children(REPORTER))) == (workers, 1)
    site.boot().assert_served()


def test_reports_use_the_stock_agents_type_binary_and_host(shared):
    shared.heartbeats(2)
    first, latest = shared.neutron.reports[0].state, shared.neutron.reports[-1].state
    assert first["start_flag"] is True
    assert not latest.get("start_flag")
    assert [latest[key] for key in ("agent_type", "binary", "host", "topic")] == [
        "Metadata agent",
        "neutron-metadata-agent",
        "node-1",
        "N/A",
    ]
    stock = {
        "metadata_proxy_socket": str(shared.socket),
        "nova_metadata_host": "127.0.0.1",
        "nova_metadata_port": shared.nova.server_port,
        "log_agent_heartbeats": False,
    }
    assert stock.items() <= latest["configurations"].items()
    assert shared.nova.secret not in json.dumps(latest)


def test_a_reload_under_another_host_name_registers_that_name_at_once(site):
    agent = site.start(report_interval=600)
    site.heartbeats(1)
    site.configure(report_interval=600, host="node-2")
    agent.signal(signal.SIGHUP)
    wait.until(lambda: len(site.neutron.reports) > 1, what="the second heartbeat")
    assert [(each.state["host"], each.state["start_flag"]) for each in site.neutron.reports] == [
        ("node-1", True),
        ("node-2", True),
    ]


def test_no_heartbeats_while_the_workers_are_frozen(site):
    agent = site.start(metadata_workers=2, child_timeout=120, report_interval=INTERVAL)
    site.heartbeats(1)
    workers = wait.until(lambda: (found := agent.children(WORKER))[1:] and found)
    for worker in workers:
        worker.suspend()
    wait.until(lambda: site.health("/livez")[0] == 503, what="/livez to fail")
    count = len(site.neutron.reports)
    for route in "/livez", "/readyz":
        status, body = site.health(route)
        assert status == 503
        assert "metadata" in json.loads(body)["failing"]
    time.sleep(3 * INTERVAL)
    assert len(site.neutron.reports) == count
    workers[0].resume()
    site.heartbeats(2)
    assert site.health("/livez")[0] == 200


def test_an_interval_of_zero_disables_reports(site):
    site.start(report_interval=0)
    site.boot().assert_served()
    time.sleep(3)
    assert site.neutron.reports == []
    assert "Traceback" not in site.agent.output
