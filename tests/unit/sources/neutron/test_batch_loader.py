"""Batched lookups: few calls, and never an answer older than its request."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from metadata_proxy.runtime.upstream_health import Unavailable
from metadata_proxy.sources.neutron import batch_scheduler
from metadata_proxy.sources.neutron.batch_loader import BatchLoader
from metadata_proxy.sources.neutron.batch_scheduler import BatchScheduler
from tests.support import wait


class Scheduling(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.schedule, self.now = BatchScheduler(), 0.0
        self.open, self.batches, self.asked = set(), [], 0

    @rule(count=st.integers(1, 80))
    def requests_arrive(self, count):
        for self.asked in range(self.asked + 1, self.asked + count + 1):  # noqa: B020
            self.open.add(self.asked)
            self.schedule.add(self.asked, self.now)

    @rule(seconds=st.sampled_from([0, 0.05, 0.5, 3]))
    def time_passes(self, seconds):
        self.now += seconds
        due = self.schedule.next_start()
        batch = self.schedule.start(self.now)
        assert bool(batch) == (due is not None and due <= self.now)
        if batch:
            assert 1 <= len(batch.items) <= batch_scheduler.MAX_BATCH
            assert set(batch.items) <= self.open
            self.batches.append(batch)

    @precondition(lambda self: self.batches)
    @rule(data=st.data(), succeeds=st.booleans())
    def a_call_ends(self, data, succeeds):
        batch = self.batches.pop(data.draw(st.integers(0, len(self.batches) - 1)))
        if succeeds:
            self.schedule.completed(batch, self.now)
            self.open -= set(batch.items)
        else:
            self.schedule.failed(batch, self.now, split=data.draw(st.booleans()))

    @precondition(lambda self: self.open)
    @rule()
    def a_request_gives_up(self):
        self.schedule.remove(self.open.pop())

    @invariant()
    def no_request_is_forgotten(self):
        assert len(self.batches) <= batch_scheduler.MAX_IN_FLIGHT
        due = self.schedule.next_start()
        if self.open and len(self.batches) < batch_scheduler.MAX_IN_FLIGHT:
            assert due <= self.now + batch_scheduler.RESEND_SECONDS
        else:
            assert due is None


TestScheduling = Scheduling.TestCase


def test_an_idle_lookup_starts_at_once_and_arrivals_share_the_next():
    plan = BatchScheduler()
    plan.add("first", 0)
    first = plan.start(0)
    for ask in range(50):
        plan.add(ask, 0.01)
    assert plan.start(0.02) is None
    plan.completed(first, 0.02)
    plan.add("first again", 0.021)
    assert (first.items, plan.start(0.021).items) == (("first",), (*range(50), "first again"))


def after_a_call_for(count, **options):
    plan = BatchScheduler(**options)
    for ask in range(count):
        plan.add(ask, 0)
    plan.completed(plan.start(0), 1)
    return plan


@pytest.mark.parametrize(("guests", "wait"), [(1, 0), (2, 0.002), (10, 0.01), (60, 0.025)])
def test_a_call_waits_briefly_for_the_last_calls_guests_and_no_longer(guests, wait):
    plan = after_a_call_for(guests)
    plan.add("again", 2)
    assert plan.next_start() == pytest.approx(2 + wait)
    for ask in range(guests - 1):
        plan.add(ask, 2)
    assert len(plan.start(2).items) == guests


def test_queries_that_did_not_fit_in_a_call_wait_for_no_other():
    assert len(after_a_call_for(30, batch_size=lambda _: 20).start(1).items) == 10


@pytest.mark.parametrize(("usual", "overlap"), [(0.01, 0.1), (0.3, 0.6), (5, 1)])
def test_second_call_starts_only_when_the_first_is_slower_than_usual(usual, overlap):
    plan = BatchScheduler()
    plan.add("earlier", 0)
    plan.completed(plan.start(0), usual)
    plan.add("slow", 10)
    plan.start(10)
    plan.add("next", 10)
    assert plan.next_start() == pytest.approx(10 + overlap)


@pytest.mark.parametrize("seed", range(3))
def test_every_answer_was_read_after_its_request_arrived(seed):
    chance, calls, owner = random.Random(seed), [], [0]
    moving = threading.Lock()

    def fetch(questions, timeout):
        read = [owner[0]] * len(questions)
        calls.append(len(questions))
        time.sleep(chance.choice([0.001, 0.005, 0.005, 0.15]))
        if chance.random() < 0.05:
            raise Unavailable("neutron", "a bad moment")
        return read

    lookup = BatchLoader(fetch)

    def move_then_ask(question):
        with moving:
            owner[0] = newest = owner[0] + 1
        return lookup.submit(question, time.monotonic() + 60).result() >= newest

    with ThreadPoolExecutor(40) as pool:
        assert all(pool.map(move_then_ask, range(400)))
    assert len(calls) < 200


def test_query_that_fails_its_call_is_isolated_from_the_others():
    plan, now, answered = BatchScheduler(), 0, set()
    for ask in range(64):
        plan.add(ask, now)
    while len(answered) < 63:
        now = max(now, plan.next_start())
        batch = plan.start(now)
        if 17 in batch.items:
            plan.failed(batch, now, split=True)
        else:
            plan.completed(batch, now)
            answered.update(batch.items)
    assert now < 2
    plan.add("new", now)
    started = [plan.start(now), plan.start(now + 0.1)]
    assert ("new",) in [batch.items for batch in started if batch]


def test_lookups_resume_after_threads_have_run_out(monkeypatch):
    lookup, start, refusals = BatchLoader(lambda *_: ["found"]), threading.Thread.start, [1, 2]

    def limited(thread):
        if thread.name == "lookup" and refusals and refusals.pop():
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", limited)
    assert lookup.submit("query", time.monotonic() + 30).result() == "found"
    assert refusals == []


def test_at_the_deadline_the_last_failure_is_named():
    def fetch(*_):
        raise Unavailable("broker", "refused")

    with pytest.raises(Unavailable, match="broker: refused"):
        BatchLoader(fetch).submit("query", time.monotonic() + 1).result()


def test_a_cancelled_query_is_not_retried():
    batches, release = [], threading.Event()

    def fetch(queries, timeout):
        batches.append(queries)
        release.wait()
        if "cancelled" in queries:
            raise Unavailable("neutron", "a bad moment")
        return queries

    loader = BatchLoader(fetch)
    future = loader.submit("cancelled", time.monotonic() + 60)
    wait.until(lambda: batches, what="the first call")
    assert future.cancel()
    release.set()
    assert loader.submit("next", time.monotonic() + 60).result() == "next"
    assert loader._scheduler.next_start() is None
