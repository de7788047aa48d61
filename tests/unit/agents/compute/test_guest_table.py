"""Which taps are served, which are waited for, and what that means for readiness."""

from dataclasses import replace
from unittest.mock import Mock, patch

import pytest

from metadata_proxy.agents.compute import readiness, tap_state
from metadata_proxy.agents.compute.table_updater import TableUpdater
from metadata_proxy.agents.compute.tap_lookup import TapLookup
from metadata_proxy.agents.compute.tap_pinner import TapDevices
from metadata_proxy.agents.compute.tap_state import PinStatus, TapState
from metadata_proxy.model.inventory import Inventory, UnusableRecord
from metadata_proxy.model.port import FixedIp
from metadata_proxy.privileged.links import Link
from tests.support import host_samples as samples
from tests.support.host_samples import inventory, port, tap

TAP, OTHER = tap(5), tap(6)


@pytest.fixture
def guest_table():
    made = samples.guest_table()
    made.taps_changed(frozenset({TAP}))
    return made


def sync(guest_table, found):
    guest_table.fetched(found, guest_table.taps)


def pin(guest_table, **witness):
    ovs_instances = {TAP: frozenset(witness.values())}
    guest_table.devices_read({TAP: guest_table.states[TAP].pin}, ovs_instances)


def verdict(guest_table):
    return guest_table.pin_status_at(samples.peer(guest_table.entries[TAP]))[1]


def has_lease(guest_table):
    return bool(guest_table.entries[TAP].handler.guest.subnets)


def problem(guest_table):
    return readiness.serves_nobody(samples.HOST, *guest_table.snapshot(), guest_table.unserved)


def test_a_lease_needs_only_the_port_but_metadata_needs_a_later_lookup_and_the_pin(guest_table):
    guest_table.fetched(inventory(port(5)), frozenset())
    assert (verdict(guest_table), has_lease(guest_table), guest_table.states[TAP].pin) == (
        PinStatus.PENDING,
        True,
        "",
    )
    sync(guest_table, inventory(port(5)))
    assert verdict(guest_table) is PinStatus.PENDING
    pin(guest_table)
    assert verdict(guest_table) is PinStatus.CONFIRMED


@pytest.mark.parametrize("change", [{"device_id": "b"}, {"device_id": ""}, {"project_id": "q"}])
@pytest.mark.parametrize("is_on_device", [True, False])
def test_a_port_that_moves_is_withheld_until_it_returns(guest_table, change, is_on_device):
    sync(guest_table, inventory(port(5)))
    if is_on_device:
        pin(guest_table)
    sync(guest_table, inventory(port(5, **change)))
    assert (verdict(guest_table), has_lease(guest_table)) == (PinStatus.MOVED, False)
    sync(guest_table, inventory(port(5)))
    pin(guest_table)
    assert (verdict(guest_table), has_lease(guest_table)) == (PinStatus.CONFIRMED, True)


@pytest.mark.parametrize("meanwhile", [inventory(port(5, admin_state_up=False)), Inventory()])
def test_a_pin_outlasts_its_ports_being_disabled_or_unbound(guest_table, meanwhile):
    sync(guest_table, inventory(port(5)))
    pin(guest_table)
    sync(guest_table, meanwhile)
    assert not guest_table.entries
    sync(guest_table, inventory(port(5, "b")))
    assert verdict(guest_table) is PinStatus.MOVED


@pytest.mark.parametrize(
    ("state", "at_once"),
    [
        (TapState(), False),
        (TapState(pin=tap_state.pin_for(port(5))), False),
        (TapState(pin=tap_state.pin_for(port(5, "earlier")), looked_up=True), False),
        (TapState(pin=tap_state.pin_for(port(5, "later"))), True),
    ],
)
def test_a_start_syncs_at_once_if_a_pin_is_newer_than_the_saved_port(guest_table, state, at_once):
    guest_table.restore(guest_table.taps, inventory(port(5)), {TAP: state})
    source = Mock()
    TableUpdater(source, guest_table, Mock(), Mock()).start()
    assert source.refresh.called == at_once


def test_a_disabled_port_is_pinned_and_complete_and_no_fault(guest_table):
    sync(guest_table, inventory(port(5, admin_state_up=False)))
    assert guest_table.states[TAP].pin == tap_state.pin_for(port(5))
    assert guest_table.is_complete()
    assert problem(guest_table) is None


def test_a_port_without_an_instance_is_complete(guest_table):
    sync(guest_table, inventory(port(5, "")))
    assert (verdict(guest_table), guest_table.is_complete()) == (PinStatus.NO_INSTANCE, True)


def test_the_switch_disputes_a_lookup_and_a_later_one_may_agree_with_it(guest_table):
    sync(guest_table, inventory(port(5, "b")))
    guest_table.devices_read({}, {TAP: frozenset({"a"})})
    assert (verdict(guest_table), has_lease(guest_table)) == (PinStatus.DISPUTED, False)
    sync(guest_table, inventory(port(5, "A")))
    pin(guest_table, vm_uuid="a")
    assert verdict(guest_table) is PinStatus.CONFIRMED


