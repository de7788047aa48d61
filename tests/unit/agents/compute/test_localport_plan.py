"""Which Open vSwitch ports are added, taken over and given back."""

import pytest

from metadata_proxy.agents.compute.ovn import localport_plan
from metadata_proxy.sources.ovn.switch import Interface, SwitchState

NETWORK, LOCALPORT = "11111111-1111-4111-8111-111111111111", "aaaaaaaa-aaaa-4aaa-8aaa-aaaaaaaaaaaa"
OTHER_LOCALPORT = "bbbbbbbb-bbbb-4bbb-8bbb-bbbbbbbbbbbb"
STOCK, OURS, OUR_OTHER = "tap11111111-10", "mp-oaaaaaaaa-aa", "mp-obbbbbbbb-bb"
WANTED = {LOCALPORT: NETWORK}
HELD = SwitchState(interfaces=[Interface(OURS, LOCALPORT)], own_ports={STOCK: "row"})
MARK = {"metadata-proxy": "localport"}


def plan(switch, wanted, stock_devices=None):
    """Summarise each change to a Port: its verb, name, interface, iface-id and marks."""
    operations = localport_plan.operations(switch, wanted, stock_devices or {})
    new = {each["uuid-name"]: each["row"] for each in operations if each["op"] == "insert"}
    assert all(label.isidentifier() for label in new)
    found = []
    for each in operations:
        if each["table"] == "Port":
            interface = new[each["row"]["interfaces"][1]]
            name = each["row"].get("name") or each["where"][0][2]
            ids, marks = (dict(row["external_ids"][1]) for row in (interface, each["row"]))
            found.append((each["op"], name, interface["name"], ids["iface-id"], marks))
        elif each["table"] == "Bridge":
            [(_, verb, (_, port))] = each["mutations"]
            bridge = [clause[2] for clause in each["where"]]
            found.append((verb, new[port]["name"] if port in new else port, *bridge))
    return found


def test_a_new_port_has_the_stock_agents_name_and_joins_the_integration_bridge():
    assert plan(SwitchState(bridge="br-x"), WANTED) == [
        ("insert", STOCK, OURS, LOCALPORT, MARK),
        ("insert", STOCK, "br-x"),
    ]


def test_our_interface_replaces_the_stock_agents():
    switch = SwitchState(interfaces=[Interface(STOCK, LOCALPORT)])
    assert plan(switch, WANTED) == [("update", STOCK, OURS, LOCALPORT, MARK)]


def test_the_stock_agent_keeps_the_networks_that_we_do_not_need():
    switch = SwitchState(interfaces=[Interface(STOCK, LOCALPORT)])
    assert plan(switch, {}, {STOCK: LOCALPORT}) == []


def test_a_port_that_we_hold_stays_ours_when_the_stock_agent_makes_its_device():
    assert plan(HELD, WANTED, {STOCK: LOCALPORT}) == []


def test_a_port_goes_back_to_the_stock_agents_device():
    assert plan(HELD, {}, {STOCK: LOCALPORT}) == [("update", STOCK, STOCK, LOCALPORT, {})]


def test_a_port_is_deleted_if_the_stock_agent_has_no_device():
    assert plan(HELD, {}) == [("delete", "row")]


def test_a_networks_new_localport_replaces_its_old_one():
    expected = [("update", STOCK, OUR_OTHER, OTHER_LOCALPORT, MARK)]
    assert plan(HELD, {OTHER_LOCALPORT: NETWORK}) == expected


@pytest.mark.parametrize("keys", [{"mac": "fa:16:3e:00:00:01"}, {"instances": frozenset("i")}])
def test_a_guests_tap_with_the_same_name_is_left_alone(keys):
    switch = SwitchState(interfaces=[Interface(STOCK, "11111111-10ff", **keys)])
    assert plan(switch, WANTED)[0] == ("insert", OURS, OURS, LOCALPORT, MARK)


def test_two_networks_with_the_same_short_name_get_a_port_each():
    wanted = WANTED | {OTHER_LOCALPORT: NETWORK[:-1] + "2"}
    assert plan(HELD, wanted)[0] == ("insert", OUR_OTHER, OUR_OTHER, OTHER_LOCALPORT, MARK)
