"""What /metrics shows in each mode, compared with the docs, the alert rules and the dashboard."""

import re
import time

import pytest
from prometheus_client.parser import text_string_to_metric_families

from metadata_proxy import __version__
from tests.lab import install
from tests.support import compute_host, guest, manual, metrics, wait
from tests.support.agent import HELPER, WORKER
from tests.support.deployment import Deployment
from tests.support.host_deployment import HostDeployment
from tests.support.network_node import Node
from tests.support.prometheus import QUERIES, RULES, promtool

PREFIX = "metadata_proxy_"
ROLES = {"master", "metadata", "dhcp", "helper", "health", "log-writer", "reporter"}
# As ProtectProc=invisible does. Without gid=, root's group would still see every process.
HIDE_PROCESSES = 'mount -t proc -o hidepid=2,gid=65533 proc /proc && exec "$@"'


def scrape(site, query=""):
    status, body = site.health(f"/metrics{query}")
    assert status == 200
    return metrics.parse(body)


def by_label(values, name):
    return {key[1]: value for key, value in values.items() if key[0] == name}


def wait_for_readiness(site, ready, **peers):
    def shown():
        values = scrape(site)
        return (values.get("ready"), by_label(values, "peer_up")) == (ready, peers)

    wait.until(shown, 60, f"ready {ready} with {peers}", interval=0.1)


def full_scrape(site):
    """The body of a scrape whose readiness check ended in time, and passed."""

    def attempt():
        body = site.health("/metrics")[1]
        return metrics.parse(body).get("ready") and body

    return wait.until(attempt, 60, "ready", interval=0.1)


def families(body):
    """Each metric's type and labels, under the name that the docs use."""
    found = {}
    for each in text_string_to_metric_families(body.decode()):
        name = each.name.removeprefix(PREFIX) + "_total" * (each.type == "counter")
        found[name] = each.type, {label for s in each.samples for label in s.labels} - {"le"}
    return found


def documented(without=()):
    """The same from docs/health.md, except the rows whose meaning starts with one of `without`."""
    page = (manual.DOCS / "health.md").read_text()
    rows = re.findall(r"^\| `(\w+)(?:\{(.*?)\})?` \| (counter|gauge|histogram) \| (.*)", page, re.M)
    return {
        name: (kind, set(filter(None, labels.split(","))))
        for name, labels, kind, meaning in rows
        if not meaning.startswith(without)
    }


@pytest.fixture(scope="module")
def host():
    """Host mode with both services, which has every metric."""
    install.apt("mount", *compute_host.PACKAGES)
    with HostDeployment() as site:
        site.start(prefix=["unshare", "--mount", "sh", "-c", HIDE_PROCESSES, "-"])
        site.wait_synced()
        yield site


@pytest.fixture(scope="module")
def node():
    """The metadata service alone, with its listener turned on as the install page shows."""
    with Deployment() as site:
        [option] = manual.options("Turn the listener on")
        site.configure(**{option: f"127.0.0.1:{site.health_port}"})
        site.launch()
        wait.until(lambda: site.health("/readyz")[0] == 200, 60, "/readyz", interval=0.1)
        yield site


def test_promtool_accepts_a_scrape(host):
    assert promtool("check", "metrics", input=full_scrape(host)) == ""


def test_the_docs_list_exactly_the_metrics_of_a_scrape(host):
    assert families(full_scrape(host)) == documented()


def test_the_rules_and_the_dashboard_use_only_series_that_exist(host):
    scraped = text_string_to_metric_families(full_scrape(host).decode())
    samples = [sample for family in scraped for sample in family.samples]
    text = "\n".join([*QUERIES, *(rule["expr"] for rule in RULES.values())])
    selectors = re.findall(rf"({PREFIX}\w+)(?:\{{(.*?)\}})?", text)
    assert len(selectors) > len(QUERIES)
    for name, matchers in selectors:
        wanted = dict(re.findall(r'(\w+)=~?"(.*?)"', matchers))
        wanted.pop("instance", None)  # Prometheus adds this label.
        if wanted.get("mode") in ("dnsmasq", "dnsmasq|builtin"):
            del wanted["mode"]  # The tests of those modes check these values.
        assert any(
            each.name == name
            and all(re.fullmatch(value, each.labels.get(key, "")) for key, value in wanted.items())
            for each in samples
        ), (name, wanted)


def test_host_mode_shows_its_mode_and_the_age_of_its_last_sync(host):
    wait.until(lambda: 1 < host.metric("last_sync_age_seconds") < float("inf"), what="an age")
    assert host.metric("build_info", "host", __version__) == 1

    def latest_possible_sync():
        age = host.metric("last_sync_age_seconds")
        return time.monotonic() - age

    def earliest_possible_sync():
        return time.monotonic() - host.metric("last_sync_age_seconds")

    first = latest_possible_sync()
    host.boot(host.network("10.0.0.0/24"), "10.0.0.5")
    wait.until(lambda: earliest_possible_sync() > first, what="the sync for the new tap")


