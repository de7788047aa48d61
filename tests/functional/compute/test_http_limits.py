"""One guest's misuse of its metadata connections does not affect other guests."""

import contextlib
import fcntl
import random
import signal
import socket

import pytest

from metadata_proxy.protocols.metadata import access_log
from tests.support import guest, wait
from tests.support.agent import DHCP_WORKER, running
from tests.support.compute_host import METADATA_V6, SERVER_V4
from tests.support.deployment import USER_DATA, owner

MIB = 2**20
DOCUMENT = random.Random(1).randbytes(16 * MIB)


def boot_two(site):
    """Boot two guests on one network, so that only their ports tell them apart."""
    network = site.network("10.0.0.0/24", "2001:db8::/64")
    vms = [site.boot(network, f"10.0.0.{n}", f"2001:db8::{n}").configure() for n in (5, 6)]
    for vm in vms:
        wait.until(lambda vm=vm: vm.fetch().status == 200, what="metadata")
    return vms


def instance_of(site, vm):
    return site.nova.instances[vm.port["device_id"]]


def is_open(connection):
    connection.setblocking(False)
    try:
        connection.recv(1, socket.MSG_PEEK)
    except BlockingIOError:
        return True
    except ConnectionError:
        pass
    return False


def test_idle_connections_are_limited_per_guest_with_few_descriptors(site):
    agent = site.start(prefix=["prlimit", "--nofile=256:1024"])
    noisy, quiet = boot_two(site)
    worker, logged = agent.child(DHCP_WORKER), len(agent.output.splitlines())
    before = worker.num_fds()
    with contextlib.ExitStack() as stack:
        patient = stack.enter_context(quiet.connect(SERVER_V4, 80))
        silent = []
        for number in range(1200):
            if number % 100 == 0:
                assert owner(quiet.fetch()) == quiet.port["device_id"]
            server = [SERVER_V4, METADATA_V6][number % 2]
            silent.append(stack.enter_context(noisy.connect(server, 80)))
        wait.until(lambda: sum(map(is_open, silent)) == 128, what="all but its share to be closed")
        assert worker.num_fds() < before + 140
        assert owner(noisy.fetch()) == noisy.port["device_id"]
        patient.sendall(guest.request(None))
        assert owner(guest.read(patient)) == quiet.port["device_id"]
        assert quiet.resolve(SERVER_V4, "host-10-0-0-6") == ["10.0.0.6"]
    assert quiet.fetch("/last").status == 404
    wait.until(lambda: "GET /last" in agent.output, what="the quiet guest's line")
    assert len(agent.output.splitlines()) - logged < access_log.LINES_PER_GUEST + 150
    assert f'client={noisy.port["id"]} why="Too many connections' in agent.output
    assert agent.children(DHCP_WORKER) == [worker]


def test_replies_that_are_never_read_take_bounded_memory(site):
    agent = site.start(metadata_request_deadline=8)
    noisy, quiet = boot_two(site)
    instance_of(site, noisy).user_data = instance_of(site, quiet).user_data = DOCUMENT
    worker = agent.child(DHCP_WORKER)
    before = worker.memory_info().rss
    with contextlib.ExitStack() as stack:
        with guest.Load(lambda: worker.memory_info().rss, threads=1) as sizes:
            unread = []
            for number in range(60):
                server = [SERVER_V4, METADATA_V6][number % 2]
                unread.append(stack.enter_context(noisy.connect(server, 80)))
                unread[-1].sendall(guest.request(None, USER_DATA))
            assert quiet.fetch(USER_DATA).body == DOCUMENT
            statuses = [each.recv(12, socket.MSG_PEEK)[9:] for each in unread]
        assert max(sizes.outcomes) - before < 80 * MIB
        assert sorted(statuses) == [b"200"] * 2 + [b"503"] * 58
        # A guest that reads late still gets the whole reply.
        assert guest.read(unread[statuses.index(b"200")]).body == DOCUMENT
    wait.until(lambda: worker.memory_info().rss - before < 12 * MIB, what="the memory to return")
    assert noisy.fetch(USER_DATA).body == DOCUMENT


def hold_silent(site, vm, stack):
    for _ in range(3):
        stack.enter_context(vm.connect(SERVER_V4, 80))
    stack.enter_context(vm.connect(METADATA_V6, 80)).sendall(b"GET / HT")


def hold_unread(site, vm, stack):
    instance_of(site, vm).user_data = DOCUMENT
    connection = stack.enter_context(vm.connect(SERVER_V4, 80))
    connection.sendall(guest.request(None, USER_DATA))
    assert connection.recv(12) == b"HTTP/1.1 200"


@pytest.mark.parametrize(
    ("hold", "deadline"), [(hold_silent, 600), pytest.param(hold_unread, 3, marks=pytest.mark.long)]
)
def test_a_reload_neither_waits_for_a_slow_guest_nor_fails_another(site, hold, deadline):
    agent = site.start(metadata_request_deadline=deadline)
    slow, other = boot_two(site)
    old = agent.child(DHCP_WORKER)
    servers = random.Random(1)

    def fetch():
        return other.fetch(server=servers.choice([SERVER_V4, METADATA_V6]))

    with contextlib.ExitStack() as stack, guest.Load(fetch, threads=4, pause=0.03) as load:
        hold(site, slow, stack)
        agent.signal(signal.SIGHUP)
        # If the worker waited for it, either kind of connection would last 30 s.
        wait.until(lambda: not running(old), 20, "the old worker to end")
        count = len(load.outcomes)
        wait.until(lambda: len(load.outcomes) > count + 20, what="answers from its successor")
    assert {owner(answer) for answer in load.outcomes} == {other.port["device_id"]}


def test_guests_are_served_while_an_old_worker_finishes_a_slow_request(site, background):
    agent = site.start(metadata_request_deadline=60)
    slow, other = boot_two(site)
    old = agent.child(DHCP_WORKER)

    def is_leaving():
        states = {each["pid"]: each["state"] for each in site.ctl("status")["processes"]}
        return states[old.pid] == "leaving"

    with site.nova.holding(instance_of(site, slow)) as held:
        answer = background.submit(slow.fetch)
        wait.until(lambda: held.waiting, what="the request to reach Nova")
        agent.signal(signal.SIGHUP)
        wait.until(is_leaving)
        for _ in range(30):
            assert owner(other.fetch(timeout=10)) == other.port["device_id"]
        assert running(old)
    assert owner(answer.result()) == slow.port["device_id"]
    agent.child(DHCP_WORKER, other_than=[old])


def test_connection_made_while_no_worker_runs_waits_for_the_next_worker(site, background):
    agent = site.start()
    holder, other = boot_two(site)
    old, servers = agent.child(DHCP_WORKER), [SERVER_V4, METADATA_V6]
    with contextlib.ExitStack() as stack:
        # Unsent bytes keep the old worker's service namespace alive, without a listener.
        hold_unread(site, holder, stack)
        # The next worker cannot make its namespace while an earlier one seems to hold this lock.
        lock = stack.enter_context(open(site.folder / "metadata-proxy.dhcp" / "worker.lock"))
        agent.master.suspend()
        old.kill()
        fcntl.flock(lock, fcntl.LOCK_EX)
        agent.master.resume()
        agent.child(DHCP_WORKER, other_than=[old])
        for server in servers:
            with pytest.raises(TimeoutError):
                other.connect(server, 80, timeout=0.3)
        answers = [background.submit(other.fetch, server=server) for server in servers]
        lock.close()
        assert {owner(each.result()) for each in answers} == {other.port["device_id"]}
