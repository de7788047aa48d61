"""A request's bodies are freed when it ends, and do not wait for the cycle collector."""

import gc
import socket
import sys
import time
import weakref

import pytest

from metadata_proxy.http import client
from metadata_proxy.http.parsing import RequestParser


@pytest.fixture(autouse=True)
def no_collector():
    gc.disable()
    yield
    gc.enable()


def test_request_body_is_freed_without_garbage_collection():
    parser = RequestParser()
    assert parser.feed(b"POST / HTTP/1.1\r\nContent-Length: 2\r\n\r\nhi").body == b"hi"
    left = weakref.ref(parser)
    del parser
    assert left() is None


def test_reply_body_is_freed_without_garbage_collection():
    ours, theirs = socket.socketpair()
    theirs.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 50000\r\n\r\n" + bytes(50_000))
    with ours, theirs:
        reply = client.exchange(ours, b"GET / HTTP/1.1\r\n\r\n", time.monotonic() + 30)
    body, unshared = reply.body, bytes(50_000)
    del reply
    assert body == unshared
    assert sys.getrefcount(body) == sys.getrefcount(unshared)
