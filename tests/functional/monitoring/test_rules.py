"""The alert rules, judged by promtool, and the pages that they link to."""

import re
from dataclasses import dataclass

import yaml

from tests.lab import install
from tests.support import manual
from tests.support.prometheus import QUERIES, RULES, RULES_FILE, expand, promtool
from tests.support.units import ETC


@dataclass(frozen=True)
class Case:
    """One agent's series in promtool's notation, a value a minute, and the alert at minute 60."""

    why: str
    fires: str | None
    series: dict[str, str]


def latencies(name, low, high):
    """A histogram with ten observations a minute, all between these two bounds."""
    counts = {low: "0x60", high: "0+10x60", "+Inf": "0+10x60"}
    return {f'{name}_bucket{{le="{bound}"}}': values for bound, values in counts.items()}


ONE, ZERO, AN_HOUR_OLD = "1x60", "0x60", "0+60x60"
JUST_FELL, JUST_ROSE = "1x58 0 0", "0x58 1 1"
NOVA, BROKER = 'peer_up{peer="nova"}', 'peer_up{peer="broker"}'
HEARTBEAT, SYNC = 'heartbeat_age_seconds{service="dhcp"}', "last_sync_age_seconds"
HOST, DNSMASQ = 'build_info{mode="host"}', 'build_info{mode="dnsmasq"}'
OVN, SOUTHBOUND = 'build_info{mode="ovn-metadata"}', 'peer_up{peer="southbound"}'
BUILTIN = 'build_info{mode="builtin"}'
RESPAWNS, REFUSED = 'respawns_total{role="dhcp"}', 'config_reloads_total{result="refused"}'
APPLIED = 'config_reloads_total{result="applied"}'

# Each rule's cases. A case also shows that no rule but the one it names fires.
CASES = {
    "Down": [
        Case("stopped", "Down", {"up": ZERO}),
        Case("restarting", None, {"up": JUST_FELL}),
    ],
    "PeerDown": [
        Case("an outage", "PeerDown", {NOVA: ZERO, "ready": ZERO}),
        Case("a short outage", None, {NOVA: JUST_FELL, "ready": JUST_FELL}),
    ],
    "NotReady": [
        Case("a local fault", "NotReady", {"ready": ZERO, NOVA: ONE}),
        Case("no worker, so no known peer", "NotReady", {"ready": ZERO}),
        Case("the first sync", None, {"ready": JUST_FELL, NOVA: ONE}),
        Case(
            "a noisy guest and a tenant's broken network",
            None,
            {
                "ready": ONE,
                'networks{state="failing"}': ONE,
                "host_unusable_records": ONE,
                'drops_total{limit="metadata_queue"}': "0+9000x60",
                'drops_total{limit="metadata_rate"}': "0+9000x60",
                'host_frames_total{kind="unknown"}': "0+9000x60",
                'requests_total{status="503"}': "0+9000x60",
                'not_found_total{by="agent"}': "0+9000x60",
            },
        ),
    ],
    "HeartbeatsLate": [
        Case("no reporter", "HeartbeatsLate", {HEARTBEAT: AN_HOUR_OLD, BROKER: ONE}),
        Case("never accepted", "HeartbeatsLate", {HEARTBEAT: "+Inf " * 61}),
        Case("the broker is the cause", "PeerDown", {HEARTBEAT: AN_HOUR_OLD, BROKER: ZERO}),
        Case("OVN is the cause", "PeerDown", {HEARTBEAT: AN_HOUR_OLD, SOUTHBOUND: ZERO}),
        Case("OVN refuses them", "HeartbeatsLate", {HEARTBEAT: AN_HOUR_OLD, SOUTHBOUND: ONE}),
        Case("on time", None, {HEARTBEAT: "29x60", BROKER: ONE}),
    ],
    "SyncStale": [
        Case("host mode", "SyncStale", {SYNC: AN_HOUR_OLD, HOST: ONE}),
        Case("periodic syncs", None, {SYNC: "375x60", HOST: ONE}),
        Case("dnsmasq mode", None, {SYNC: AN_HOUR_OLD, DNSMASQ: ONE}),
        Case("the built-in mode", None, {SYNC: AN_HOUR_OLD, BUILTIN: ONE}),
        Case("an idle OVN host", None, {SYNC: AN_HOUR_OLD, OVN: ONE}),
    ],
    "LookupsSlow": [
        Case("slow", "LookupsSlow", latencies("lookup_seconds", 1.0, 2.5)),
        Case("fast enough", None, latencies("lookup_seconds", 0.5, 1.0)),
    ],
    "PortsSlow": [
        Case("slow", "PortsSlow", latencies("dhcp_served_seconds", 5.0, 10.0)),
        Case("fast enough", None, latencies("dhcp_served_seconds", 2.5, 5.0)),
    ],
    "UnmatchedTaps": [
        Case("left over", "UnmatchedTaps", {"host_unmatched_taps": ONE}),
        Case("a migration", None, {"host_unmatched_taps": "0x45 1x14"}),
    ],
    "StateUnsaved": [
        Case("a full disk", "StateUnsaved", {"host_state_unsaved": ONE}),
        Case("the built-in mode", "StateUnsaved", {"host_state_unsaved": ONE, BUILTIN: ONE}),
        Case("a save in progress", None, {"host_state_unsaved": JUST_ROSE}),
    ],
    "ProcessesDying": [
        Case("a crash loop", "ProcessesDying", {RESPAWNS: "0+1x60"}),
        Case("one crash", None, {RESPAWNS: JUST_ROSE}),
    ],
    "ReloadRefused": [
        Case("refused", "ReloadRefused", {REFUSED: JUST_ROSE}),
        Case("applied", None, {REFUSED: ONE, APPLIED: JUST_ROSE}),
    ],
    "LogLinesDropped": [
        Case("a full disk", "LogLinesDropped", {"log_lines_dropped_total": "0+5x60"}),
        Case("one burst", None, {"log_lines_dropped_total": "0x55 900x4"}),
    ],
}


