"""Which taps are served, which are waited for, and what that means for readiness."""

from dataclasses import replace
from unittest.mock import Mock, patch

import pytest

from metadata_proxy.agents.compute import readiness, tap_state
from metadata_proxy.agents.compute.tap_lookup import TapLookup
from metadata_proxy.agents.compute.tap_pinner import Devices
from metadata_proxy.agents.compute.tap_state import TapState, Verdict
from metadata_proxy.model.inventory import Inventory, Unusable
from metadata_proxy.model.port import FixedIp
from metadata_proxy.sources.neutron.source import Follower
from tests.support import host_samples as samples
from tests.support.host_samples import inventory, port, tap

TAP, OTHER = tap(5), tap(6)


@pytest.fixture
def roster():
    made = samples.roster()
    made.taps_changed(frozenset({TAP}))
    return made


def sync(roster, found):
    roster.fetched(found, roster.taps)


def pin(roster, **witness):
    witnesses = {TAP: frozenset(witness.values())}
    roster.devices_read({TAP: roster.states[TAP].pin}, witnesses)


def verdict(roster):
    return roster.verdict_at(samples.peer(roster.seats[TAP]))[1]


def has_lease(roster):
    return bool(roster.seats[TAP].desk.guest.subnets)


def problem(roster):
    return readiness.serves_nobody(samples.HOST, *roster.snapshot(), roster.unserved)


def test_a_lease_needs_only_the_port_but_metadata_needs_a_later_lookup_and_the_pin(roster):
    roster.fetched(inventory(port(5)), frozenset())
    assert (verdict(roster), has_lease(roster), roster.states[TAP].pin) == (
        Verdict.PENDING,
        True,
        "",
    )
    sync(roster, inventory(port(5)))
    assert verdict(roster) is Verdict.PENDING
    pin(roster)
    assert verdict(roster) is Verdict.CONFIRMED


@pytest.mark.parametrize("change", [{"device_id": "b"}, {"device_id": ""}, {"project_id": "q"}])
@pytest.mark.parametrize("is_on_device", [True, False])
def test_a_port_that_moves_is_withheld_until_it_returns(roster, change, is_on_device):
    sync(roster, inventory(port(5)))
    if is_on_device:
        pin(roster)
    sync(roster, inventory(port(5, **change)))
    assert (verdict(roster), has_lease(roster)) == (Verdict.MOVED, False)
    sync(roster, inventory(port(5)))
    pin(roster)
    assert (verdict(roster), has_lease(roster)) == (Verdict.CONFIRMED, True)


@pytest.mark.parametrize("meanwhile", [inventory(port(5, admin_state_up=False)), Inventory()])
def test_a_pin_outlasts_its_ports_being_disabled_or_unbound(roster, meanwhile):
    sync(roster, inventory(port(5)))
    pin(roster)
    sync(roster, meanwhile)
    assert not roster.seats
    sync(roster, inventory(port(5, "b")))
    assert verdict(roster) is Verdict.MOVED


@pytest.mark.parametrize(
    ("state", "at_once"),
    [
        (TapState(), False),
        (TapState(pin=tap_state.pin_for(port(5))), False),
        (TapState(pin=tap_state.pin_for(port(5, "earlier")), looked_up=True), False),
        (TapState(pin=tap_state.pin_for(port(5, "later"))), True),
    ],
)
def test_a_start_syncs_at_once_if_a_pin_is_newer_than_the_saved_port(roster, state, at_once):
    roster.restore(roster.taps, inventory(port(5)), {TAP: state})
    follower = Follower(Mock(), samples.HOST, samples.SETTINGS, roster, Mock(), local_metadata=True)
    follower.start(Mock())
    assert follower.sync.is_pending() == at_once


def test_a_disabled_port_is_pinned_and_complete_and_no_fault(roster):
    sync(roster, inventory(port(5, admin_state_up=False)))
    assert roster.states[TAP].pin == tap_state.pin_for(port(5))
    assert roster.is_complete()
    assert problem(roster) is None


def test_a_port_without_an_instance_is_complete(roster):
    sync(roster, inventory(port(5, "")))
    assert (verdict(roster), roster.is_complete()) == (Verdict.NO_INSTANCE, True)


