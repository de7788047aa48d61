"""What an operator sees of the built-in mode: `metadata-proxy-ctl`, the log and the metrics."""

import re
import resource

import pytest

from metadata_proxy import __version__
from tests.functional.monitoring.test_scrape import by_label, documented, families, full_scrape
from tests.functional.network.test_metadata import boot, fetch
from tests.support import ctl, manual, metrics, wait
from tests.support.agent import DHCP_WORKER
from tests.support.fake_neutron.dhcp_plugin import DHCP_OWNER
from tests.support.network_node import Node, option, qdhcp
from tests.support.prometheus import promtool
from tests.support.tickets import assert_broken, explain, new_port_fields, results

V4 = "10.0.0.0/24"
LIMITS = """
[metadata_rate_limiting]
rate_limit_enabled = true
base_window_duration = 600
base_query_rate_limit = 2
"""


@pytest.fixture(scope="module")
def site():
    with Node() as node:
        (conf := node.folder / "extra.conf").write_text("no-hosts\nserver=192.0.2.9\nenable-tftp\n")
        node.start(
            "metadata,dhcp",
            dhcp_mode="builtin",
            enable_isolated_metadata=True,
            dnsmasq_config_file=conf,
            sections=LIMITS,
        )
        node.wait_synced()
        yield node


def new_guest(site):
    """The port of a guest that is younger than its network, so that no request can be missing."""
    site.port(network := site.network(V4), "10.0.0.4")
    return site.port(network, "10.0.0.5", **new_port_fields(site))


def explained(site, port, step, words):
    """Explain the port once this step has these words, since requests are recorded in batches."""

    def attempt():
        found = explain(site, port["id"])
        return any(s["step"] == step and words in s["detail"] for s in found["steps"]) and found

    found = wait.until(attempt, 30, f"{words!r} in the step {step}", interval=0.1)
    assert_names_no_daemon(found)
    return found


def assert_names_no_daemon(found):
    assert not re.search("dnsmasq|haproxy", str(found)), found


def check(site, *argv):
    path = f"PATH={site.bin}:/usr/sbin:/usr/bin:/sbin:/bin"
    prefix = [*site.namespace.prefix, "env", path]
    return ctl.findings("--config-file", site.config, *argv, prefix=prefix)


def test_explain_follows_a_guest_from_never_asking_to_healthy(site):
    port = new_guest(site)
    assert_broken(explained(site, port, "dhcp", "never asked"), "dhcp", "DHCP client")
    for _ in range(5):
        site.assert_offered(port)
    assert_broken(explained(site, port, "dhcp", "5 DHCPv4 exchanges"), "dhcp", "ending with offer")
    guest = site.guest(port)
    guest.lease("udhcpc")
    guest.use("10.0.0.5/24")
    guest.ip(f"route add 169.254.169.254 via {site.server_address(port['network_id'])}")
    assert fetch(guest) == port["device_id"]
    explained(site, port, "dhcp", "ended with ack")
    found = explained(site, port, "metadata", "got 200")
    names = "port binding network subnet device vlan server offer dhcp proxy lookup metadata nova"
    assert results(found) == dict.fromkeys(names.split(), "ok") | {"vlan": "skipped"}


def test_an_offer_that_the_guest_did_not_take_is_no_fault_beside_another_agent(site):
    network = (port := new_guest(site))["network_id"]
    site.neutron.create_port(network, "10.0.0.3", device_owner=DHCP_OWNER, device_id="dhcp-peer")
    for _ in range(5):
        site.assert_offered(port)
    explained(site, port, "dhcp", "5 DHCPv4 exchanges")
    found = results(explained(site, port, "dhcp", "another node's DHCP agent"))
    assert (found["dhcp"], found["proxy"], found["nova"]) == ("unknown", "unknown", "ok")


def test_a_guest_that_is_older_than_its_network_here_may_have_asked_elsewhere(site):
    fields = new_port_fields(site, created_at="2020-01-01T00:00:00Z")
    port = site.port(site.network(V4), "10.0.0.5", **fields)
    assert results(explained(site, port, "dhcp", "before this node's record"))["dhcp"] == "unknown"


