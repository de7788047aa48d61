"""Sockets that other threads add and remove while a loop reads them."""

import asyncio
import queue
import socket
import threading

import pytest

from metadata_proxy.runtime import socket_set
from tests.functional.compute.dns_peers import in_thread


@pytest.fixture
def reading():
    """A set that a loop reads, a socket in it with its peer, the loop, and what it has read."""

    def listen(sock, tag):
        asyncio.get_running_loop().add_reader(sock.fileno(), lambda: read.put((tag, sock.recv(9))))

    async def serve():
        sockets.attach(listen)
        await asyncio.Event().wait()

    sockets, read, (ours, peer) = socket_set.SocketSet(), queue.Queue(), socket.socketpair()
    with ours, peer, in_thread(serve()) as loop:
        sockets.add(ours, "tag")
        peer.send(b"first")
        assert read.get(timeout=30) == ("tag", b"first")
        yield sockets, ours, peer, loop


def test_a_removed_socket_is_no_longer_read(reading):
    sockets, ours, peer, loop = reading
    assert sockets.remove(ours)
    peer.send(b"second")
    asyncio.run_coroutine_threadsafe(asyncio.sleep(0.001), loop).result(30)
    assert ours.recv(9, socket.MSG_DONTWAIT) == b"second"


def test_a_socket_may_not_be_closed_under_a_stuck_loop(reading, monkeypatch):
    sockets, ours, _, loop = reading
    monkeypatch.setattr(socket_set, "_REMOVE_SECONDS", 0.01)
    loop.call_soon_threadsafe((resumed := threading.Event()).wait, 30)
    assert not sockets.remove(ours)
    resumed.set()
