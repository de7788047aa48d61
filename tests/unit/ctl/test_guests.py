"""`guests` merges the services' listings by port, and prints tenants' text safely."""

import os

import pytest

from metadata_proxy.config import options
from metadata_proxy.config.settings import load
from metadata_proxy.ctl import guests
from metadata_proxy.ctl.guests import GuestListing
from metadata_proxy.ctl.outcome import Failure
from metadata_proxy.http import unix
from metadata_proxy.model.guest_status import GuestStatus, ServiceUse


def asker(port_id, instance_id, at=50):
    return GuestStatus("served", port_id, instance_id, load=3, metadata=ServiceUse(at, 200, 3))


def test_a_bare_metal_port_under_ovn_has_one_record_with_the_dhcp_services_lease():
    leased = [GuestStatus("served", key, "vm", dhcp=ServiceUse(40, "ack")) for key in "ab"]
    found = guests.merge_ovn(leased, GuestListing(2, [asker("a", "vm"), asker("c", "vm")]))
    assert sorted((g.port_id, g.dhcp.last_at or 0, g.metadata.requests) for g in found) == [
        ("a", 40, 3),
        ("b", 40, 0),
        ("c", 0, 3),
    ]


def test_requests_of_another_master_join_the_ports_record():
    leased = GuestStatus("served", "a", "vm", dhcp=ServiceUse(40, "ack"))
    askers = [
        asker("a", "vm"),
        asker("a", "earlier vm", 60),
        asker("b", "new", 9),
        asker("b", "old", 1),
    ]
    a, b = guests.merge(GuestListing(1, [leased]), GuestListing(2, askers))
    assert (a.dhcp.last_at, a.metadata, a.load) == (40, ServiceUse(50, 200, 3), 3)
    assert (b.state, b.instance_id) == ("seen", "new")


def test_requests_of_one_master_are_not_counted_twice():
    both = GuestListing(1, [asker("a", "vm")]), GuestListing(1, [asker("a", "vm")])
    assert guests.merge(*both) == [asker("a", "vm")]


def test_a_tenants_device_id_is_escaped_and_cut_short():
    hostile = GuestStatus("served", "a", "\x1b[2J\u202e\x9b\n" + "x" * 255)
    _, row = guests.lines([hostile], 0)
    assert row.split()[0] == r"\x1b[2J\u202e\x9b\n".ljust(45, "x")


def test_table_shows_ages_taps_and_problems():
    served = GuestStatus("served", "5798419f-71aa", "vm", "n", "", ["10.0.0.5", "fd00::5"], "tap1")
    served.dhcp, served.dns = ServiceUse(0, "ack", dropped=2), ServiceUse(dropped=3)
    unmatched = GuestStatus("unmatched", tap="tap2", problem="no port")
    assert [" ".join(line.split()) for line in guests.lines([served, unmatched], 7300)] == [
        "INSTANCE PORT ADDRESS TAP STATE LEASE METADATA LOAD DROPS PROBLEM",
        "vm 5798419f-71 10.0.0.5 (+1) tap1 served 2 h (ack) - 0 5",
        "- - - tap2 unmatched - - 0 0 no port",
    ]


def test_an_agent_from_before_the_upgrade_is_told_to_restart(monkeypatch):
    def lacks_the_route(*_):
        raise OSError("status 404")

    monkeypatch.setattr(unix, "ask", lacks_the_route)
    with pytest.raises(Failure, match="after an upgrade, restart the agent"):
        guests.run(load(["--config-file", os.devnull], "metadata-proxy", options.MASTER), "address")
