"""The order, sharing and retries of jobs."""

import queue

import pytest

from metadata_proxy.agents.network.work_queue import Priority, WorkQueue
from metadata_proxy.runtime import backoff
from metadata_proxy.runtime.thread_group import ThreadGroup
from tests.support import wait


class Jobs:
    """Each run lasts until the test ends it."""

    def __init__(self, threads):
        self._started, self._outcomes = queue.Queue(), {}
        self.queue = WorkQueue("test", self._run, threads, ThreadGroup())

    def _run(self, key):
        outcome = self._outcomes[key] = queue.Queue()
        self._started.put(key)
        if error := outcome.get():
            raise error

    def start(self, key, priority=Priority.EVENT):
        self.queue.add(key, priority)
        assert self.next() == key

    def next(self):
        return self._started.get(timeout=20)

    def end(self, key, error=None):
        self._outcomes.pop(key).put(error)


@pytest.fixture
def back_offs(monkeypatch):
    """The failure counts for which a wait was chosen. Only the first wait is short."""
    asked = []

    def back_off(failures, first, ceiling):
        asked.append(failures)
        return 0 if failures == 1 else 3600

    monkeypatch.setattr(backoff, "back_off", back_off)
    return asked


def test_jobs_run_by_priority_and_then_in_order_of_arrival():
    jobs = Jobs(1)
    jobs.start(last := "busy")
    for key, priority in zip("abcda", [2, 1, 1, 2, 0], strict=True):
        jobs.queue.add(key, Priority(priority))
    assert jobs.queue.depth() == 4
    for expected in "abcd":
        jobs.end(last)
        assert jobs.next() == expected
        last = expected


def test_a_burst_during_a_run_shares_one_later_run():
    jobs = Jobs(4)
    jobs.start("a")
    for _ in range(100):
        jobs.queue.add("a", Priority.NEW_PORT)
    jobs.start("b")
    jobs.end("a")
    assert jobs.next() == "a"
    jobs.end("a")
    wait.until(lambda: not jobs.queue.is_busy("a"))


def test_a_sync_leaves_a_thread_for_a_new_port():
    jobs = Jobs(4)
    for key in "abc":
        jobs.start(key, Priority.SYNC)
    jobs.queue.add("d", Priority.SYNC)
    jobs.start("new", Priority.NEW_PORT)
    jobs.end("a")
    assert jobs.next() == "d"


def test_a_failure_is_shown_and_retried_until_it_ends(back_offs):
    jobs = Jobs(1)
    jobs.start("a")
    jobs.end("a", OSError("no room"))
    assert (jobs.next(), jobs.queue.error("a")) == ("a", "no room")
    jobs.end("a")
    wait.until(lambda: not jobs.queue.is_busy("a"))
    assert (jobs.queue.error("a"), back_offs) == ("", [1])


def test_only_an_event_cuts_a_back_off_short(back_offs):
    jobs = Jobs(1)
    jobs.start("a")
    jobs.end("a", OSError())
    jobs.next()
    jobs.queue.add("a", Priority.RETRY)
    jobs.end("a", OSError())
    wait.until(lambda: back_offs == [1, 2])
    jobs.start("a", Priority.EVENT)


def test_a_retry_asked_for_during_a_run_that_succeeds_is_not_lost():
    jobs = Jobs(1)
    jobs.start("a")
    jobs.queue.add("a", Priority.RETRY)
    jobs.queue.forget("a")
    jobs.end("a")
    assert jobs.next() == "a"
