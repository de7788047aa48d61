"""When a host syncs: what an outage postpones, and how often each cause may trigger a sync."""

import math
import threading
import time
from concurrent.futures import Future
from unittest import mock

import pytest

from metadata_proxy.model.inventory import Inventory
from metadata_proxy.monitoring import metrics
from metadata_proxy.runtime import backoff
from metadata_proxy.runtime.upstream_health import Unavailable
from metadata_proxy.sources.neutron import sync_scheduler as syncs
from metadata_proxy.sources.neutron.inventory import InventoryScope
from metadata_proxy.sources.neutron.source import NeutronSource
from metadata_proxy.sources.neutron.sync_scheduler import (
    PROJECT_BURST,
    SyncScheduler,
    SyncTiming,
    TokenBuckets,
    should_postpone,
)
from tests.support import wait

USUAL = SyncTiming(call=60, longest_call=600, retry=5, interval=300, spread=30, heartbeat=30)


@pytest.mark.parametrize(
    ("since_heartbeat", "since_sync", "put_off"),
    [
        (31, 300, False),
        (40, 300, True),
        (1000, 1100, True),
        (1000, 1200, False),
        (math.inf, 300, False),
    ],
)
def test_periodic_sync_is_postponed_for_a_limited_time_after_heartbeats_stop(
    since_heartbeat, since_sync, put_off
):
    assert should_postpone(USUAL, since_heartbeat, since_sync) is put_off


class Outage:
    """A running scheduler that has fetched once, and whose last heartbeat is long ago."""

    def __init__(self, interval, *, complete=True):
        self.fetches, self._complete, self._over = [], complete, False
        timing = SyncTiming(
            call=1, longest_call=1, retry=1, interval=interval, spread=0, heartbeat=1
        )
        self.sync = SyncScheduler(self._fetch, timing)
        self.sync.heartbeat_at = time.monotonic() - 100

    def _fetch(self, seconds):
        if self._over:
            threading.Event().wait()
        self.fetches.append(self.sync.fetched_at)
        return Inventory(), None if self._complete else 0.1

    def __enter__(self):
        threading.Thread(target=self.sync.run, daemon=True).start()
        wait.until(lambda: self.fetches, what="the first sync")
        return self

    def __exit__(self, *_):
        self._over = True


def test_a_routine_sync_is_put_off_but_comes_in_the_end():
    with Outage(interval=0.1) as host:
        wait.until(lambda: len(host.fetches) > 2, what="two more syncs")
    assert host.fetches[2] - host.fetches[1] >= 0.4


@pytest.mark.parametrize(
    "cause",
    [
        "request_urgent",
        "request",
        "request_jittered",
        "request_for_guest",
        "request_for_shared_change",
    ],
)
def test_requested_sync_is_not_postponed(cause):
    with Outage(interval=3600) as host:
        getattr(host.sync, cause)()
        wait.until(lambda: len(host.fetches) == 2, what="a second sync")


def test_sync_for_unmatched_tap_is_not_delayed():
    with Outage(interval=3600, complete=False) as host:
        wait.until(lambda: len(host.fetches) > 1, what="a second sync")


def test_an_accepted_heartbeat_reaches_the_sync():
    source = NeutronSource(None, InventoryScope("node"), USUAL, None, hints=False)
    before = time.monotonic()
    source.on_heartbeat("alive")
    assert source._scheduler.heartbeat_at >= before


def test_a_bucket_allows_its_burst_and_then_one_in_five_seconds():
    buckets, now, times = TokenBuckets(3), 100, []
    for _ in range(6):
        times.append(now := max(now, buckets.available_at("busy")))
        buckets.take(["busy"], now)
    assert times == [100, 100, 100, 105, 110, 115]
    assert buckets.available_at("quiet") < now


def test_empty_bucket_does_not_go_into_debt():
    buckets = TokenBuckets(3)
    for _ in range(100):
        buckets.take(["busy"], 100)
    assert buckets.available_at("busy") == 105


@pytest.fixture
def host(monkeypatch):
    """No token comes back during a test."""
    monkeypatch.setattr(syncs, "TOKEN_SECONDS", 3600)
    monkeypatch.setattr(backoff, "debounce", lambda *_: 0)
    with Outage(interval=3600) as host:
        yield host


