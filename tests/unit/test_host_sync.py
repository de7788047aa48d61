"""Which syncs a host holds back while its heartbeats fail."""

import math
import threading
import time
from unittest import mock

import pytest

from metadata_proxy.dhcp.host.follower import Follower
from metadata_proxy.dhcp.host.settings import DnsSettings, Timing
from metadata_proxy.dhcp.host.sync import Sync, should_put_off
from tests.support import wait

USUAL = Timing(call=60, longest_call=600, retry=5, interval=300, spread=30, heartbeat=30)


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
        timing = Timing(call=1, longest_call=1, retry=1, interval=interval, spread=0, heartbeat=1)
        self.sync = Sync(self._fetch, timing)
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


@pytest.mark.parametrize("cause", ["now", "soon", "eventually", "for_guest", "shared_change"])
def test_a_sync_with_a_cause_is_not(cause):
    with Away(interval=3600) as host:
        getattr(host.sync, cause)()
        wait.until(lambda: len(host.fetches) == 2, what="a second sync")


def test_nor_is_one_for_a_tap_without_a_port():
    with Away(interval=3600, complete=False) as host:
        wait.until(lambda: len(host.fetches) > 1, what="a second sync")


def test_an_accepted_heartbeat_reaches_the_sync():
    settings = mock.Mock(timing=USUAL, dns=DnsSettings())
    follower = Follower(None, "node", settings, None, None, local_metadata=True)
    before = time.monotonic()
    follower.reported("alive")
    assert follower.sync.heartbeat_at >= before
