"""`metadata-proxy-ctl` and /metrics under Calico, on a healthy host and with planted faults."""

import math

import pytest

from tests.functional.monitoring.test_scrape import full_scrape, wait_for_readiness
from tests.support import ctl, tickets, wait
from tests.support.calico_deployment import CalicoDeployment, ack, wait_offered
from tests.support.deployment import ini
from tests.support.prometheus import promtool


def run(site, *argv):
    return ctl.data(*argv, "--config-file", site.config, prefix=site.host.prefix)


def check(site, **options):
    """Check the host with other options, in a file that the agent does not read."""
    (more := site.folder / "more.conf").write_text(ini(options))
    files = "--config-file", site.config, "--config-file", more, "--config-dir=/dev/null"
    return ctl.findings(*files, "--services", "dhcp", prefix=site.host.prefix)


def assert_found(findings, part, level, *words):
    found, message = findings[part]
    assert (found, [word for word in words if word not in message]) == (level, []), findings


def explain(site, what, **how):
    return tickets.explain(site, what, "--services", "dhcp", **how)


@pytest.fixture(scope="module")
def vm(running):
    network = running.network("10.0.0.0/24", "2001:db8::/64")
    ack(vm := running.boot(network, "10.0.0.5", "2001:db8::5"))
    return vm


def test_a_healthy_host_passes_the_check_without_a_broker(running, vm):
    findings = check(running)
    [fault] = (message for level, message in findings.values() if level in ("warning", "error"))
    assert "no DNS forwarders" in fault
    assert_found(findings, "etcd", "ok", "127.0.0.1")
    assert_found(findings, "endpoints", "ok", "node-1")
    assert not {"broker", "neutron", "nova"} & findings.keys()


def test_check_names_the_host_that_the_taps_belong_to(running, vm):
    assert_found(check(running, host="node-1.cloud"), "taps", "error", vm.outer, "are on node-1,")


def test_check_names_a_wrong_region_or_port(running, vm):
    findings = check(running, **{"calico.openstack_region": "east"})
    assert_found(findings, "subnets", "warning", "openstack_region")
    assert_found(findings, "taps", "error", vm.outer, "openstack_region")
    findings = check(running, **{"calico.etcd_port": 1})
    assert_found(findings, "etcd", "error", "Connection refused", "etcd_port")


@pytest.mark.parametrize(
    ("option", "value", "complaint"),
    [
        ("openstack_region", "East", "lower-case"),
        ("etcd_username", "agent", "set both"),
        ("etcd_ca_cert_file", "/no/such.pem", "etcd_ca_cert_file"),
        ("etcd_key_file", "/no/such.pem", "needs etcd_cert_file"),
        ("etcd_host", "http://127.0.0.1:2379", "etcd_host"),
    ],
)
def test_check_names_a_bad_option(running, option, value, complaint):
    assert_found(check(running, **{f"calico.{option}": value}), "config", "error", complaint)


def test_status_and_guests_show_the_last_read_and_the_guest(running, vm):
    assert run(running, "status")["ok"]
    text = ctl.run("status", "--config-file", running.config, prefix=running.host.prefix).stdout
    assert ("last read of etcd" in text, "heartbeat" in text) == (True, False), text
    [found] = (each for each in run(running, "guests")["guests"] if each["tap"] == vm.outer)
    assert (found["state"], found["port_id"]) == ("served", vm.port["id"])


@pytest.mark.parametrize("by", ["id", "device_id", "mac_address", "address"])
def test_explain_follows_a_healthy_guest(running, vm, by):
    found = explain(running, vm.port.get(by, "10.0.0.5"))
    assert found["ok"], found
    expected = {"endpoint": "ok", "gateway": "ok", "router": "ok", "metadata": "skipped"}
    assert expected.items() <= tickets.results(found).items()


def test_explain_names_each_planted_fault(running, vm):
    away = running.port(vm.port["network_id"], "10.0.0.6", **{"binding:host_id": "node-2"})
    tickets.assert_broken(explain(running, away["id"]), "endpoint", "run this command on node-2")
    wait_offered(bare := running.boot(running.network(), "10.1.0.5"), None)
    tickets.assert_broken(explain(running, bare.port["id"]), "subnet", "10.1.0.5", "turn DHCP on")
    running.host.ip("route delete default")
    try:
        tickets.assert_broken(explain(running, vm.port["id"]), "gateway", "10.0.0.1", "default")
        assert_found(check(running), "gateway", "warning", "10.0.0.1")
    finally:
        running.host.ip("route add default via 192.0.2.1")


def test_metrics_count_guests_and_show_etcd_as_the_peer(running, vm):
    assert promtool("check", "metrics", input=(body := full_scrape(running))) == ""
    assert b"heartbeat_age_seconds{" not in body
    wait.until(lambda: running.metric("host_guests") >= 1, what="the guest")
    assert 0 < running.metric("last_sync_age_seconds") < math.inf
    wait_for_readiness(running, 1, etcd=1)
    with running.etcd.first.stopped():
        wait_for_readiness(running, 0, etcd=0)
        found = explain(running, vm.port["id"], outage=True)
        assert tickets.results(found)["etcd"] == "unknown", found
    wait_for_readiness(running, 1, etcd=1)


def test_tls_and_a_login_work_from_the_config_file_and_the_password_stays_secret():
    with CalicoDeployment("east", tls=True, flags=["--bcrypt-cost=4"]) as site:
        site.etcd.add_reader("agent", "s3cret", "/calico/")
        site.etcd.require_logins()
        own = site.etcd.issue("agent")
        options = {
            "calico.openstack_region": "east",
            "calico.etcd_ca_cert_file": site.etcd.ca_file,
            "calico.etcd_cert_file": own,
            "calico.etcd_key_file": own,
            "calico.etcd_username": "agent",
            "calico.etcd_password": "s3cret",
        }
        site.start(debug=True, **options)
        vm = site.boot(site.network("10.0.0.0/24"), "10.0.0.5")
        assert ack(vm)["address"] == "10.0.0.5"
        assert_found(check(site), "etcd", "ok")
        refused = check(site, **{"calico.etcd_password": "s3cret2"})
        assert_found(refused, "etcd", "error", "etcd_password")
        shown = ctl.run("config", "--config-file", site.config).stdout
        assert "etcd_username" in shown
        assert "s3cret" not in site.agent.output + shown + str(refused)
