"""Guests and heartbeats while OVN's and Open vSwitch's daemons fail, and once they are back."""

import re

import pytest
import trustme

from tests.functional.ovn.tls import TlsSouthbound
from tests.support import wait
from tests.support.ovn_deployment import CHASSIS, WORKER, OvnDeployment, assert_served, wait_served

LONG = pytest.mark.long


def wait_failing(site, part, reason):
    def says_why():
        return re.search(reason, site.failing().get(part, ""))

    wait.until(says_why, 60, f"/readyz to say {reason!r} of {part}", interval=0.2)


def assert_recovers(site):
    wait_served(site.guest("tap"))
    site.assert_reports()
    site.wait_synced()
    assert "Traceback" not in site.agent.output


@pytest.fixture
def cluster():
    with OvnDeployment(clustered=True) as site:
        yield site


@pytest.mark.parametrize(
    ("outage", "reason"),
    [("stopped", "Connection refused"), pytest.param("frozen", "no answer", marks=LONG)],
)
def test_known_guests_are_served_without_the_southbound_database(site, outage, reason):
    site.start()
    known = [site.guest(kind) for kind in ("tap", "vhost-user", "external")]
    wait_served(*known)
    site.wait_saved(*known)
    with getattr(site.central, outage)("sb"):
        wait_failing(site, "southbound", reason)
        assert_served(*known)
        assert site.health("/livez")[0] == 200
        site.reload()
        assert_served(*known)
        (worker := site.agent.child(WORKER)).kill()
        site.agent.child(WORKER, other_than=[worker])
        wait_served(*known)
        # A stop gives the localports back, and ovn-controller binds none without its database.
        site.restart()
        wait_served(known[0])
        wait_failing(site, "southbound", reason)
        # A hard reboot makes a new tap for the same instance.
        site.chassis.unplug(known[0])
        wait_served(site.plug(known[0].port))
        new = site.guest("tap")
    wait_served(new, *known[1:])
    assert_recovers(site)


def test_a_first_start_waits_for_the_southbound_database(site):
    vm = site.guest("tap")
    with site.central.stopped("sb"):
        site.start()
        wait_failing(site, "sync", "first sync.*southbound")
        worker = site.agent.child(WORKER)
    wait_served(vm)
    assert_recovers(site)
    assert site.agent.children(WORKER) == [worker]


def test_tls_with_access_rules_and_a_host_name(site):
    tls = TlsSouthbound(site)
    site.start(**tls.options("localhost", name="another-chassis"))
    wait_served(site.guest("tap"))
    wait.until(lambda: "permission error" in site.agent.output, what="the reporter's complaint")
    assert site.keys() == {}
    # Each connection reads the files, so a new certificate needs no reload.
    tls.issue(CHASSIS, "agent")
    with site.central.stopped("sb"):
        wait_failing(site, "southbound", "ssl:localhost")
    assert_recovers(site)


@LONG
def test_a_server_of_another_ca_is_refused(site):
    tls = TlsSouthbound(site)
    trustme.CA().cert_pem.write_to_path(other := site.folder / "other.pem")
    vm = site.guest("tap")
    site.start(**tls.options() | {"ovn.ovn_sb_ca_cert": other})
    wait_failing(site, "southbound", "fails the check against ovn_sb_ca_cert")
    assert vm.outer not in site.host.rules()
    other.write_text(tls.ca_cert.read_text())
    wait_served(vm)


def test_a_cluster_loses_its_leader_and_then_its_quorum(cluster):
    central = cluster.central
    cluster.start()
    wait_served(known := cluster.guest("tap"))
    leader = central.leader()
    with central.stopped(leader):
        assert_recovers(cluster)
        with central.stopped(next(each for each in central.members if each != leader)):
            wait_failing(cluster, "southbound", "cut off from its cluster")
            assert_served(known)
            new = cluster.guest("tap")
        wait_served(new)
    assert_recovers(cluster)


@LONG
def test_a_member_that_hangs_is_left_before_any_probe_would_tell(cluster):
    cluster.start(**{"ovn.ovsdb_probe_interval": 0, "ovn.ovsdb_connection_timeout": 3600})
    ports = [cluster.port_at() for _ in range(3)]
    cluster.central.raise_nb_cfg()
    cluster.wait_synced()
    # The worker is connected to one of them.
    for member, port in zip(cluster.central.members, ports, strict=True):
        with cluster.central.frozen(member):
            wait_served(cluster.plug(port))
        cluster.central.wait_connected(member)
    assert_recovers(cluster)


def test_a_relay_serves_the_worker_and_the_reporter(site):
    site.start(**{"ovn.ovn_sb_connection": site.central.add_relay()})
    assert_recovers(site)
    site.central.kill("relay")
    site.central.start("relay")
    assert_recovers(site)


@LONG
def test_a_relay_that_loses_its_source(site):
    """The relay itself admits that only after 30 s."""
    site.start(**{"ovn.ovn_sb_connection": site.central.add_relay()})
    wait_served(known := site.guest("vhost-user"))
    site.assert_reports()
    with site.central.stopped("sb"):
        wait_failing(site, "southbound", "cut off from the database that it relays")
        assert_served(known)
    assert_recovers(site)


@LONG
def test_a_localport_that_the_switch_does_not_open_fails_readiness(site):
    site.start()
    site.wait_synced()
    site.chassis.kill("ovn-controller")  # It would set the datapath back.
    with site.chassis.stopped("vswitchd"):
        # As on the kernel's datapath, where no drop flows fail first.
        site.chassis.vsctl("--no-wait", "set", "Bridge", "br-int", "datapath_type=system")
        port = site.port_at(None, 5)
        ids = f"external_ids:iface-id={port['id']}", f"external_ids:vm-uuid={port['device_id']}"
        site.chassis.vsctl(
            "--no-wait", "add-port", "br-int", "vhu0", "--", "set", "int", "vhu0", *ids
        )
        wait_failing(site, "sync", "has not opened mp-o")
        site.chassis.vsctl("--no-wait", "set", "Bridge", "br-int", "datapath_type=netdev")


@pytest.mark.parametrize("daemon", ["ovn-controller", "vswitchd", "db"])
def test_a_local_daemon_restarts(running, daemon):
    tap, tapless = running.guest("tap"), running.guest("vhost-user")
    wait_served(tap, tapless)
    worker = running.agent.child(WORKER)
    with running.chassis.stopped(daemon):
        if daemon == "db":
            wait_failing(running, "ovsdb", "Connection refused")
        # A tap needs no switch. The userspace datapath stands still without its database.
        assert_served(tap, *[tapless] * (daemon == "ovn-controller"))
    wait_served(tap, tapless, running.guest("vhost-user"))
    running.wait_redirected(tap)
    assert_recovers(running)
    assert running.agent.children(WORKER) == [worker]


@LONG
def test_known_taps_are_served_after_a_restart_without_the_local_database(site):
    site.start()
    wait_served(known := site.guest("tap"))
    site.wait_saved(known)
    with site.chassis.stopped("db"):
        site.reload()
        assert_served(known)
        site.restart()
        wait_served(known)
        wait_failing(site, "ovsdb", "Connection refused")
    assert_recovers(site)
