import subprocess
import sys
from types import SimpleNamespace

import pytest

from metadata_proxy.model.guest_status import GuestStatus, ServiceUse
from metadata_proxy.monitoring import activity
from metadata_proxy.monitoring.activity import ActivityTable, GuestKey

GUEST = GuestKey("port", "instance", "network", "10.0.0.5")


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=6000.0)
    monkeypatch.setattr(activity, "time", SimpleNamespace(time=lambda: clock.now))
    return clock


def status(table, guest=GUEST):
    return table.read().fill(GuestStatus("served", guest.port_id, guest.instance_id))


def test_the_records_of_several_workers_are_merged(clock):
    table = ActivityTable()
    for row, result in (1, 200), (2, 404), (1, 503):
        table.attach(row)
        clock.now += 1
        table.record("metadata", GUEST, result)
    table.record("dhcp", GUEST, activity.DHCP_RESULTS.index("ack"))
    table.record_drop("dns", GUEST)
    found = status(table)
    assert found.metadata == ServiceUse(6003, 503, requests=3)
    assert (found.dhcp.last_result, found.dns, found.load) == ("ack", ServiceUse(dropped=1), 5)


def test_a_ports_next_instance_starts_with_no_activity(clock):
    table = ActivityTable()
    table.record("metadata", GUEST, 200)
    assert status(table, GUEST._replace(instance_id="next")).metadata == ServiceUse()


def test_any_device_id_is_kept_as_one_field(clock):
    table, guest = ActivityTable(), GUEST._replace(instance_id="a\nb\0\u00e9" * 100)
    table.record("metadata", guest, 200)
    assert status(table, guest).metadata.requests == 1
    assert [each.addresses for each in table.read().guests.values()] == [["10.0.0.5"]]


@pytest.mark.parametrize(("later", "load"), [(59, 120), (90, 60), (120, 0)])
def test_load_fades_over_a_minute(clock, later, load):
    table = ActivityTable()
    for _ in range(120):
        table.record("dns", GUEST, 0)
    clock.now += later
    assert status(table).load == load


def test_a_full_table_forgets_its_oldest_guest_and_says_since_when_it_is_complete(clock):
    table = ActivityTable()
    for number in range(activity.MAX_GUESTS + 2):
        clock.now += 1
        table.record("dns", GUEST._replace(port_id=str(number)), 0)
    snapshot = table.read()
    assert (len(snapshot.guests), snapshot.since) == (activity.MAX_GUESTS, 6002)
    table.record("dns", first := GUEST._replace(port_id="0"), 0)
    assert status(table, first).dns.requests == 1
    assert status(table, GUEST._replace(port_id=str(activity.MAX_GUESTS))).dns.requests == 1


def test_attaching_a_lower_row_keeps_the_records_of_a_higher_one(clock):
    table = ActivityTable()
    table.attach(5)
    table.record("dns", GUEST, 0)
    table.attach(1)
    assert status(table).dns.requests == 1


def test_the_table_works_under_a_limit_on_file_size():
    script = (
        "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (2**26, 2**26));"
        "from metadata_proxy.monitoring.activity import TABLE, GuestKey; TABLE.attach(8);"
        "TABLE.record('dns', GuestKey(*'abcd'), 0); print(len(TABLE.read().guests))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "1\n"
