"""When a host syncs: what it holds back in an outage, and how often each cause may bring one."""

import math
import threading
import time
from unittest import mock

import pytest

from metadata_proxy.protocols.dns.settings import DnsSettings
from metadata_proxy.runtime import backoff
from metadata_proxy.runtime.upstream_health import Unavailable
from metadata_proxy.sources.neutron import sync_scheduler as syncs
from metadata_proxy.sources.neutron.source import NeutronSource
from metadata_proxy.sources.neutron.sync_scheduler import (
    PROJECT_BURST,
    SyncScheduler,
    SyncTiming,
    TokenBuckets,
    should_put_off,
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
def test_only_for_a_while_and_only_where_heartbeats_worked(since_heartbeat, since_sync, put_off):
    assert should_put_off(USUAL, since_heartbeat, since_sync) is put_off


class Away:
    """A running Sync that has fetched once, and whose last heartbeat is long ago."""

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
        return None if self._complete else 0.1

    def __enter__(self):
        threading.Thread(target=self.sync.run, daemon=True).start()
        wait.until(lambda: self.fetches, what="the first sync")
        return self

    def __exit__(self, *_):
        self._over = True


def test_a_routine_sync_is_put_off_but_comes_in_the_end():
    with Away(interval=0.1) as host:
        wait.until(lambda: len(host.fetches) > 2, what="two more syncs")
    assert host.fetches[2] - host.fetches[1] >= 0.4


@pytest.mark.parametrize(
    "cause", ["request_urgent", "request", "request_jittered", "for_guest", "shared_change"]
)
def test_a_sync_with_a_cause_is_not(cause):
    with Away(interval=3600) as host:
        getattr(host.sync, cause)()
        wait.until(lambda: len(host.fetches) == 2, what="a second sync")


def test_nor_is_one_for_a_tap_without_a_port():
    with Away(interval=3600, complete=False) as host:
        wait.until(lambda: len(host.fetches) > 1, what="a second sync")


def test_an_accepted_heartbeat_reaches_the_sync():
    settings = mock.Mock(timing=USUAL, dns=DnsSettings())
    source = NeutronSource(None, "node", settings, None, None, local_metadata=True)
    before = time.monotonic()
    source.reported("alive")
    assert source.sync.heartbeat_at >= before


def test_a_bucket_allows_its_burst_and_then_one_in_five_seconds():
    buckets, now, times = TokenBuckets(3), 100, []
    for _ in range(6):
        times.append(now := max(now, buckets.available_at("busy")))
        buckets.take(["busy"], now)
    assert times == [100, 100, 100, 105, 110, 115]
    assert buckets.available_at("quiet") < now


def test_syncs_that_others_caused_leave_no_debt():
    buckets = TokenBuckets(3)
    for _ in range(100):
        buckets.take(["busy"], 100)
    assert buckets.available_at("busy") == 105


@pytest.fixture
def host(monkeypatch):
    """No token comes back during a test."""
    monkeypatch.setattr(syncs, "CAUSE_SECONDS", 3600)
    monkeypatch.setattr(backoff, "debounce", lambda *_: 0)
    with Away(interval=3600) as host:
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


def test_guests_cause_one_sync_and_the_next_holds_up_no_answer(host):
    assert brings_a_sync(host, host.sync.for_guest)
    assert not brings_a_sync(host, host.sync.for_guest)
    assert not host.sync.worth_waiting()
    assert brings_a_sync(host, host.sync.request_urgent)


@pytest.mark.parametrize("kind", ["request", "shared_change"])
def test_a_project_that_has_used_its_burst_delays_no_other(host, kind):
    ask = getattr(host.sync, kind)
    brought = [brings_a_sync(host, lambda: ask("busy")) for _ in range(PROJECT_BURST + 2)]
    assert brought == [True] * PROJECT_BURST + [False] * 2
    assert not host.sync.worth_waiting()
    assert brings_a_sync(host, lambda: ask("quiet"))


def test_many_shared_changes_stay_spread_and_hold_up_no_answer():
    waits = []
    for _ in range(200):
        sync = SyncScheduler(None, USUAL)
        sync._begin()
        for _ in range(50):
            sync.shared_change("project")
        waits.append(sync._seconds_to_wait())
        assert sync.is_outdated
        assert not sync.worth_waiting()
    assert min(waits) < 5
    assert 25 < max(waits) <= USUAL.spread


def test_three_failures_in_a_row_are_a_problem_until_a_sync_works():
    fetch = mock.Mock(side_effect=[*[Unavailable("neutron", "it broke")] * 3, None])
    sync, problems = SyncScheduler(fetch, USUAL), []
    for _ in range(4):
        sync._attempt(time.monotonic())
        problems.append(sync.problem())
    assert problems == [None, None, "the last 3 syncs failed: neutron: it broke", None]


def test_a_sync_that_never_ends_is_a_problem():
    timing = SyncTiming(call=0.01, longest_call=1, retry=1, interval=3600, spread=0, heartbeat=1)
    release = threading.Event()
    sync = SyncScheduler(lambda _: release.wait() and None, timing)
    threading.Thread(target=sync.run, daemon=True).start()
    assert "overdue" in wait.until(sync.problem)
    release.set()
    wait.until(lambda: not sync.problem())
