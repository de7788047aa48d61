"""Deadlines and health routes while Neutron or Nova fails."""

import json
import os
import signal
import time

import pytest

from tests.support import guest, wait
from tests.support.agent import WORKER
from tests.support.deployment import assert_try_again, owner
from tests.support.fake_nova import raw_reply

DEADLINE = 4
OPTIONS = {"metadata_request_deadline": DEADLINE}


def assert_503_at_deadline(answer, deadline=DEADLINE):
    assert_try_again(answer)
    # An early 503 would use up a guest's few retries.
    assert deadline / 2 < answer.seconds < deadline + 1.5


def failing(site, route):
    status, body = site.health(route)
    report = json.loads(body)
    assert (status, report["ok"]) == ((503, False) if report["failing"] else (200, True))
    return set(report["failing"])


def wait_until_ready(site):
    wait.until(lambda: not failing(site, "/readyz"), what="/readyz to pass")


def test_nova_outage_gives_503_at_the_deadline_and_fails_only_readiness(shared):
    vm = shared.boot()
    wait_until_ready(shared)
    with shared.nova.outage():
        assert_503_at_deadline(vm.fetch())
        wait.until(lambda: failing(shared, "/readyz") == {"nova"}, what="/readyz to name Nova")
        assert not failing(shared, "/livez")
        shared.heartbeats(2)
    vm.assert_served()
    wait_until_ready(shared)
    assert "Traceback" not in shared.log()


def test_repeated_nova_errors_give_503_at_the_deadline(shared, background):
    answers = []
    for status in (429, 500, 502, 503, 504):
        vm = shared.boot()
        shared.nova.faults[vm.instance.id] = lambda _, status=status: raw_reply(status)
        answers.append(background.submit(vm.fetch))
    for answer in answers:
        assert_503_at_deadline(answer.result())


def test_one_guests_failing_request_does_not_make_the_agent_unready(shared):
    vm = shared.boot()
    shared.nova.faults[vm.instance.id] = lambda _: b""
    with guest.Load(vm.fetch, threads=1) as load:
        wait.until(lambda: load.outcomes, what="a failed request")
    wait.until(lambda: not failing(shared, "/readyz"), 3, "the probe's own request to succeed")


def test_slow_reply_from_nova_gives_503_at_the_deadline(shared):
    vm = shared.boot()

    def drip(request):
        peer = next(peer for peer, seen in list(shared.nova.seen) if seen is request)
        (connection,) = (c for c in list(shared.nova.connections) if c.getpeername() == peer)
        for byte in raw_reply(200, b"x" * 40):
            connection.sendall(bytes([byte]))
            time.sleep(0.1)
        return b""

    shared.nova.faults[vm.instance.id] = drip
    assert_503_at_deadline(vm.fetch())


def test_silent_neutron_gives_503_at_the_deadline_and_fails_only_readiness(shared):
    vm = shared.boot()
    vm.assert_served()
    with shared.neutron.holding():
        assert_503_at_deadline(vm.fetch())
        wait.until(lambda: failing(shared, "/readyz") == {"neutron"}, what="/readyz to name it")
        assert not failing(shared, "/livez")
    wait_until_ready(shared)
    vm.assert_served()
    assert [
        line for line in shared.log().splitlines() if "=503" in line and "why=" not in line
    ] == []


@pytest.mark.parametrize("failures", [2, 1000])
def test_neutron_errors_are_retried_until_the_deadline(shared, failures):
    vm = shared.boot()

    def fail(filters):
        if vm.network in str(filters) and len(shared.neutron.lookups_of(vm.network)) <= failures:
            raise KeyError("database trouble")

    with shared.neutron.fault(fail):
        if failures == 2:
            vm.assert_served()
        else:
            assert_503_at_deadline(vm.fetch())


def test_health_routes_are_read_only_and_not_for_guests(shared):
    assert shared.health("/livez", "POST")[0] == 405
    assert shared.health(guest.META_DATA)[0] == 404
    assert shared.boot().fetch("/livez").status == 404


def test_slow_nova_gets_503_within_10_seconds_by_default(site, background):
    site.start()
    slow, other = site.boot(), site.boot()
    with site.nova.holding(slow.instance) as held:
        answer = background.submit(slow.fetch)
        wait.until(lambda: held.waiting, what="the request to reach Nova")
        other.assert_served()
        assert not answer.done()
        assert_503_at_deadline(answer.result(), deadline=8)


def test_a_raised_deadline_delivers_a_slow_answer(site):
    agent = site.start(metadata_request_deadline=60, child_timeout=5)
    vm, worker = site.boot(), agent.child(WORKER)
    # Longer than the default deadline and than child_timeout.
    site.nova.faults[vm.instance.id] = lambda _: time.sleep(10)
    assert owner(vm.fetch()) == vm.instance.id
    assert len(site.nova.requests_of(vm.instance)) == 1
    assert agent.children(WORKER) == [worker]


def test_no_request_fails_during_a_reload_a_recycle_and_a_nova_outage(site):
    # A busy machine can stretch the outage of 3 s past the default deadline.
    agent = site.start(metadata_workers=2, metadata_request_deadline=25)
    vm = site.boot()

    def replace_workers(how):
        old = set(agent.children(WORKER))
        how(old)
        wait.until(lambda: len(set(agent.children(WORKER)) - old) == 2, what="two new workers")
        wait.until(lambda: not old & set(agent.children()), what="the old workers to end")

    def serve_some():
        count = len(load.outcomes)
        wait.until(lambda: len(load.outcomes) > count + 20, what="more answers")

    with guest.Load(lambda: vm.fetch("/openstack")) as load:
        serve_some()
        replace_workers(lambda _: agent.signal(signal.SIGHUP))
        serve_some()
        replace_workers(lambda old: [os.kill(worker.pid, signal.SIGTERM) for worker in old])
        serve_some()
        with site.nova.outage():
            time.sleep(3)
        serve_some()
    assert [answer for answer in load.outcomes if answer.status != 200] == []
    assert max(answer.seconds for answer in load.outcomes) > 2, "a request spanned the outage"
