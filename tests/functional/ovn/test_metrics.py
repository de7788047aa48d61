"""What /metrics shows under OVN, compared with the docs and the dashboard."""

import math

import pytest

from metadata_proxy import __version__
from tests.functional.monitoring.test_scrape import (
    by_label,
    documented,
    families,
    full_scrape,
    scrape,
    wait_for_readiness,
)
from tests.support import wait
from tests.support.agent import HELPER
from tests.support.deployment import past_503
from tests.support.ovn_deployment import SERVICE
from tests.support.prometheus import QUERIES, promtool


def test_a_scrape_has_the_documented_metrics_without_those_of_dhcp_and_dns(running):
    body = full_scrape(running)
    assert promtool("check", "metrics", input=body) == ""
    assert families(body) == documented(without=("DHCP service:", "Host mode:"))
    values = scrape(running)
    assert values["build_info", SERVICE, __version__] == 1
    assert set(by_label(values, "drops_total")) == {
        *("frame_rate", "packet_rate", "connection_rate"),
        *("metadata_connections", "metadata_queue", "metadata_reply_memory"),
    }
    taps = [query for query in QUERIES if "host_guests" in query or "unmatched_taps" in query]
    assert [SERVICE in query for query in taps] == [True, True]


def test_guests_requests_syncs_and_heartbeats_are_counted(running):
    vm = running.boot(running.network("10.0.0.0/24"), "10.0.0.5")
    assert past_503(vm.fetch).status == 200
    assert vm.fetch("/no-such-path").status == 404
    expected = {
        "host_guests": 1,
        "host_unmatched_taps": 0,
        ("requests_total", "200"): 1,
        ("not_found_total", "nova"): 1,
    }
    wait.until(lambda: expected.items() <= scrape(running, "?checks=false").items())
    assert running.metric("request_seconds_count") >= 2
    assert running.metric("dhcp_syncs_total", "done") > 0
    assert 0 < running.metric("last_sync_age_seconds") < math.inf
    wait.until(lambda: 0 < running.metric("heartbeat_age_seconds", SERVICE) < math.inf)
    running.northbound.delete_port(vm.port)
    wait.until(lambda: running.metric("host_unmatched_taps") == 1, what="the unmatched tap")
    running.chassis.unplug(vm)


def test_every_role_has_its_memory(running):
    roles = {"master", SERVICE, "helper", "health", "log-writer", "reporter"}
    wait.until(lambda: set(by_label(scrape(running, "?checks=false"), "memory_bytes")) == roles)
    [helper] = running.host.processes(HELPER)
    real = pytest.approx(helper.memory_info().rss, 0.1)
    wait.until(lambda: running.metric("memory_bytes", "helper") == real, what="the helper's memory")


def test_an_outage_of_either_database_shows_as_its_peer(running):
    wait_for_readiness(running, 1, ovsdb=1, southbound=1, nova=1)
    with running.central.stopped("sb"):
        wait_for_readiness(running, 0, ovsdb=1, southbound=0, nova=1)
    wait_for_readiness(running, 1, ovsdb=1, southbound=1, nova=1)
    with running.chassis.stopped("db"):
        wait_for_readiness(running, 0, ovsdb=0, nova=1)
    wait_for_readiness(running, 1, ovsdb=1, southbound=1, nova=1)
