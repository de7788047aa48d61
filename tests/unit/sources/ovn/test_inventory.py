"""Which ports the rows of the two databases yield, and which rows are asked for."""

import json
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from metadata_proxy.agents.compute import state_file
from metadata_proxy.sources.ovn import inventory, southbound, switch
from metadata_proxy.sources.ovn.switch import Interface, SwitchState
from tests.support.host_samples import numbered_id
from tests.support.ovn_samples import (
    LOCALPORT,
    NETWORK,
    binding,
    build,
    external,
    interface,
    localport,
    rows,
)

FIVE = numbered_id(5)


def test_a_tap_is_served_directly_and_any_other_port_through_the_localport():
    copy = rows(localport(), binding(5), binding(6), external(7), binding(8))
    found = build(copy, interface(5), interface(6, "vhu"))
    assert [(p.id, p.localport_id, p.interface_instances) for p in found.ports.values()] == [
        (FIVE, "", {"vm-5"}),
        (numbered_id(6), LOCALPORT, {"vm-6"}),
        (numbered_id(7), LOCALPORT, None),
    ]
    assert [each.id for each in found.gateways] == [LOCALPORT]


@pytest.mark.parametrize(
    "row", [external(5, chassis=["another"]), binding(5, type="virtual"), localport(5)]
)
def test_other_kinds_of_row_are_no_guests(row):
    assert build(rows(localport(), row), interface(5)).ports == {}


def test_a_load_balancers_localport_is_not_metadatas():
    found = build(rows(binding(3, type="localport"), binding(5)), interface(5, "vhu"))
    assert [each.reason for each in found.unusable] == [
        "it has no tap, and its network has no metadata port"
    ]


def test_an_address_pair_identifies_only_a_tap():
    row = binding(5)
    row["port_security"] += ["fa:16:3e:00:00:06 10.0.0.6"]
    [tap] = build(rows(localport(), row), interface(5)).ports.values()
    [tapless] = build(rows(localport(), row), interface(5, "vhu")).ports.values()
    assert ([str(pair.address) for pair in tap.address_pairs], tapless.address_pairs) == (
        ["10.0.0.6/32"],
        (),
    )


@pytest.mark.parametrize("pair", ["00:00:5e:00:01:01", "fa:16:3e:00:00:04", "fa:16:3e:ff:ff:ff"])
@pytest.mark.parametrize("has_addresses", [True, False])
def test_an_address_pairs_mac_never_becomes_the_ports(pair, has_addresses):
    row = binding(5)
    own = row["mac"][0].split()[0]
    row["mac"] = sorted([row["mac"][0] if has_addresses else own, pair])
    assert build(rows(localport(), row), interface(5, "vhu", mac=own)).ports[FIVE].mac == own


def test_two_ports_with_one_mac_behind_a_localport_are_never_both_served():
    copy = rows(localport(), binding(5), binding(6, mac=["unknown"]), binding(7))
    twin = interface(6, "vhu", mac=binding(5)["mac"][0].split()[0])
    found = build(copy, interface(5, "vhu"), twin, interface(7, "vhu"))
    assert [each.id for each in found.unusable] == [numbered_id(6)]
    copy = rows(localport(), binding(5), binding(6, mac=binding(5)["mac"]), binding(7))
    found = build(copy, *(interface(number, "vhu") for number in (5, 6, 7)))
    assert [*found.ports] == [numbered_id(7)]


def test_an_instances_port_without_a_tap_is_disputed_if_its_interface_names_nobody():
    found = build(rows(localport(), binding(5)), interface(5, "vhu", instances=()))
    assert found.ports[FIVE].is_disputed()


@pytest.mark.parametrize("order", [1, -1])
def test_a_leftover_interface_cannot_vouch_for_a_port_without_a_tap(order):
    both = [interface(5, "rep"), interface(5, "vhu", ["the heir"])][::order]
    assert build(rows(localport(), binding(5)), *both).ports[FIVE].is_disputed()
    assert not build(rows(localport(), binding(5)), interface(5), *both).ports[FIVE].is_disputed()


def test_taps_that_are_no_guests_are_named():
    stock = Interface(f"tap{NETWORK[:10]}0", LOCALPORT)
    share = binding(6, {"device_owner": "manila:share"})
    taps = interface(5, instances=()), interface(6, instances=()), interface(7), stock
    found = build(rows(localport(), binding(5), share), *taps)
    assert ([*found.ports], found.other_taps) == ([FIVE], {taps[1].name, stock.name})
    offloaded = build(rows(localport(), binding(5)), interface(5), has_offload=True)
    assert offloaded.other_taps == {taps[0].name, stock.name}


