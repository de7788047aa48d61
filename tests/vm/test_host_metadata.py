"""The metadata units under real systemd, exactly as shipped."""

import pytest

from tests.support.agent import MASTER, REPORTER, WORKER

pytestmark = pytest.mark.timeout(900)

UNIT, STOCK = "metadata-proxy", "neutron-metadata-agent"
SOCKET_UNIT, REPORTER_UNIT = f"{UNIT}.socket", f"{UNIT}-reporter"
ROW = "Metadata agent"
INI = "/etc/neutron/metadata_agent.ini"


@pytest.fixture(scope="module")
def guest(cloud):
    guest = cloud.port(cloud.network("10.42.0.0/24"), "asker")
    cloud.boot([guest])
    return guest


@pytest.fixture
def ours(host):
    if host.state(UNIT) != "active":
        host.follow("Swap in")
    return host


@pytest.fixture
def bad_config(ours):
    ours.run(f"printf '[DEFAULT]\\nmetadata_workers = many\\n' >>{INI}")
    yield
    ours.run(f"sed -i '/^metadata_workers/d' {INI}")


@pytest.fixture
def separate_reporter(ours):
    ours.follow("The reporter as its own unit")
    ours.until(lambda: ours.state(REPORTER_UNIT) == "active", "the reporter's unit")
    yield
    ours.run(f"rm -r /etc/systemd/system/{UNIT}.service.d; systemctl daemon-reload")
    ours.run(f"systemctl stop {SOCKET_UNIT} {UNIT} {REPORTER_UNIT}")


def test_a_swap_replaces_the_stock_agent(host, guest):
    host.follow("Roll back")
    host.until(lambda: host.ask(guest) == "stock", "the stock agent")
    assert f"{STOCK} is running" in host.follow("Swap in")
    assert host.state(STOCK) == "inactive"
    assert host.ask(guest) == guest.instance_id
    assert host.run("stat -c '%U:%G %a' /var/lib/neutron/metadata_proxy") == "neutron:neutron 660"
    assert {user for user, _ in host.processes(UNIT).values()} == {"neutron"}
    host.wait_heartbeat(ROW)
    assert host.errors(UNIT) == []


def test_a_reload_under_load_loses_no_request(ours, guest):
    master, workers = ours.pids(UNIT, MASTER), ours.pids(UNIT, WORKER)
    with ours.load(guest):
        ours.run(f"systemctl reload {UNIT}")
        ours.until(lambda: not workers & ours.pids(UNIT, WORKER), "the old workers to leave")
    assert ours.state(UNIT) == "active"
    assert ours.pids(UNIT, MASTER) == master


def test_a_restart_under_load_refuses_no_connection(ours, guest):
    before = ours.processes(UNIT).keys()
    with ours.load(guest):
        ours.run(f"systemctl restart {UNIT}")
    assert not before & ours.processes(UNIT).keys()


def test_the_watchdog_replaces_a_frozen_master(ours, guest):
    before, [master] = ours.processes(UNIT).keys(), ours.pids(UNIT, MASTER)
    since = ours.run(f"date +%s; kill -STOP {master}")
    ours.until(lambda: ours.pids(UNIT, MASTER) - {master}, "a new master")
    assert "Watchdog timeout" in ours.run(f"journalctl --unit {UNIT} --since @{since}")
    assert ours.ask(guest) == guest.instance_id
    assert not before & ours.processes(UNIT).keys()
    ours.until(lambda: ours.state(UNIT) == "active", "the unit")


def test_a_bad_config_is_refused_by_a_reload_and_ends_a_start(ours, guest, bad_config):
    ours.run(f"systemctl reload {UNIT}")
    ours.until(lambda: "last reload refused" in ours.show(UNIT, "StatusText"), "the refusal")
    assert ours.ask(guest) == guest.instance_id
    assert not ours.succeeds(f"systemctl restart {UNIT}")
    assert ours.state(UNIT) == "failed"
    ours.wait_logged(UNIT, "metadata_workers")


def test_the_reporter_runs_as_its_own_unit(ours, separate_reporter):
    assert not ours.pids(UNIT, REPORTER)
    [(frozen, (user, _))] = ours.processes(REPORTER_UNIT).items()
    assert user == "neutron"
    ours.wait_heartbeat(ROW)

    ours.run(f"kill -STOP {frozen}")
    ours.until(lambda: ours.processes(REPORTER_UNIT).keys() - {frozen}, "its watchdog")
    ours.wait_heartbeat(ROW)

    ours.run(f"systemctl reload {UNIT}")
    ours.wait_logged(REPORTER_UNIT, "Reloading the config")
    ours.wait_heartbeat(ROW)

    ours.run(f"kill -KILL {ours.show(UNIT, 'MainPID')}")
    ours.until(lambda: ours.show(UNIT, "NRestarts") == "1", "the master's restart")
    ours.until(lambda: ours.state(UNIT) == ours.state(REPORTER_UNIT) == "active", "both units")
    ours.wait_heartbeat(ROW)

    ours.run(f"systemctl stop {SOCKET_UNIT}")
    assert ours.state(REPORTER_UNIT) == "inactive"


def test_a_stop_is_clean_and_lasts_only_with_the_socket(ours, guest):
    ours.run(f"systemctl stop {UNIT}")
    assert (ours.state(UNIT), ours.show(UNIT, "Result")) == ("inactive", "success")
    assert ours.processes(UNIT) == {}
    assert ours.ask(guest) == guest.instance_id
    ours.run(f"systemctl stop {SOCKET_UNIT}")
    assert ours.state(UNIT) == "inactive"
    assert "ConnectionRefusedError" in ours.ask(guest)


def test_a_roll_back_leaves_only_the_stock_agent(ours, guest):
    ours.follow("Roll back")
    ours.until(lambda: ours.ask(guest) == "stock", "the stock agent")
    for unit in UNIT, SOCKET_UNIT:
        assert (ours.state(unit), ours.show(unit, "UnitFileState")) == ("inactive", "disabled")
