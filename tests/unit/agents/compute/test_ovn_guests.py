"""OVN's ports in the guest table, and their way to the next worker."""

from hypothesis import given
from hypothesis import strategies as st

from metadata_proxy.agents.compute import handover_state, state_file, tap_state
from metadata_proxy.agents.compute.guest_table import GuestTable
from metadata_proxy.agents.compute.ovn.services import OvnServices
from metadata_proxy.agents.compute.tap_state import PinStatus
from metadata_proxy.agents.compute.taps import Tap
from metadata_proxy.model.constants import METADATA_V4, METADATA_V6
from metadata_proxy.model.port import localport_device
from tests.support import host_samples, ovn_samples
from tests.support.ovn_samples import binding, build, external, interface, localport, rows
from tests.unit.agents.compute.test_handover_state import encode

SHARED, TAP = Tap(localport_device(ovn_samples.LOCALPORT), 2), host_samples.tap(5)
MIXED = build(
    rows(localport(), binding(5), binding(6), external(7)), interface(5), interface(6, "vhu")
)


def new_table():
    return GuestTable(OvnServices(), lambda: None)


def sync(table, inventory, taps=(SHARED, TAP)):
    """Apply a sync, and write each proposed pin. Returns the pins on the devices."""
    table.taps_changed(frozenset(taps))
    table.fetched(inventory, table.taps)
    table.devices_read(pins := {tap: state.pin for tap, state in table.states.items()}, {})
    return pins


def successor(table, pins):
    (new := new_table()).inherit(frozenset(pins), handover_state.decode(encode(table), pins).table)
    return new


def statuses(table):
    found = (table.pin_status_at(host_samples.peer(each)) for each in table.entries.values())
    return {entry.handler.guest.port.device_id: status for entry, status in found}


def test_each_port_gets_metadata_alone_at_the_localports_mac():
    sync(table := new_table(), MIXED)
    assert statuses(table) == dict.fromkeys(["vm-5", "vm-6", "vm-7"], PinStatus.CONFIRMED)
    assert table.unmatched == set()
    for redirect in (each.redirect for each in table.entries.values()):
        assert {port for _, _, port in redirect.services()} == {80}
        assert (redirect.dhcp_servers(), redirect.dhcp6) == ([], False)
        assert set(redirect.neighbours()) == {METADATA_V4, METADATA_V6, "10.0.0.2"}
        assert {each.mac for each in redirect.servers} == {"fa:16:3e:00:00:02"}


def test_a_successor_keeps_the_rules_but_reads_the_switch_before_it_serves_without_a_tap():
    pins = sync(old := new_table(), MIXED)
    new = successor(old, pins)
    assert (new.inventory, new.export().redirects) == (MIXED, old.export().redirects)
    pending = dict.fromkeys(["vm-6", "vm-7"], PinStatus.PENDING)
    assert statuses(new) == {"vm-5": PinStatus.CONFIRMED} | pending
    sync(new, MIXED)
    assert (statuses(new), new.export().redirects) == (statuses(old), old.export().redirects)


def test_the_state_file_keeps_the_ports_and_the_taps_claim(tmp_path):
    pins = sync(table := new_table(), MIXED)
    (file := state_file.StateFile(tmp_path, "host", "epoch")).save(*table.snapshot())
    assert file.load(pins) == (MIXED, {TAP: tap_state.TapState(looked_up=True, pin=pins[TAP])})


STEPS = st.lists(st.sampled_from(["move", "northd", "tamper", "hand over"]), max_size=12)


@given(STEPS, st.sampled_from(["tap", "vhu"]))
def test_a_guest_is_confirmed_only_as_itself_however_northd_lags(steps, prefix):
    table, pins, tap = new_table(), {}, TAP
    plugged = in_neutron = in_southbound = "first"
    for serial, step in enumerate([*steps, "move", "northd"]):
        if step == "move":
            plugged = in_neutron = f"vm-{serial}"
            tap = host_samples.tap(5, incarnation=serial + 1)
        elif step == "tamper":
            in_neutron = "victim"
        elif step == "northd":
            in_southbound = in_neutron
        else:
            table = successor(table, pins)
        copy = rows(localport(), binding(5, {"device_id": in_southbound}))
        pins = sync(table, build(copy, interface(5, prefix, [plugged])), (SHARED, tap))
        confirmed = [key for key, each in statuses(table).items() if each is PinStatus.CONFIRMED]
        assert confirmed == [plugged] * (in_southbound == plugged)