def test_a_guest_asks_for_a_lookup_if_the_switch_answered_late_against_the_first(guest_table):
    sync(guest_table, inventory(port(5, "a")))
    sync(guest_table, inventory(port(5, "b")))
    guest_table.devices_read({}, {TAP: frozenset({"b"})})
    devices = TapDevices(read=lambda _: Link(TAP.name, b"", None))
    lookup = TapLookup(guest_table, devices, lambda: sync(guest_table, guest_table.inventory))
    assert lookup.known(samples.peer(guest_table.entries[TAP])) is None
    assert guest_table.states[TAP].pin == tap_state.pin_for(port(5, "b"))


def test_the_switch_cannot_move_a_pin(guest_table):
    sync(guest_table, inventory(port(5)))
    pin(guest_table, vm_uuid="b")
    assert verdict(guest_table) is PinStatus.DISPUTED
    sync(guest_table, inventory(port(5, "b")))
    assert verdict(guest_table) is PinStatus.MOVED


def test_two_ports_with_one_tap_name_are_not_served_even_if_one_is_unusable(guest_table):
    twin = port(6, id=port(5).id[:-1] + "1")
    sync(guest_table, inventory(port(5), twin))
    assert not guest_table.entries
    sync(guest_table, inventory(port(5), unusable=[UnusableRecord("port", twin.id, "", "bad MAC")]))
    assert not guest_table.entries


def test_each_tap_without_a_port_is_waited_for_during_its_own_minute():
    states = tap_state.after_lookup({TAP: TapState()}, {TAP}, Inventory(), 100)
    states = tap_state.after_lookup(states | {OTHER: TapState()}, {TAP, OTHER}, Inventory(), 159)
    assert [each.foreign for each in states.values()] == [False, False]
    states = tap_state.after_lookup(states, {TAP, OTHER}, Inventory(), 160)
    assert [each.foreign for each in states.values()] == [True, False]
    states = tap_state.after_lookup(states, {TAP, OTHER}, inventory(port(5)), 500)
    assert [each.foreign for each in states.values()] == [False, True]
    assert states[TAP].pin


def test_the_tap_of_a_port_that_is_no_guests_is_not_waited_for(guest_table):
    sync(guest_table, Inventory())
    assert not guest_table.is_complete()
    sync(guest_table, Inventory(other_ports=frozenset({port(5).id})))
    assert guest_table.is_complete()
    assert problem(guest_table) is None


def test_taps_without_any_port_point_at_host_once_a_sync_has_looked(guest_table):
    assert problem(guest_table) is None
    sync(guest_table, Inventory(other_ports=frozenset({port(9).id})))
    assert "host = node-1" in problem(guest_table)
    assert TAP.name in problem(guest_table)
    sync(guest_table, inventory(port(6)))
    assert problem(guest_table) is None


def test_a_host_whose_only_port_is_unusable_names_it(guest_table):
    sync(guest_table, Inventory(unusable=[UnusableRecord("port", port(5).id, "", "bad MAC")]))
    assert "bad MAC" in problem(guest_table)
    assert guest_table.is_complete()


def test_a_port_for_which_no_offer_can_be_made_costs_only_its_guest(guest_table, caplog):
    absurd = replace(port(6), fixed_ips=(FixedIp([], "10.0.0.6"),))
    guest_table.taps_changed(frozenset({TAP, OTHER}))
    for _ in range(2):
        sync(guest_table, inventory(port(5), absurd))
    assert (list(guest_table.entries), problem(guest_table), len(caplog.records)) == (
        [TAP],
        None,
        1,
    )
    errors = readiness.network_errors(*guest_table.snapshot(), guest_table.unserved)
    assert absurd.id in errors[samples.NETWORK.id]
    guest_table.taps_changed(frozenset({OTHER}))
    assert absurd.id in problem(guest_table)


def test_a_reader_never_pairs_a_verdict_with_a_seat_from_another_moment(guest_table):
    def read_after_each_write(self, name, value):
        object.__setattr__(self, name, value)
        if found := self.pin_status_at(peer):
            seen.add((found[0].handler.guest.port.device_id, found[1]))

    sync(guest_table, inventory(port(5)))
    pin(guest_table)
    peer, seen = samples.peer(guest_table.entries[TAP]), set()
    with patch.object(type(guest_table), "__setattr__", read_after_each_write):
        for instance in "b", "a":
            sync(guest_table, inventory(port(5, instance)))
    assert seen == {("a", PinStatus.CONFIRMED), ("b", PinStatus.MOVED)}


def test_port_that_names_its_interface_is_matched_by_that_name():
    named = port(5, interface_name=OTHER.name)
    assert tap_state.match([TAP, OTHER], inventory(named)) == {OTHER: named}