def test_guests_and_the_metrics_show_each_kind_of_request(site):
    guest, instance = boot(site, network := site.network(V4), "10.0.0.5")
    assert guest.resolve(site.server_address(network), "host-10-0-0-5") == ["10.0.0.5"]
    assert [fetch(guest) for _ in range(3)] == [instance, instance, 429]
    wait.until(lambda: site.metric("drops_total", "metadata_rate") == 1, what="the drop")
    wait.until(lambda: site.metric("host_dns_queries_total", "local"), what="the query")

    listing = site.ctl("guests")
    [row] = [each for each in listing["guests"] if each["network_id"] == network]
    uses = [row[name]["last_result"] for name in ("dhcp", "dns", "metadata")]
    assert (listing["ok"], row["state"], uses) == (True, "served", ["ack", 0, 200])
    assert row["dhcp"]["requests"] >= 2

    values = metrics.parse(body := full_scrape(site))
    assert families(body) == documented()
    assert promtool("check", "metrics", input=body) == ""
    assert values["build_info", "builtin", __version__] == 1
    assert values["dhcp_replies_total", "ack"] * values["host_frames_total", "dhcp4"] > 0
    assert values["dns_seconds_count"] * values["dhcp_served_seconds_count"] > 0
    assert {"dns_open_queries", "metadata_queue"} <= {*by_label(values, "drops_total")}


def test_the_other_commands_work_and_name_no_daemon(site):
    port = site.port(network := site.network(V4), "10.0.0.5", **option("ntp-server", "192.0.2.1"))
    wait.until(lambda: site.states()[network] == "served")
    syncs = site.metric("dhcp_syncs_total", "done")
    commands = ["networks"], ["offer", port["id"]], ["status"], ["resync"]
    networks, offer, *_ = found = [site.ctl(*each) for each in commands]
    assert [each["ok"] for each in found] == [True] * len(commands), found
    assert_names_no_daemon(found)
    assert [each["pids"] for each in networks["networks"] if each["id"] == network] == [[]]
    assert [each["value"] for each in offer["options"]] == ["192.0.2.1"]
    wait.until(lambda: site.metric("dhcp_syncs_total", "done") > syncs, what="the sync")
    assert "the built-in mode has no daemon to restart" in site.ctl("restart", network)["error"]


def test_the_page_shows_how_to_read_the_kernels_drop_counts(site):
    [command] = re.findall(r"^ip netns exec .*", (manual.DOCS / "builtin.md").read_text(), re.M)
    network = new_guest(site)["network_id"]
    assert "counter packets" in site.namespace.run("env", f"network={network}", "sh", "-c", command)


def test_the_worker_warns_once_of_the_unused_dnsmasq_lines(site):
    [line] = [each for each in site.agent.output.splitlines() if "has no effect" in each]
    assert re.search(r"WARNING.*extra.conf, line 2: `server=192.0.2.9`.*\(2\)", line)


def test_check_passes_a_healthy_node(site):
    found = check(site, "--services=metadata,dhcp")
    assert [part for part, (level, _) in found.items() if level == "error"] == []
    assert not found.keys() & {"dnsmasq", "haproxy", "inotify"}
    assert (found["programs"], found["nft"][0]) == (("ok", "found ip, nft"), "ok")
    assert "extra.conf, line 3: `enable-tftp`" in found["conf-file"][1]
    assert found["descriptors"][0] == "ok"


def test_planted_faults_of_the_node_are_named(node):
    """No metadata agent runs, nft comes to fail, and the worker has few descriptors."""
    node.start(dhcp_mode="builtin", force_metadata=True, dnsmasq_dns_servers="127.0.0.1#1")
    port = new_guest(node)
    node.guest(port).lease("udhcpc")
    assert_broken(explained(node, port, "agent", "nothing listens"), "agent", str(node.socket))
    assert "no metadata service" in node.ctl("status", "--services=dhcp")["failing"]["sync"]

    (node.bin / "nft").write_text("#!/bin/sh\necho no netdev family >&2; exit 1\n")
    (node.bin / "nft").chmod(0o755)
    qdhcp(port["network_id"]).ip(*(f"link del {d}" for d in qdhcp(port["network_id"]).devices()))
    assert_broken(explained(node, port, "network", "no netdev family"), "network", "failing here")

    node.agent.child(DHCP_WORKER).rlimit(resource.RLIMIT_NOFILE, (500, 500))
    found = check(node, "--services=dhcp")
    for part, level, words in (
        ("nft", "error", "no netdev family"),
        ("socket", "error", "nothing listens"),
        ("dns", "warning", "is on loopback"),
        ("descriptors", "warning", "the DHCP worker may open 500 files, and this node has 1 "),
    ):
        assert (found[part][0], words in found[part][1]) == (level, True), found[part]