def test_a_port_without_a_mac_takes_its_interfaces():
    row = binding(5, {"cidrs": "10.0.0.5/24 FD00:0::5/64"}, mac=["unknown"], port_security=[])
    [port] = build(rows(row), interface(5, mac="fa:16:3e:00:00:99")).ports.values()
    assert port.mac == "fa:16:3e:00:00:99"
    assert [each.address for each in port.fixed_ips] == ["10.0.0.5", "fd00::5"]
    assert "no MAC" in build(rows(row), interface(5)).unusable[0].reason


@pytest.mark.parametrize(("actions", "is_up"), [("drop;", False), ("output;", True)])
def test_only_a_drop_flow_disables_a_port(actions, is_up):
    flows = [{"match": f'outport == "{FIVE}"', "actions": actions}]
    assert build(rows(binding(5), flows=flows), interface(5)).ports[FIVE].admin_state_up == is_up


def test_ports_beyond_a_localports_limit_are_refused():
    numbers = range(5, 6 + inventory.MAX_PORTS_PER_LOCALPORT)
    found = build(rows(localport(), *map(external, numbers)))
    assert len(found.ports) == inventory.MAX_PORTS_PER_LOCALPORT
    assert [each.id for each in found.unusable] == [numbered_id(numbers[-1])]


def test_a_localport_is_searched_for_only_until_it_is_found():
    def functions(copy):
        return [each[1] for each in southbound.conditions(copy, "node-1", [FIVE])["Port_Binding"]]

    assert functions({}) == ["=="]
    assert functions(rows(binding(5))) == ["==", "==", "includes"]
    assert functions(rows(binding(5), localport())) == ["=="] * 3


def test_the_switch_is_read_with_its_own_bridge_name():
    ids = {"iface-id": FIVE, "attached-mac": "FA:16:3E:00:00:05", "vm-id": "A", "vm-uuid": ""}
    root = {"system-id": "node-1", "ovn-bridge": "br-ovn"}
    copy = {
        "Open_vSwitch": [{"external_ids": root, "other_config": {"hw-offload": "True"}}],
        "Bridge": [{"name": "br-ovn", "datapath_type": ""}],
        "Port": [],
        "Interface": [
            {"name": "tap", "external_ids": ids, "ofport": [-1]},
            {"name": "pod", "external_ids": {"iface-id": 'default_"pod"'}, "ofport": [1]},
        ],
    }
    expected = [Interface("tap", FIVE, "fa:16:3e:00:00:05", frozenset("a"), is_open=False)]
    assert switch.parse(copy) == SwitchState("node-1", "br-ovn", "system", True, expected)


WORDS = st.sampled_from(
    ["fa:16:3e:00:00:05", "10.0.0.5", "10.0.0.0/24", "fd00::5", "fe80::1%eth0", "unknown", ""]
)
ENTRY = st.lists(WORDS | st.text(max_size=5), max_size=3).map(" ".join)
KEYS = st.sampled_from(["cidrs", "device_id", "device_owner", "project_id", "network_name"])
ROW = st.builds(
    binding,
    st.just(5),
    st.dictionaries(KEYS, ENTRY, max_size=2),
    type=st.sampled_from(["", "external"]),
    chassis=st.just(["our-chassis"]),
    mac=st.lists(ENTRY, max_size=2),
    port_security=st.lists(ENTRY, max_size=2),
)
INTERFACE = st.builds(
    interface,
    st.just(5),
    st.sampled_from(["tap", "vhu"]),
    mac=st.sampled_from(["", "x", "fa:16:3e:00:00:07"]),
)


@given(ROW, INTERFACE, st.booleans())
def test_any_row_fails_at_most_itself_and_survives_the_state_file(row, odd, has_offload):
    interfaces = odd, interface(6), interface(7, "vhu")
    copy = rows(localport(), row, binding(6), binding(7), external(8))
    found = build(copy, *interfaces, has_offload=has_offload)
    assert found.ports.keys() >= {*map(numbered_id, (6, 7, 8))}
    assert (FIVE in found.ports) != (FIVE in [each.id for each in found.unusable])

    saved = state_file.parse_inventory(json.loads(json.dumps(state_file.inventory_fields(found))))
    assert saved == replace(found, unusable=())
    state = SwitchState(interfaces=interfaces, has_offload=has_offload)
    assert inventory.build(state, inventory.saved_bindings(saved)).ports == found.ports
