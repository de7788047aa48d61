"""The limits on connections, reply memory and log lines, apart from any socket."""

import asyncio
import logging
import time
from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from metadata_proxy.http import wsgi
from metadata_proxy.http.fair_queue import QueueKey
from metadata_proxy.http.limits import UNKNOWN, ConnectionLimits, ConnectionTable
from metadata_proxy.http.reply_budget import GRACE_SECONDS, ReplyBudget, Reservation
from metadata_proxy.model.identity import Identity
from metadata_proxy.monitoring.logs import line_limit
from metadata_proxy.protocols.metadata import access_log, haproxy_headers

NETWORK = "7cd4a3f2-5b1e-4c8d-9a60-0123456789ab"


def open_all(table, queue_keys):
    for queue_key in queue_keys:
        table.put(object(), queue_key, idle=True)
        if surplus := table.surplus(queue_key):
            table.remove(surplus)
    return Counter(table.queue_keys.values())


@given(st.integers(64, 2**16), st.integers(1, 1024))
def test_requests_leave_a_connection_that_can_be_closed(descriptors, threads):
    limits = ConnectionLimits.within(descriptors, threads)
    assert limits.connections <= descriptors
    assert min(threads, 4) <= limits.running <= descriptors // 4
    assert limits.running + limits.waiting < limits.connections


def test_forged_clients_evict_only_their_own_group():
    quiet, invented = QueueKey("a", "x"), [QueueKey("b", str(n)) for n in range(500)]
    counts = open_all(
        ConnectionTable(ConnectionLimits.within(64, 8)), [quiet] * 10 + [UNKNOWN] + invented
    )
    assert (counts[quiet], counts[UNKNOWN], counts.total()) == (10, 1, 64)


def test_connection_with_a_request_in_progress_is_never_evicted():
    table, queue_key = ConnectionTable(ConnectionLimits.within(64, 8)), QueueKey("a", "x")
    table.put("working", queue_key, idle=False)
    assert open_all(table, [queue_key] * 100) == {queue_key: 32}
    assert "working" in table.queue_keys


def test_freely_forgeable_addresses_share_a_queue_key():
    def queue_keys(*addresses):
        return {
            haproxy_headers.queue_key(
                {haproxy_headers.NETWORK: NETWORK, haproxy_headers.FORWARDED: a}
            )
            for a in addresses
        }

    assert len(queue_keys("fe80::f816:3eff:fe00:1", "fe80:0:0:9:f816:3eff:fe00:1")) == 1
    assert len(queue_keys("fe80::1", "fe80::2")) == 1
    assert len(queue_keys("10.0.0.5", "10.0.0.6")) == 2


@given(st.lists(st.tuples(st.integers(0, 11), st.integers(0, 25)), max_size=60))
def test_a_reservation_succeeds_exactly_when_both_limits_allow(changes):
    budget = ReplyBudget(per_guest=20, in_all=50)
    reservations = [Reservation(budget, "abcd"[n % 4]) for n in range(12)]
    for number, size in changes:
        one = reservations[number]
        others = [each for each in reservations if each is not one]
        of_guest = sum(each.size for each in others if each.guest == one.guest)
        fits = of_guest + size <= 20 and sum(each.size for each in others) + size <= 50
        assert one.resize(size) == fits


def test_only_a_slow_reply_of_the_guest_that_holds_most_is_revoked():
    budget, now = ReplyBudget(per_guest=20, in_all=30), time.monotonic()
    long_ago = now - 2 * GRACE_SECONDS
    modest, fresh, slow = (
        Reservation(budget, guest, sending_since=since)
        for guest, since in [("a", long_ago), ("b", now + 60), ("b", long_ago)]
    )
    assert all(each.resize(10) for each in (modest, fresh, slow))
    assert not asyncio.run(Reservation(budget, "b").wait_for(10, time.monotonic() + 0.2))
    assert not slow.revoked
    newcomer = Reservation(budget, "c")
    assert not asyncio.run(newcomer.wait_for(10, time.monotonic() + 0.3))
    assert (modest.revoked, fresh.revoked, slow.revoked) == (False, False, True)
    slow.release()
    assert newcomer.resize(10)


def test_a_line_limit_refills_and_counts_what_it_left_out():
    limit = line_limit.LineLimit(burst=2, per_second=1)
    assert [limit.admit("a", 0) for _ in range(5)] == [0, 0, None, None, None]
    assert limit.admit("b", 0) == 0
    assert [limit.admit("a", 1000) for _ in range(3)] == [3, 0, None]


def test_forged_addresses_do_not_raise_a_guests_log_limit(caplog):
    caplog.set_level(logging.INFO, access_log.LOG.name)
    log, answer = access_log.AccessLog(keys_are_ports=False), wsgi.plain(404, "No.")

    async def record(states):
        for state in states:
            log.record(state, answer)
        log.flush()

    asyncio.run(record(wsgi.RequestState(0, QueueKey(NETWORK, str(n))) for n in range(5000)))
    assert access_log.LINES_PER_GROUP <= len(caplog.records) < 1.5 * access_log.LINES_PER_GROUP
    caplog.clear()
    identity = Identity("instance", "project", "a real port", NETWORK, "lookup")
    asyncio.run(record([wsgi.RequestState(0, QueueKey(NETWORK, "10.0.0.5"), identity=identity)]))
    assert len(caplog.records) == 1
