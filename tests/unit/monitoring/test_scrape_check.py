"""What a scrape reports when the readiness check is quick, slow or broken."""

import queue

import pytest

from metadata_proxy.monitoring.health.scrape_check import ScrapeCheck, ScrapedReadiness
from tests.support import wait

SERVICES = ["metadata"]
ALL_UP = {"broker": True, "neutron": True, "nova": True}


@pytest.mark.parametrize(
    ("failing", "peers_up"),
    [
        ({}, ALL_UP),
        ({"socket": "lost"}, ALL_UP),
        ({"nova": "refused"}, ALL_UP | {"nova": False}),
        ({"broker": "refused"}, {"broker": False, "nova": True}),
        ({"metadata": "no worker answers"}, {}),
    ],
)
def test_a_peer_is_left_out_if_its_state_is_unknown(failing, peers_up):
    assert ScrapeCheck(SERVICES, "host", lambda: failing, 60)() == ScrapedReadiness(
        not failing, peers_up
    )


def test_a_check_that_raises_makes_the_node_unready():
    def check():
        raise TimeoutError("a process is stuck")

    assert ScrapeCheck(SERVICES, "host", check, 60)() == ScrapedReadiness(False, {})


@pytest.mark.parametrize(
    ("previous", "expected"),
    [
        ({}, ScrapedReadiness(None, {})),
        ({"nova": "hangs"}, ScrapedReadiness(False, {"nova": False})),
    ],
)
def test_a_slow_check_runs_once_and_only_earlier_failures_are_repeated(previous, expected):
    results, calls = queue.Queue(), []

    def slow_check():
        calls.append(None)
        return results.get(timeout=60)

    check = ScrapeCheck(SERVICES, "host", slow_check, 0.01)
    results.put(previous)
    try:
        wait.until(lambda: check() and len(calls) == 2, what="the second check")
        assert [check() for _ in range(3)] == [expected] * 3
        assert len(calls) == 2
    finally:
        results.put({})
