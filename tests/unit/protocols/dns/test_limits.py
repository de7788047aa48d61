"""How the resolver shares what is scarce among guests."""

import asyncio

import pytest

from metadata_proxy.protocols.dns.limits import QueryRate, Quota


def take_all(quota, guest):
    return len(list(iter(lambda: quota.take(guest), False)))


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