def test_the_switch_disputes_a_lookup_and_a_later_one_may_agree_with_it(roster):
    sync(roster, inventory(port(5, "b")))
    roster.devices_read({}, {TAP: frozenset({"a"})})
    assert (verdict(roster), has_lease(roster)) == (Verdict.DISPUTED, False)
    sync(roster, inventory(port(5, "A")))
    pin(roster, vm_uuid="a")
    assert verdict(roster) is Verdict.CONFIRMED


def test_a_guest_asks_for_a_lookup_if_the_switch_answered_late_against_the_first(roster):
    sync(roster, inventory(port(5, "a")))
    sync(roster, inventory(port(5, "b")))
    roster.devices_read({}, {TAP: frozenset({"b"})})
    lookup = TapLookup(roster, Devices(), lambda: sync(roster, roster.inventory))
    assert lookup.known(samples.peer(roster.seats[TAP])) is None
    assert roster.states[TAP].pin == tap_state.pin_for(port(5, "b"))


def test_the_switch_cannot_move_a_pin(roster):
    sync(roster, inventory(port(5)))
    pin(roster, vm_uuid="b")
    assert verdict(roster) is Verdict.DISPUTED
    sync(roster, inventory(port(5, "b")))
    assert verdict(roster) is Verdict.MOVED


def test_two_ports_with_one_tap_name_are_not_served_even_if_one_is_unusable(roster):
    twin = port(6, id=port(5).id[:-1] + "1")
    sync(roster, inventory(port(5), twin))
    assert not roster.seats
    sync(roster, inventory(port(5), unusable=[Unusable("port", twin.id, "", "bad MAC")]))
    assert not roster.seats


def test_each_tap_without_a_port_is_waited_for_during_its_own_minute():
    states = tap_state.after_lookup({TAP: TapState()}, {TAP}, Inventory(), 100)
    states = tap_state.after_lookup(states | {OTHER: TapState()}, {TAP, OTHER}, Inventory(), 159)
    assert [each.foreign for each in states.values()] == [False, False]
    states = tap_state.after_lookup(states, {TAP, OTHER}, Inventory(), 160)
    assert [each.foreign for each in states.values()] == [True, False]
    states = tap_state.after_lookup(states, {TAP, OTHER}, inventory(port(5)), 500)
    assert [each.foreign for each in states.values()] == [False, True]
    assert states[TAP].pin


def test_the_tap_of_a_port_that_is_no_guests_is_not_waited_for(roster):
    sync(roster, Inventory())
    assert not roster.is_complete()
    sync(roster, Inventory(other_ports=frozenset({port(5).id})))
    assert roster.is_complete()
    assert problem(roster) is None


def test_taps_without_any_port_point_at_host_once_a_sync_has_looked(roster):
    assert problem(roster) is None
    sync(roster, Inventory(other_ports=frozenset({port(9).id})))
    assert "host = node-1" in problem(roster)
    assert TAP.name in problem(roster)
    sync(roster, inventory(port(6)))
    assert problem(roster) is None


def test_a_host_whose_only_port_is_unusable_names_it(roster):
    sync(roster, Inventory(unusable=[Unusable("port", port(5).id, "", "bad MAC")]))
    assert "bad MAC" in problem(roster)
    assert roster.is_complete()


def test_a_port_for_which_no_offer_can_be_made_costs_only_its_guest(roster, caplog):
    absurd = replace(port(6), fixed_ips=(FixedIp([], "10.0.0.6"),))
    roster.taps_changed(frozenset({TAP, OTHER}))
    for _ in range(2):
        sync(roster, inventory(port(5), absurd))
    assert (list(roster.seats), problem(roster), len(caplog.records)) == ([TAP], None, 1)
    errors = readiness.network_errors(*roster.snapshot(), roster.unserved)
    assert absurd.id in errors[samples.NETWORK.id]
    roster.taps_changed(frozenset({OTHER}))
    assert absurd.id in problem(roster)


def test_a_reader_never_pairs_a_verdict_with_a_seat_from_another_moment(roster):
    def read_after_each_write(self, name, value):
        object.__setattr__(self, name, value)
        if found := self.verdict_at(peer):
            seen.add((found[0].desk.guest.port.device_id, found[1]))

    sync(roster, inventory(port(5)))
    pin(roster)
    peer, seen = samples.peer(roster.seats[TAP]), set()
    with patch.object(type(roster), "__setattr__", read_after_each_write):
        for instance in "b", "a":
            sync(roster, inventory(port(5, instance)))
    assert seen == {("a", Verdict.CONFIRMED), ("b", Verdict.MOVED)}
