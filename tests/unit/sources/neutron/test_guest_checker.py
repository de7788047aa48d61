"""Without hints: when a DHCP request causes a check, what it asks, and when a sync follows."""

import math
import threading
import time
from unittest import mock

import pytest

from metadata_proxy.model.inventory import Inventory
from metadata_proxy.runtime.upstream_health import Unavailable
from metadata_proxy.sources.neutron import guest_checker, sync_scheduler
from metadata_proxy.sources.neutron.guest_checker import CHECK_BURST, GuestChecker
from metadata_proxy.sources.neutron.sync_scheduler import SyncScheduler, SyncTiming
from tests.support import wait

HOUR = 3600


class Host:
    """A running checker whose last sync is old. Its scheduler only collects requests."""

    def __init__(self):
        self.has_changed = mock.Mock(return_value=False)
        self.sync = SyncScheduler(None, SyncTiming(60, 600, 5, 300, 30, 30))
        self.sync.fetched_at = time.monotonic() - 2 * HOUR
        self.checker = GuestChecker(self.has_changed, self.sync)
        threading.Thread(target=self.checker.run, daemon=True).start()

    def ask(self, *port_ids):
        for port_id in port_ids:
            self.checker.request(port_id)
            wait.until(lambda: not self.checker.is_about_to_finish())

    def checks(self):
        return [call.args[0] for call in self.has_changed.call_args_list]


@pytest.fixture
def host(monkeypatch):
    """Nothing expires during a test."""
    monkeypatch.setattr(sync_scheduler, "TOKEN_SECONDS", HOUR)
    monkeypatch.setattr(guest_checker, "FRESH_SECONDS", HOUR)
    monkeypatch.setattr(guest_checker, "PATIENCE_SECONDS", HOUR)
    return Host()


def test_each_guest_is_checked_once_and_no_change_means_no_sync(host):
    host.ask("a", "a", "b", "a", "b")
    assert host.checks() == [{"a"}, {"b"}]
    assert not host.sync.is_pending()


def test_a_recent_sync_spares_the_check(host):
    host.sync.fetched_at = time.monotonic()
    assert not host.checker.request("a")
    assert not host.checker.is_about_to_finish()


@pytest.mark.parametrize("outcome", [True, Unavailable("neutron", "it broke")])
def test_a_change_or_a_failure_causes_a_sync(host, outcome):
    host.has_changed.side_effect = [outcome]
    host.ask("a")
    assert host.sync.is_pending()


@pytest.mark.parametrize("state", [{"error": "it broke"}, {"fetched_at": -math.inf}])
def test_a_host_whose_sync_failed_or_never_ran_syncs_instead(host, state):
    vars(host.sync).update(state)
    host.ask("a")
    assert host.checks() == []
    assert host.sync.is_pending()


def test_beyond_its_burst_a_host_checks_all_guests_in_one(host):
    port_ids = [str(number) for number in range(5 * CHECK_BURST)]
    host.ask(*port_ids)
    assert host.checks() == [*({each} for each in port_ids[:CHECK_BURST]), None]


def test_guests_that_ask_during_a_check_wait_and_share_the_next(host):
    release = threading.Event()
    host.has_changed.side_effect = lambda _: not release.wait()
    assert host.checker.request("a")
    wait.until(host.checks)
    assert all(host.checker.request(each) for each in "abc")
    release.set()
    wait.until(lambda: not host.checker.is_about_to_finish())
    assert host.checks() == [{"a"}, {"b", "c"}]


def test_replies_do_not_wait_for_a_check_that_hangs(host, monkeypatch):
    release = threading.Event()
    host.has_changed.side_effect = lambda _: not release.wait()
    assert host.checker.request("a")
    monkeypatch.setattr(guest_checker, "PATIENCE_SECONDS", 0)
    assert not host.checker.request("b")
    release.set()


def test_a_change_gets_a_sync_that_begins_after_it_was_found(host):
    reading, release = threading.Event(), threading.Event()

    def fetch(_):
        reading.set()
        release.wait()
        return Inventory(), None

    def changes_after_a_sync_has_read(_):
        host.sync.request_urgent()
        return reading.wait()

    host.sync._fetch = syncs = mock.Mock(side_effect=fetch)
    host.has_changed.side_effect = changes_after_a_sync_has_read
    host.sync._due = time.monotonic() + HOUR
    threading.Thread(target=host.sync.run, daemon=True).start()
    host.ask("a")
    release.set()
    wait.until(lambda: syncs.call_count == 2, what="a second sync")