def series_of_one_agent(short):
    name, _, labels = short.rstrip("}").partition("{")
    name = name if name == "up" else f"metadata_proxy_{name}"
    return f'{name}{{job="metadata-proxy",instance="node-1:9796",{labels}}}'


def unit_test(rule, case):
    fired = [{"labels": f'{{alertname="MetadataProxy{case.fires}"}}', "value": 1}]
    return {
        "name": f"{rule}: {case.why}",
        "interval": "1m",
        "input_series": [
            {"series": series_of_one_agent(name), "values": values.strip()}
            for name, values in case.series.items()
        ],
        "promql_expr_test": [
            {
                "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
                "eval_time": "60m",
                "exp_samples": fired if case.fires else [],
            }
        ],
    }


def test_promtool_accepts_the_rules():
    assert f"{len(RULES)} rules found" in promtool("check", "rules", "--lint-fatal", RULES_FILE)


def test_each_rule_fires_when_it_should_and_only_then(tmp_path):
    assert {f"MetadataProxy{rule}" for rule in CASES} == set(RULES)
    for rule, cases in CASES.items():
        assert {rule, None} <= {case.fires for case in cases}
    tests = [unit_test(rule, case) for rule, cases in CASES.items() for case in cases]
    (path := tmp_path / "tests.yml").write_text(
        yaml.safe_dump({"rule_files": [str(RULES_FILE)], "tests": tests})
    )
    assert "SUCCESS" in promtool("test", "rules", path)


def test_each_rule_links_to_its_own_entry():
    page = (manual.DOCS / "troubleshooting.md").read_text()
    alerts = page.partition("\n## Alerts\n")[2].partition("\n## ")[0]
    entries = dict(re.findall(r"^### (\w+)\n(.*?)(?=^#|\Z)", alerts, re.M | re.S))
    assert list(entries) == list(RULES)
    for name, rule in RULES.items():
        assert rule["annotations"]["runbook_url"] == f"docs/troubleshooting.md#{name.lower()}"
        assert re.search(r"\w.*\*\*Run\*\*.*\*\*Fix:\*\*", entries[name], re.S), name
    for linked, anchor in re.findall(r"\]\(([\w-]+\.md)#([\w-]+)\)", alerts):
        headings = re.findall(r"^#+ (.*)", (manual.DOCS / linked).read_text(), re.M)
        assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_dashboards_queries_parse(tmp_path):
    rules = [{"record": f"query{n}", "expr": expand(query)} for n, query in enumerate(QUERIES)]
    (path := tmp_path / "queries.yml").write_text(
        yaml.safe_dump({"groups": [{"name": "dashboard", "rules": rules}]})
    )
    assert f"{len(QUERIES)} rules found" in promtool("check", "rules", path)


def test_the_install_page_loads_the_rules(tmp_path):
    install.apt("prometheus")
    (tmp_path / "metadata-proxy.rules.yml").symlink_to(ETC / "prometheus/metadata-proxy.rules.yml")
    (server := tmp_path / "server").mkdir()
    (server / "prometheus.yml").write_text(manual.block("Load the alert rules", "yaml"))
    shell = manual.Shell(tmp_path, names={"/etc/prometheus": server})
    assert f"{len(RULES)} rules found" in shell.follow("Load the alert rules")
