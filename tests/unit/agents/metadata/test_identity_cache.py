from hypothesis import given
from hypothesis import strategies as st

from metadata_proxy.agents.metadata import identity_cache
from metadata_proxy.agents.metadata.identity_cache import IdentityCache, touched_by
from metadata_proxy.sources.neutron.parsing import parse_event


def listening():
    made = IdentityCache(2)
    made.flush(0)
    return made


def test_nothing_is_kept_before_listening_starts():
    made = IdentityCache(2)
    made.put("guest", "a", 1, ["port"])
    assert made.get("guest", 1.5) is None
    made.flush(1.6)
    assert made.get("guest", 1.7) is None


def test_the_lifetime_counts_from_the_start_of_the_lookup():
    made = listening()
    made.put("guest", "a", 1, ["port"])
    assert [made.get("guest", now) for now in (2.99, 3)] == ["a", None]


def test_a_reply_is_not_used_if_its_port_changed_during_the_lookup():
    made = listening()
    made.changed(["port"], 1.1)
    made.put("guest", "old", 1, ["port"])
    made.put("neighbour", "b", 1, ["another port"])
    assert (made.get("guest", 1.2), made.get("neighbour", 1.2)) == (None, "b")


def test_more_changes_than_it_can_hold_lose_no_eviction(monkeypatch):
    monkeypatch.setattr(identity_cache, "MAX_ENTRIES", 3)
    made = listening()
    made.put("guest", "old", 1, ["port"])
    made.changed(["port"], 1.1)
    made.changed("abcd", 1.2)
    assert made.get("guest", 1.3) is None


@given(st.lists(st.tuples(st.sampled_from("pcf"), st.sampled_from("ab"), st.floats(0, 3))))
def test_an_answer_is_newer_than_every_change_that_concerns_it(steps):
    made, now, changed = listening(), 0.0, dict.fromkeys("ab", 0.0)
    for action, key, amount in steps:
        now += 0.25
        if action == "p":
            made.put(key, now - amount, now - amount, [key])
        elif action == "c":
            made.changed([key], now)
            changed[key] = now
        else:
            made.flush(now)
            changed = dict.fromkeys("ab", now)
        for each in "ab":
            began = made.get(each, now)
            assert began is None or (began > changed[each] and now - began < 2)


def test_a_changed_port_invalidates_its_id_device_mac_and_addresses():
    address = {"versioned_object.data": {"ip_address": "10.0.0.5"}}
    port = {"id": "p", "device_id": "r", "mac_address": "FA:16", "fixed_ips": [address]}
    assert touched_by(parse_event("Port", port)) == ["p", "r", "fa:16", "10.0.0.5"]
    for kind in "Port", "Subnet":
        assert touched_by(parse_event(kind, {"id": "p"})) == ["p"]
