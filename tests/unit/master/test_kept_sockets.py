"""The sockets that the master keeps for a role's next worker, and stores with systemd."""

import contextlib
import os
import resource
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from metadata_proxy.master import kept_sockets
from metadata_proxy.runtime import handover
from tests.support import wait


@pytest.fixture
def stack():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(limits[1], 2**16), limits[1]))
    with contextlib.ExitStack() as stack:
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        yield stack


@pytest.fixture
def master(stack):
    return stack.enter_context(contextlib.closing(kept_sockets.KeptSockets()))


@pytest.fixture
def worker(master):
    """A worker's side in the master's own process, where `in_worker` would close the master's."""
    return handover.Handover(master._workers_end, master._state_file, bool)


def make(stack, count):
    return [stack.enter_context(socket.socket(socket.AF_UNIX)) for _ in range(count)]


def inodes(sockets):
    return {handover.inode(each.fileno()) for each in sockets}


def fetched(master, worker):
    with ThreadPoolExecutor(1) as pool:
        asking = pool.submit(worker.kept_sockets)
        wait.until(lambda: master.answer_workers() or asking.done(), what="the sockets")
    for each in asking.result().values():
        assert not each.get_inheritable()
        each.close()
    return set(asking.result())


def test_more_sockets_than_one_message_holds_are_kept_once_and_discarded(stack, master, worker):
    sockets = make(stack, 4 * handover.SOCKETS_AT_ONCE + 1)
    worker.keep(sockets)
    worker.keep(sockets[:3])
    assert fetched(master, worker) == inodes(sockets)
    worker.discard(sockets[5:])
    assert fetched(master, worker) == inodes(sockets[:5])


def test_a_worker_can_neither_exceed_the_limit_nor_upset_the_master(
    stack, master, worker, monkeypatch
):
    monkeypatch.setattr(kept_sockets, "MAX_SOCKETS", 3)
    worker.keep(sockets := make(stack, 5))
    for junk in b"", b"send", b"discard", b"discard 7", b"discard [[]]", b"discard " + b"[" * 9000:
        handover.send(master._workers_end, junk)
    assert fetched(master, worker) == inodes(sockets[:3])


@pytest.mark.parametrize("state", [b"", b"a table"])
def test_the_sockets_outlive_the_last_worker_only_with_its_state(stack, master, worker, state):
    worker.keep(sockets := make(stack, 2))
    if state:
        worker.leave_state(lambda: state)
    master.no_worker_left()
    assert fetched(master, worker) == (inodes(sockets) if state else set())

    stored = [os.dup(each) for each in reversed(master.for_next_master())]
    roles = kept_sockets.for_roles(["host"], {kept_sockets.store_name("host"): stored})
    next_master = stack.enter_context(contextlib.closing(roles["host"]))
    next_worker = handover.Handover(next_master._workers_end, next_master._state_file, bool)
    assert next_worker.request() == state
    assert fetched(next_master, next_worker) == (inodes(sockets) if state else set())
    next_worker.take()
    assert next_master.for_next_master() == []


def test_what_another_version_of_the_protocol_has_stored_is_closed(stack):
    ours, theirs = map(stack.enter_context, socket.socketpair())
    roles = kept_sockets.for_roles(["host"], {"handover-2-host": [theirs.detach()]})
    roles["host"].close()
    assert ours.recv(1) == b""
