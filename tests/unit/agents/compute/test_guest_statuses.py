"""The state and the reason that `guests` gives for each tap."""

from dataclasses import replace

import pytest

from metadata_proxy.agents.compute import guest_statuses
from metadata_proxy.model.inventory import UnusableRecord
from tests.support import host_samples as samples
from tests.support.host_samples import inventory, port, tap

TAP = tap(5)


def describe(found, *, is_pinned=True, ovs=(), **changes):
    table = samples.guest_table()
    table.taps_changed(frozenset({TAP}))
    if found:
        table.fetched(found, table.taps)
    table.devices_read({TAP: table.states[TAP].pin * is_pinned}, {TAP: frozenset(ovs)})
    applied = {each.redirect.redirect_id: each.redirect for each in table.entries.values()}
    if changes.pop("is_refused", False):
        changes |= {"applied": {}, "refused": dict.fromkeys(applied, "nft said no")}
    facts = guest_statuses.HostFacts(
        *table.snapshot(), table.entries, table.unserved, applied, {}, "", "", local_metadata=True
    )
    return guest_statuses.describe(replace(facts, **changes))


@pytest.mark.parametrize(
    ("how", "state", "problem"),
    [
        ({}, "served", ""),
        ({"applied": {}}, "pending", "rules are not in place"),
        ({"applied": {}, "rule_error": "nft is missing"}, "failing", "nft is missing"),
        ({"is_refused": True}, "failing", "nft said no"),
        ({"unserved": {TAP: "no offer"}}, "failing", "no offer"),
        ({"is_pinned": False}, "pending", "metadata waits"),
        ({"is_pinned": False, "pin_error": "cannot pin"}, "failing", "cannot pin"),
        ({"is_pinned": False, "local_metadata": False}, "served", ""),
        ({"ovs": ["another"]}, "failing", "Open vSwitch names another instance"),
    ],
)
def test_a_matched_tap(how, state, problem):
    [guest] = describe(inventory(port(5)), **how)
    assert (guest.state, guest.port_id, guest.tap) == (state, port(5).id, TAP.name)
    assert problem in guest.problem
    assert bool(guest.problem) == bool(problem)
    assert guest.instance_id == ("" if "ovs" in how else port(5).device_id)


def test_a_disabled_network():
    found = inventory(port(5))
    networks = {key: replace(each, up=False) for key, each in found.networks.items()}
    [guest] = describe(replace(found, networks=networks))
    assert (guest.state, guest.problem) == ("disabled", "the port's network is disabled")


@pytest.mark.parametrize(
    ("found", "problem"),
    [
        (None, "no sync has ended"),
        (inventory(), "no usable port is known"),
        (replace(inventory(), unusable=[UnusableRecord("port", port(5).id, "", "no MAC")]), "MAC"),
    ],
)
def test_an_unmatched_tap(found, problem):
    [guest] = describe(found)
    assert (guest.state, guest.tap, guest.port_id) == ("unmatched", TAP.name, "")
    assert problem in guest.problem


def test_the_tap_of_a_port_that_is_no_guests_is_left_out():
    assert describe(replace(inventory(), other_ports=frozenset([port(5).id]))) == []
