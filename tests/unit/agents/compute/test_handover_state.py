"""What a successor's guest table inherits, and which redirect IDs it gives out."""

import json
from dataclasses import replace
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from metadata_proxy.agents.compute import handover_state, tap_state
from metadata_proxy.agents.compute.handover_state import HandoverState
from metadata_proxy.agents.compute.state_store import StateStore
from metadata_proxy.agents.compute.tap_pinner import TapDevices
from metadata_proxy.agents.compute.tap_state import PinStatus
from metadata_proxy.privileged import nft_rules, service_namespace
from metadata_proxy.protocols.dns import zones
from metadata_proxy.protocols.dns.zone_cache import ZoneCache
from tests.support import host_samples as samples


def sync(table, *ports):
    """Apply a sync, and write each proposed pin. Returns the pins on the devices."""
    table.fetched(samples.inventory(*ports), table.taps)
    pins = {tap: state.pin for tap, state in table.states.items()}
    table.devices_read(pins, {})
    return pins


def encode(table, exported_zones=()):
    state = HandoverState("e", "h", {}, {}, None, table.export(), True, "d", exported_zones)
    return handover_state.encode(state)


def successor(table, pins):
    new = samples.guest_table()
    new.inherit(frozenset(pins), handover_state.decode(encode(table), pins).table)
    return new


def serving(*ports):
    table = samples.guest_table()
    table.taps_changed(frozenset(samples.tap(number) for number in range(1, len(ports) + 1)))
    return table, sync(table, *ports)


def test_a_successor_builds_the_same_rules_and_needs_no_sync():
    bond = [samples.port(number, port_security=False) for number in (1, 2)]
    old, pins = serving(*bond, samples.port(3, "b"))
    new = successor(old, pins)
    assert new.export() == old.export()
    for entry in old.entries.values():
        assert new.pin_status_at(samples.peer(entry))[1] is PinStatus.CONFIRMED


@pytest.mark.parametrize("change", [{"index": 9}, {"carrier_up_count": 2}, {}])
def test_a_tap_with_a_new_guest_inherits_neither_its_ids_nor_its_pin(change):
    old, _ = serving(samples.port(1))
    [entry] = old.entries.values()
    tap = replace(entry.tap, **change)
    new = successor(old, {tap: ""})
    assert new.entry_at(samples.peer(entry)) is None
    assert new.states[tap] == tap_state.TapState()
    assert min(new.entries[tap].redirect_ids()) > max(entry.redirect_ids())


def test_a_worker_answers_for_no_id_that_its_successor_may_give_to_another_tap():
    old, _ = serving(samples.port(1))
    succession = mock.Mock(inodes=dict, devices={})
    store = StateStore("h", None, succession, old, mock.Mock(export=dict), None, TapDevices())
    store.export()
    old.taps_changed(frozenset(map(samples.tap, (1, 2))))
    sync(old, samples.port(1), samples.port(2, "b"))
    early, late = (samples.peer(old.entries[samples.tap(number)]) for number in (1, 2))
    assert store.guest_at(early).port == samples.port(1)
    assert store.guest_at(late) is None
    store.thaw()
    assert store.guest_at(late).port == samples.port(2, "b")


STEPS = st.tuples(st.sampled_from(["plug", "unplug", "move", "hand over"]), st.integers(1, 3))


@given(st.lists(STEPS, max_size=15))
def test_no_id_ever_stands_for_two_guests_or_two_instances(steps):
    table, pins = samples.guest_table(), {}
    ports, guests = {number: samples.port(number, f"first-{number}") for number in (1, 2, 3)}, {}
    guest_of, instance_of = {}, {}
    for serial, (step, number) in enumerate(steps):
        if step == "hand over":
            # The tap may be replaced while no worker watches, by one with its name and index.
            if (tap := samples.tap(number)) in pins:
                pins[tap], guests[number] = "", serial
            table = successor(table, pins)
        elif step == "move":
            ports[number] = samples.port(number, f"instance-{serial}")
        elif step == "plug":
            guests.setdefault(number, serial)
        else:
            guests.pop(number, None)
        table.taps_changed(frozenset(map(samples.tap, guests)))
        pins = sync(table, *ports.values())
        for tap, entry in table.entries.items():
            is_confirmed = table.pin_status_at(samples.peer(entry))[1] is PinStatus.CONFIRMED
            instance = entry.handler.guest.port.device_id
            for each in entry.redirect_ids():
                assert guest_of.setdefault(each, guests[tap.index]) == guests[tap.index]
                assert not is_confirmed or instance_of.setdefault(each, instance) == instance


def test_cached_names_are_handed_over_with_their_age():
    ports, now = [samples.port(1), samples.port(2)], [100.0]
    old, new = (ZoneCache(lambda _: ports, "d", lambda: now[0]) for _ in range(2))
    old.refresh(samples.NETWORK.id).done.result()
    new.adopt(handover_state.decode(encode(samples.guest_table(), old.export()), {}).zones)
    assert new.cached(samples.NETWORK.id) == (zones.build(ports, "d"), True, False)
    now[0] += 61
    assert not new.cached(samples.NETWORK.id).is_fresh


def test_another_layout_is_refused():
    raw = json.loads(encode(samples.guest_table())) | {"layout": handover_state.LAYOUT + 1}
    with pytest.raises(ValueError, match="its layout is"):
        handover_state.decode(json.dumps(raw).encode(), {})


def test_a_change_to_what_waits_in_the_sockets_has_a_new_layout():
    """If this fails, raise LAYOUT: waiting requests would be read as other guests'."""
    assert handover_state.LAYOUT == 1
    assert nft_rules.redirect_mac(0x010203).hex(":") == "06:00:00:01:02:03"
    assert set(map(nft_rules.redirect_id_of, ["11.1.2.3", "fd01:0:1:203::5"])) == {0x010203}
    assert (
        " ".join(service_namespace.SOCKETS)
        == "frames dns-udp4 dns-tcp4 http4 dns-udp6 dns-tcp6 http6"
    )