def test_every_role_has_cpu_and_memory_although_proc_hides_the_helper(host):
    def complete():
        values = scrape(host, "?checks=false")
        cpu, memory = by_label(values, "cpu_seconds_total"), by_label(values, "memory_bytes")
        return set(cpu) == set(memory) == ROLES and (cpu, memory)

    cpu, _ = wait.until(complete, what="every role", interval=0.1)
    [helper] = host.host.processes(HELPER)
    assert 0 < cpu["helper"] <= sum(helper.cpu_times()[:4]) + 0.05
    wait.until(
        lambda: (
            host.metric("memory_bytes", "helper") == pytest.approx(helper.memory_info().rss, 0.1)
        ),
        what="the helper's real memory",
    )
    # Host mode restricts the helper's entry points as it starts, and this one must stay allowed.
    wait.until(lambda: host.metric("cpu_seconds_total", "helper") > cpu["helper"])


def test_a_metadata_node_leaves_out_the_dhcp_services_metrics(node):
    body = full_scrape(node)
    assert families(body) == documented(without=("DHCP service:", "DHCP or OVN"))
    values = metrics.parse(body)
    assert values["build_info", "metadata", __version__] == 1
    assert {limit.split("_")[0] for limit in by_label(values, "drops_total")} == {"metadata"}
    assert set(by_label(values, "cpu_seconds_total")) <= ROLES - {"dhcp", "helper"}


def test_dnsmasq_mode_leaves_out_the_metrics_of_host_mode_and_metadata():
    install.apt("dnsmasq-base", "haproxy", "iproute2")
    with Node() as site:
        site.start()
        site.wait_synced()
        wait_for_readiness(site, 1, broker=1, neutron=1)
        expected = documented(
            without=("Metadata or OVN", "DHCP service: in every mode but", "Guests' packets")
        )
        assert families(full_scrape(site)) == expected
        assert site.metric("build_info", "dnsmasq", __version__) == 1
        wait.until(lambda: 0 < site.metric("last_sync_age_seconds") < float("inf"), what="an age")


def test_cpu_time_outlives_a_worker_and_its_memory_does_not(node):
    def usage():
        values = scrape(node, "?checks=false")
        return [values.get((name, "metadata"), 0) for name in ("cpu_seconds_total", "memory_bytes")]

    old = node.agent.child(WORKER)
    spent = sum(old.cpu_times()[:2])
    before = wait.until(lambda: (now := usage())[0] >= spent and now[0], what="its CPU time")
    old.kill()
    new = node.agent.child(WORKER, other_than=[old])

    def follows_the_new_worker():
        cpu, memory = usage()
        assert cpu >= before
        has_both = cpu >= before + sum(new.cpu_times()[:2]) / 2
        return has_both and memory == pytest.approx(new.memory_info().rss, 0.1)

    wait.until(follows_the_new_worker)


def test_an_outage_of_nova_shows_as_soon_as_readyz_fails(node):
    wait_for_readiness(node, 1, broker=1, neutron=1, nova=1)
    with node.nova.outage():
        wait.until(lambda: node.health("/readyz")[0] == 503, what="/readyz to fail")
        assert scrape(node).get("ready") != 1
        wait_for_readiness(node, 0, broker=1, neutron=1, nova=0)
    wait_for_readiness(node, 1, broker=1, neutron=1, nova=1)


@pytest.mark.long
def test_a_hanging_neutron_shows_without_any_call_to_readyz(node):
    with node.neutron.holding():
        wait.until(lambda: scrape(node).get(("peer_up", "neutron")) == 0, 60, interval=0.1)
        assert scrape(node).get("ready") == 0
    wait_for_readiness(node, 1, broker=1, neutron=1, nova=1)


def test_frequent_scrapes_do_not_overload_the_peers(node):
    before = len(node.neutron.lookups), len(node.nova.seen)
    with guest.Load(lambda: node.ask_health("/metrics")[0], threads=4, pause=0) as load:
        wait.until(lambda: len(load.outcomes) > 100, 80, "100 scrapes")
    assert set(load.outcomes) == {200}
    assert len(node.neutron.lookups) - before[0] < 40
    assert len(node.nova.seen) - before[1] < 40


def test_a_scrape_can_leave_the_checks_out(node):
    values = scrape(node, "?checks=false")
    assert "ready" not in values
    assert by_label(values, "peer_up") == {}
    assert node.health("/metrics?checks=no") == (400, b'{"error":"checks must be true or false"}')
