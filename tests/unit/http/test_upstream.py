"""A connection to an upstream server is reused only after a reply that was read completely."""

import asyncio
import socket
import time

import pytest

from metadata_proxy.http import client
from metadata_proxy.http.upstream import ConnectionPool, UpstreamConnection

REQUEST = b"GET / HTTP/1.1\r\n\r\n"


def reply(body):
    return b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)


class Link:
    """A connection, and the server's end of it."""

    def __init__(self):
        self.ours, self.server = socket.socketpair()
        self.ours.setblocking(False)
        self.pool = ConnectionPool()
        self.connection = UpstreamConnection(self.ours, self.pool, reuse=True)

    def ask(self, seconds=60, reserve=None):
        exchange = self.connection.exchange(REQUEST, time.monotonic() + seconds, reserve, True)
        return asyncio.create_task(exchange)

    async def answer(self, data, **options):
        task = self.ask(**options)
        await asyncio.sleep(0)
        self.server.sendall(data)
        return await task

    async def assert_closes(self):
        async with asyncio.timeout(60):
            while self.ours.fileno() >= 0:
                await asyncio.sleep(0)
        assert self.pool.take() is None


def on_a_link(scenario):
    async def run():
        link = Link()
        with link.ours, link.server:
            await scenario(link)

    def test():
        asyncio.run(run())

    return test


@on_a_link
async def test_a_complete_reply_leaves_the_connection_for_the_next_request(link):
    for body in b"first", b"second":
        assert (await link.answer(reply(body))).body == body
        assert link.pool.take() is link.connection


@on_a_link
async def test_bytes_that_arrive_while_idle_close_it(link):
    await link.answer(reply(b"first"))
    link.server.sendall(reply(b"unasked"))
    await link.assert_closes()


@on_a_link
async def test_bytes_that_the_loop_has_not_noticed_yet_close_it(link):
    await link.answer(reply(b"first"))
    link.server.sendall(reply(b"unasked"))
    assert link.pool.take() is None
    assert link.ours.fileno() < 0


@on_a_link
async def test_bytes_after_the_reply_close_it(link):
    with pytest.raises(client.BadReply):
        await link.answer(reply(b"first") + b"HTTP/1.1 2")
    await link.assert_closes()


@on_a_link
async def test_a_timeout_closes_it(link):
    with pytest.raises(TimeoutError):
        await link.answer(reply(b"first")[:-1], seconds=0.01)
    await link.assert_closes()


@on_a_link
async def test_a_declined_reply_closes_it(link):
    with pytest.raises(client.NoReplyMemory):
        await link.answer(reply(bytes(100_000))[:1000], reserve=lambda size: False)
    await link.assert_closes()


@on_a_link
async def test_a_cancelled_request_closes_it(link):
    task = link.ask()
    await asyncio.sleep(0)
    task.cancel()
    await link.assert_closes()


@on_a_link
async def test_a_streamed_reply_keeps_it_until_the_last_byte(link):
    stream = (await link.answer(reply(b"x" * 100_000)[:-1])).stream
    assert link.pool.take() is None
    link.server.sendall(b"y")
    assert await stream.ended is None
    assert stream.arrived() == b"x" * 99_999 + b"y"
    assert link.pool.take() is link.connection


@on_a_link
async def test_an_abandoned_stream_closes_it(link):
    (await link.answer(reply(bytes(100_000))[:-2])).stream.ended.cancel()
    link.server.sendall(b"y")
    await link.assert_closes()
