"""Which children to start and retire, and when."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from metadata_proxy.master.respawn_policy import BackOff, ChildSnapshot, plan
from metadata_proxy.runtime.liveness import Phase

EVENTS = st.lists(st.tuples(st.sampled_from(["reload", "advance"]), st.integers(0, 20)))


@given(st.integers(1, 4), st.booleans(), EVENTS)
def test_reloads_never_lower_capacity_and_always_settle(wanted, singleton, events):
    wanted = 1 if singleton else wanted
    children = {pid: ChildSnapshot(pid, Phase.READY, True) for pid in range(wanted)}
    pids = iter(range(100, 10_000))
    for event, pick in [*events, *[("advance", 0)] * 40]:
        moving = [child for child in children.values() if child.phase is not Phase.READY]
        if event == "reload":
            children = {pid: replace(child, current=False) for pid, child in children.items()}
        elif moving:
            child = children.pop(moving[pick % len(moving)].pid)
            if child.phase is Phase.STARTING:
                children[child.pid] = replace(child, phase=Phase.READY)
        step = plan(list(children.values()), wanted, singleton=singleton)
        for pid in step.retire:
            children[pid] = replace(children[pid], phase=Phase.LEAVING)
        for pid in (next(pids) for _ in range(step.spawn)):
            children[pid] = ChildSnapshot(pid, Phase.STARTING, True)
        assert len(children) <= (1 if singleton else 3 * wanted)
        assert singleton or sum(c.phase is Phase.READY for c in children.values()) >= wanted
    assert [(c.phase, c.current) for c in children.values()] == [(Phase.READY, True)] * wanted


@pytest.mark.parametrize(("was_ready", "ceiling"), [(True, 0.5), (False, 5)])
def test_back_off_grows_to_its_ceiling_and_a_long_life_resets_it(was_ready, ceiling):
    back_off, delays = BackOff(), []
    for _ in range(10):
        back_off.died(0, lived=1, was_ready=was_ready)
        delays.append(back_off.until)
    assert (delays[:3], delays[-1]) == ([0.05, 0.1, 0.2], ceiling)
    back_off.died(0, lived=60, was_ready=True)
    assert back_off.until == 0


def test_start_allowance_grows_after_failed_starts():
    back_off, allowances = BackOff(), []
    for was_ready in False, False, False, True:
        back_off.died(0, 30, was_ready=was_ready)
        allowances.append(back_off.starting_allowance())
    assert allowances == [6, 12, 12, 3]
