"""Which of other programs' rules count as blocking every guest."""

import json

import pytest

from metadata_proxy.privileged import rule_conflicts, rule_inspection


@pytest.mark.parametrize(
    ("policy", "rules", "takes"),
    [
        ("drop", [], True),
        ("accept", ["udp dport { 53, 67 } counter packets 0 bytes 0 drop"], True),
        ("accept", ['ip daddr 169.254.169.254 fwd to "other"'], True),
        ("accept", [], False),
        ("accept", ["tcp dport 25 drop"], False),
        ("accept", ["udp sport 67 udp dport 68 drop"], False),
        ("accept", ["ip saddr != 10.0.0.5 drop"], False),
        ("drop", ["ether saddr fa:16:3e:00:00:05 accept", "drop"], False),
    ],
)
def test_only_a_chain_that_takes_a_whole_kind_of_request_counts(policy, rules, takes):
    hook = f'type filter hook ingress device "tap1" priority -600; policy {policy};'
    listing = "\n".join(["table netdev t {", "chain c {", hook, *rules, "}", "}"])
    assert rule_conflicts.chain_takes_frames(listing, sees_requests=True) == takes


def test_later_chains_and_the_agents_own_are_not_conflicts():
    listing = "".join(
        f'table netdev {table} {{\n\tchain {name} {{\n\t\ttype filter hook ingress device "tap1" '
        f"priority {priority}; policy drop;\n\t}}\n}}\n"
        for table, name, priority in (
            ("metadata_proxy", "a", -500),
            ("t", "b", 0),
            ("t", "c", -501),
        )
    )
    assert [each.name for each in rule_conflicts.chains_in_the_way(listing)] == ["netdev t c"]


def test_one_blocked_tap_among_others_leaves_the_host_ready():
    assert not rule_conflicts.stops_every_guest({"tap1"}, ["tap1", "tap2"])
    assert rule_conflicts.stops_every_guest({"mp-frames"}, ["tap1", "tap2"])


def tc_filter(kind, end, *, protocol="all", chain=0, **more):
    action = {"order": 1, "kind": kind, "control_action": {"type": end}, **more}
    options = {"match": {"value": "0", "mask": "0"}, "actions": [action]}
    return {"protocol": protocol, "kind": "u32", "chain": chain, "options": options}


@pytest.mark.parametrize(
    ("filters", "takes"),
    [
        ([tc_filter("gact", "drop", prob={"random_type": "none"})], True),
        ([tc_filter("mirred", "stolen", protocol="ip")], True),
        ([tc_filter("mirred", "pipe", chain=3), tc_filter("gact", "drop")], True),
        # A bandwidth limit, as Neutron's QoS and libvirt set it. Only the excess is dropped.
        ([tc_filter("police", "drop")], False),
        ([tc_filter("gact", "drop", prob={"random_type": "determ"})], False),
        ([tc_filter("gact", "drop", protocol="802.1Q")], False),
        ([tc_filter("gact", "drop", chain=3)], False),
    ],
)
def test_only_a_tc_filter_that_takes_every_frame_counts(filters, takes):
    assert rule_conflicts.filter_takes_frames(filters) == takes


def test_blocked_sample_is_confirmed_against_all_taps(monkeypatch):
    def run(program, *words):
        is_blocked = program == "tc" and words[-2] in blocked
        return json.dumps([tc_filter("gact", "drop")] * is_blocked)

    taps = [f"tap{n}" for n in range(5)]
    monkeypatch.setattr(rule_inspection.system, "run", run)
    monkeypatch.setattr(rule_inspection.random, "sample", lambda listed, count: listed[:count])
    blocked = taps[:-1]
    assert not rule_inspection.obstacle(taps)
    blocked = taps
    assert rule_inspection.obstacle(taps) == "a tc filter on tap0"
