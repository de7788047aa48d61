"""The master: what it is, what it keeps running and how it ends."""

import itertools
import json
import signal
import socket
import time

import psutil
import pytest

from tests.support import guest, wait
from tests.support.agent import HEALTH, LOG_WRITER, MASTER, REPORTER, WORKER, running, title
from tests.support.deployment import assert_try_again, owner
from tests.support.privileges import assert_unprivileged, kernel_status

ROLES = [WORKER, HEALTH, LOG_WRITER, REPORTER]
OPTIONS = {"child_timeout": 5}


def assert_whole(site):
    site.boot().assert_served()
    site.heartbeats(1)
    wait.until(lambda: site.health("/readyz")[0] == 200, what="/readyz to pass")
    assert [len(site.agent.children(role)) for role in ROLES] == [1] * len(ROLES)


def test_the_master_only_manages_children(shared):
    assert_whole(shared)
    master = shared.agent.master
    assert title(master).startswith(MASTER)
    assert master.num_threads() == 1
    assert {tcp.status for tcp in master.net_connections("tcp")} == {psutil.CONN_LISTEN}


def test_each_child_holds_only_its_own_listener(shared):
    assert_whole(shared)
    agent = shared.agent

    def holders(kind, wanted):
        return [c for c in agent.children() if any(map(wanted, c.net_connections(kind)))]

    assert holders("unix", lambda s: s.laddr == str(shared.socket)) == agent.children(WORKER)
    assert holders("tcp", lambda s: s.status == psutil.CONN_LISTEN) == agent.children(HEALTH)


def test_workers_of_a_root_master_have_no_capabilities(shared):
    assert int(kernel_status(shared.agent.master)["CapEff"][0], 16), "run the tests as root"
    assert_whole(shared)
    assert_unprivileged(shared.agent.child(WORKER))


@pytest.mark.parametrize("role", ROLES)
def test_a_dead_child_is_replaced(shared, role):
    victim = shared.agent.child(role)
    victim.kill()
    shared.agent.child(role, other_than=[victim])
    assert_whole(shared)
    assert shared.agent.master.num_threads() == 1


def test_frozen_children_are_replaced(shared):
    victims = [shared.agent.child(role) for role in ROLES]
    for victim in victims:
        victim.suspend()
    for role in ROLES:
        shared.agent.child(role, other_than=victims)
    assert not any(map(running, victims))
    assert_whole(shared)


def test_children_that_keep_dying_are_replaced_with_back_off(site):
    agent = site.start()
    victims, births = [], []
    for _ in range(7):
        victims.append(agent.child(WORKER, other_than=victims))
        births.append(time.monotonic())
        victims[-1].kill()
    delays = [later - earlier for earlier, later in itertools.pairwise(births)]
    assert min(delays[-2:]) > 0.3, delays
    agent.child(WORKER, other_than=victims)
    assert_whole(site)


def test_a_removed_socket_is_made_again(shared):
    old = shared.agent.child(WORKER)
    shared.socket.unlink()
    wait.until(lambda: not running(old), what="the worker on the old socket to end")
    assert_whole(shared)


def test_agent_starts_while_the_broker_is_down(site):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"rabbit://user:broker-password@127.0.0.1:{closed.getsockname()[1]}/"
        agent = site.start(transport_url=url, metadata_request_deadline=2, debug=True)
        children = [agent.child(role) for role in ROLES]
        answer = site.boot().fetch()
        assert_try_again(answer)
        assert answer.seconds < 3.5
        assert guest.fetch(site.socket, "10.0.0.5", "/", router="pod-probe").status == 404
        status, body = site.health("/readyz")
        assert (status, list(json.loads(body)["failing"])) == (503, ["broker"])
        assert all(map(running, children))
        assert agent.stop(timeout=10) == 0
    assert agent.session() == []
    assert "broker-password" not in agent.output + body.decode()


def test_sigterm_drains_requests_in_flight(site, background):
    agent = site.start()
    vm = site.boot()
    with site.nova.holding(vm.instance) as held:
        answer = background.submit(vm.fetch)
        wait.until(lambda: held.waiting, what="the request to reach Nova")
        agent.signal(signal.SIGTERM)
        time.sleep(1)
        assert not answer.done()
    assert owner(answer.result()) == vm.instance.id
    assert agent.popen.wait(9) == 0
    assert agent.session() == []


def test_sigterm_ends_everything_within_10_seconds(site, background):
    agent = site.start(metadata_request_deadline=60, child_timeout=60)
    vm = site.boot()
    with site.nova.holding(vm.instance) as held, guest.connect(site.socket):
        background.submit(vm.fetch)
        wait.until(lambda: held.waiting, what="the request to reach Nova")
        for role in REPORTER, LOG_WRITER:
            agent.child(role).suspend()
        assert agent.stop(timeout=10) == 0
        assert agent.session() == []


def test_no_child_outlives_a_killed_master_and_a_new_one_takes_over(site):
    agent = site.start(metadata_workers=2, child_timeout=60)
    site.heartbeats(1)
    agent.child(WORKER).suspend()
    agent.signal(signal.SIGKILL)
    wait.until(lambda: not agent.session(), 5, "the children to end")
    site.start()
    assert_whole(site)
