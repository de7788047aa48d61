from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from metadata_proxy.http import fair_queue
from metadata_proxy.http.fair_queue import FairQueue, QueueKey

LANES = st.builds(QueueKey, st.sampled_from("ab"), st.sampled_from("xyz"))


def start_all(queue):
    return list(iter(queue.start_next, None))


@given(st.integers(2, 24), st.lists(LANES | st.integers(0, 50), max_size=60))
def test_limits_hold_and_every_job_runs_once(at_once, events):
    queue, running, added, ran = FairQueue(at_once), [], [], []
    for number, event in enumerate([*events, *[0] * len(events)]):
        if isinstance(event, QueueKey):
            if queue.start_now(event):
                running.append((number, event))
                ran.append((number, event))
            else:
                assert queue.add((number, event), event)
            added.append((number, event))
        elif running:
            queue.finish(running.pop(event % len(running))[1])
        started = start_all(queue)
        running += started
        ran += started
        assert len(running) <= at_once
        for count in Counter(queue_key.group for _, queue_key in running).values():
            assert count < at_once
        for count in Counter(queue_key for _, queue_key in running).values():
            assert count <= fair_queue.RUNNING_PER_CLIENT
    assert sorted(ran) == added


def test_new_client_does_not_wait_behind_a_busy_network():
    queue = FairQueue(4)
    for number in range(300):
        queue.add(number, QueueKey(f"crowd{number % 2}", str(number)))
    start_all(queue)
    queue.add("newcomer", QueueKey("other", "10.0.0.5"))
    for number in range(3):
        queue.finish(QueueKey(f"crowd{number % 2}", str(number)))
    assert "newcomer" in start_all(queue)


def test_a_guest_with_many_addresses_and_two_proxies_leaves_room_for_others():
    queue = FairQueue(128)
    for number in range(400):
        queue.add(number, QueueKey(["network", "router"][number % 2], str(number)))
    assert len(start_all(queue)) == 112
    queue.add("other", QueueKey("other", "10.0.0.5"))
    assert start_all(queue) == ["other"]


def test_a_full_queue_refuses_only_those_who_filled_it():
    queue, noisy = FairQueue(4), QueueKey("a", "x")
    assert sum(queue.add(n, noisy) for n in range(100)) == fair_queue.WAITING_PER_CLIENT
    invented = sum(queue.add(n, QueueKey("b", str(n))) for n in range(2000))
    assert invented == 1024
    assert queue.add("neighbour", QueueKey("a", "y"))
    queue.withdraw(0, noisy)
    assert queue.add("again", noisy)
