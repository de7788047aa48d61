"""Requests take no thread, and large documents are passed on while they arrive from Nova."""

import contextlib
import http.client
import random
import threading

import pytest

from tests.support import guest, wait
from tests.support.agent import WORKER
from tests.support.fake_nova import raw_reply

OPTIONS = {"metadata_request_deadline": 60}
DOCUMENT = random.Random(1).randbytes(2**20)
HALF = len(DOCUMENT) // 2


@contextlib.contextmanager
def pausing(nova, vm, first, rest):
    """Nova's next reply stops after `first`. At the block's end, `rest` follows, and a close."""
    resume = threading.Event()

    def reply(request):
        del nova.faults[vm.instance.id]
        peer = next(peer for peer, seen in list(nova.seen) if seen is request)
        for connection in list(nova.connections):
            with contextlib.suppress(OSError):  # Another connection may have just closed.
                if connection.getpeername() == peer:
                    connection.sendall(first)
        resume.wait(60)
        return rest

    nova.faults[vm.instance.id] = reply
    try:
        yield
    finally:
        resume.set()


@contextlib.contextmanager
def reading(site, vm):
    with guest.connect(site.socket) as connection:
        connection.sendall(vm.request())
        with http.client.HTTPResponse(connection) as reply:
            reply.begin()
            yield reply


def lines_of(site, vm):
    return [line for line in site.log().splitlines() if vm.instance.id in line]


def test_waiting_requests_take_no_threads(shared):
    vms, worker = [shared.boot() for _ in range(60)], shared.agent.child(WORKER)
    vms[0].assert_served()
    with contextlib.ExitStack() as stack:
        with contextlib.ExitStack() as holds:
            held = [holds.enter_context(shared.nova.holding(vm.instance)) for vm in vms]
            connections = [stack.enter_context(guest.connect(shared.socket)) for _ in vms]
            for vm, connection in zip(vms, connections, strict=True):
                connection.sendall(vm.request())
            wait.until(lambda: all(each.waiting for each in held), what="all to reach Nova")
            wait.until(lambda: worker.num_threads() < 20, 10, "far fewer threads than requests")
        for vm, connection in zip(vms, connections, strict=True):
            assert vm.instance.id.encode() in guest.read(connection).body


def test_a_guest_gets_the_start_of_a_large_document_before_nova_has_sent_its_end(shared):
    vm, whole = shared.boot(), raw_reply(200, DOCUMENT)
    with contextlib.ExitStack() as stack:
        with pausing(shared.nova, vm, whole[:-HALF], whole[-HALF:]):
            reply = stack.enter_context(reading(shared, vm))
            assert reply.read(HALF) == DOCUMENT[:HALF]
            assert not lines_of(shared, vm)
        assert reply.read() == DOCUMENT[HALF:]
    (line,) = wait.until(lambda: lines_of(shared, vm))
    assert f"status=200 bytes={len(DOCUMENT)}" in line


def test_a_document_that_nova_cuts_short_never_looks_complete(shared):
    vm = shared.boot()
    with contextlib.ExitStack() as stack:
        with pausing(shared.nova, vm, raw_reply(200, DOCUMENT)[:-1], b""):
            reply = stack.enter_context(reading(shared, vm))
        with pytest.raises(http.client.IncompleteRead):
            reply.read()
    (line,) = wait.until(lambda: lines_of(shared, vm))
    assert "status=502" in line
    assert "failed within the document" in line
    vm.assert_served()


def test_a_document_of_unknown_length_that_nova_cuts_short_is_fetched_again(shared):
    vm = shared.boot()
    head = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
    replies = iter([b"%s%x\r\n%s\r\n" % (head, len(DOCUMENT), DOCUMENT)])
    shared.nova.faults[vm.instance.id] = lambda _: next(replies, None)
    vm.assert_served()


def test_a_guest_that_leaves_within_a_document_gives_no_other_guest_its_bytes(shared):
    vm, other, whole = shared.boot(), shared.boot(), raw_reply(200, DOCUMENT)
    with pausing(shared.nova, vm, whole[:-HALF], whole[-HALF:]):
        with reading(shared, vm) as reply:
            assert reply.read(10) == DOCUMENT[:10]
        for _ in range(5):
            other.assert_served()
    wait.until(lambda: lines_of(shared, vm), what="the abandoned request to end")
    other.assert_served()