def brings_a_sync(host, ask):
    wait.until(lambda: host.sync._overdue_at == math.inf, what="the last sync's end")
    with host.sync._changed:
        before = len(host.fetches)
        ask()
        is_due = host.sync._seconds_to_wait() <= 0
    if is_due:
        wait.until(lambda: len(host.fetches) > before)
    return is_due


def test_guests_are_limited_to_one_sync_and_replies_do_not_wait_for_the_next(host):
    assert brings_a_sync(host, host.sync.request_for_guest)
    assert not brings_a_sync(host, host.sync.request_for_guest)
    assert not host.sync.is_about_to_finish()
    assert brings_a_sync(host, host.sync.request_urgent)


@pytest.mark.parametrize("kind", ["request", "request_for_shared_change"])
def test_a_project_that_has_used_its_burst_delays_no_other(host, kind):
    ask = getattr(host.sync, kind)
    brought = [brings_a_sync(host, lambda: ask("busy")) for _ in range(PROJECT_BURST + 2)]
    assert brought == [True] * PROJECT_BURST + [False] * 2
    assert not host.sync.is_about_to_finish()
    assert brings_a_sync(host, lambda: ask("quiet"))


def test_many_shared_changes_keep_one_random_delay_and_replies_do_not_wait():
    waits = []
    for _ in range(200):
        sync = SyncScheduler(None, USUAL)
        sync._begin()
        for _ in range(50):
            sync.request_for_shared_change("project")
        waits.append(sync._seconds_to_wait())
        assert sync.is_outdated
        assert not sync.is_about_to_finish()
    assert min(waits) < 5
    assert 25 < max(waits) <= USUAL.spread


def test_three_failures_in_a_row_are_a_problem_until_a_sync_works():
    fetch = mock.Mock(side_effect=[*[Unavailable("neutron", "it broke")] * 3, (Inventory(), None)])
    sync, problems = SyncScheduler(fetch, USUAL), []
    for _ in range(4):
        sync._attempt(time.monotonic(), Future())
        problems.append(sync.outage())
    assert problems == [None, None, "the last 3 syncs failed: neutron: it broke", None]


def test_a_periodic_sync_gives_up_early_once_and_that_is_no_failure(monkeypatch):
    monkeypatch.setattr(syncs, "time", clock := mock.Mock(**{"monotonic.return_value": 0}))
    timeouts, answers = [], iter([True, False, False, True, True, True])

    def fetch(seconds):
        timeouts.append(seconds)
        if next(answers):
            return Inventory(), None
        clock.monotonic.return_value += seconds
        raise Unavailable("neutron", "no reply")

    def attempt(*, periodic):
        sync._is_routine = periodic
        return sync._attempt(sync._begin(), Future())

    sync = SyncScheduler(fetch, USUAL)
    attempt(periodic=False)
    assert attempt(periodic=True) <= USUAL.spread
    assert not sync.error
    attempt(periodic=True)
    assert sync.error
    for periodic in False, False, True:
        attempt(periodic=periodic)
    assert timeouts == [60, syncs.BRIEF_SECONDS, 60, 120, 60, syncs.BRIEF_SECONDS]


def test_a_sync_that_never_ends_is_a_problem():
    timing = SyncTiming(call=0.01, longest_call=1, retry=1, interval=3600, spread=0, heartbeat=1)
    release = threading.Event()
    sync = SyncScheduler(lambda _: (release.wait() and Inventory(), None), timing)
    threading.Thread(target=sync.run, daemon=True).start()
    assert "overdue" in wait.until(sync.outage)
    release.set()
    wait.until(lambda: not sync.outage())


def test_only_a_sync_that_succeeds_sets_the_time_of_the_last_sync(monkeypatch):
    monkeypatch.setattr(metrics, "LAST_SYNC", last_sync := mock.Mock())
    timing = SyncTiming(call=1, longest_call=1, retry=0.01, interval=3600, spread=0, heartbeat=1)
    release = threading.Event()

    def fetch(_):
        if not release.is_set():
            raise Unavailable("neutron", "it broke")
        return Inventory(), None

    sync = SyncScheduler(fetch, timing)
    threading.Thread(target=sync.run, daemon=True).start()
    assert sync.request_urgent().exception(30)
    last_sync.set.assert_not_called()
    release.set()
    began = time.monotonic()
    sync.request_urgent().result(30)
    assert began <= last_sync.set.call_args.args[0] <= time.monotonic()
