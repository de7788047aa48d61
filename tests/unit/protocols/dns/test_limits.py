"""How the resolver shares what is scarce among guests."""

import asyncio

import pytest

from metadata_proxy.protocols.dns.limits import DnsLimits, NetworkQuota, QueryRate, Quota
from metadata_proxy.protocols.dns.settings import DnsSettings


def take_all(quota, guest, network=""):
    return len(list(iter(lambda: quota.take(guest, 1, network), False)))


def test_guest_never_holds_more_than_it_leaves_free():
    quota = Quota(each=100, total=256)
    assert [take_all(quota, guest) for guest in "abcd"] == [100, 78, 39, 20]
    quota.release("a", 100)
    assert take_all(quota, "e") == 60


def test_waiters_are_served_in_order_and_a_cancelled_one_holds_nothing():
    async def scenario():
        quota = Quota(each=1, total=10)
        assert await quota.wait("a")
        early, late, last, never = (asyncio.create_task(quota.wait("a")) for _ in range(4))
        await asyncio.sleep(0)
        early.cancel()
        quota.release("a")
        late.cancel()  # It has been granted a unit, but has not yet run.
        assert await last
        assert not never.done()
        never.cancel()
        quota.release("a")
        assert take_all(quota, "a") == 1

    asyncio.run(scenario())


def test_wait_fails_at_once_if_other_guests_hold_everything():
    quota = Quota(each=1, total=1)
    assert quota.take("a")
    assert not asyncio.run(quota.wait("b"))


def test_burst_of_two_seconds_is_free_and_the_rest_is_spaced():
    now = 0
    rate = QueryRate(4, lambda: now)
    assert [rate.delay("a") for _ in range(10)] == pytest.approx([0] * 8 + [0.25, 0.5])
    assert (rate.delay("b"), rate.delay("a")) == (0, 0.75)
    now = 100
    assert [rate.delay("a") for _ in range(9)] == pytest.approx([0] * 8 + [0.25])


def test_a_network_with_many_guests_leaves_half_for_the_others():
    quota = DnsLimits(DnsSettings(), 65_536, network_rate=4000).open_queries
    for _ in range(2):
        held = {f"guest {n}": take_all(quota, f"guest {n}", "busy") for n in range(100)}
        assert sum(held.values()) == 8192
        held["neighbour"] = take_all(quota, "neighbour", "quiet")
        assert held["neighbour"] == 256
        for guest in filter(held.get, held):
            quota.release(guest, held[guest])


def test_a_waiter_gets_its_guests_last_unit_although_its_network_is_over_its_share():
    async def scenario():
        quota = NetworkQuota(each=4, total=8)
        assert quota.take("a", 1, "busy")
        assert (take_all(quota, "b", "busy"), take_all(quota, "c", "quiet")) == (3, 2)
        waiter = asyncio.create_task(quota.wait("a", "busy"))
        await asyncio.sleep(0)
        assert not waiter.done()
        quota.release("a")
        assert await asyncio.wait_for(waiter, 10)

    asyncio.run(scenario())


def test_a_networks_guests_share_its_rate_over_tcp():
    limits = DnsLimits(DnsSettings(), 1024, network_rate=1)
    delays = [limits.tcp_delay(f"guest {n}", "busy") for n in range(1000)]
    assert delays[0] == 0 < delays[-1]
    assert limits.tcp_delay("neighbour", "quiet") == 0
