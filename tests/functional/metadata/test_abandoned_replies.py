"""The HTTP server on loopback, when a client or an upstream gives up on a reply."""

import asyncio
import socket

import pytest
import webob

from metadata_proxy.http import connection, wsgi
from metadata_proxy.http.server import HttpListener, HttpServer
from metadata_proxy.http.streaming import StreamedBody
from tests.support import wait


def app(_, start):
    start("200 OK", [])
    return [bytes(2**15)]


def test_a_reset_after_the_clients_fin_frees_its_connection(monkeypatch):
    monkeypatch.setattr(connection, "STALL_SECONDS", 3600)

    def give_up(server, address):
        with socket.socket() as client:
            client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
            client.connect(address)
            client.sendall(b"GET / HTTP/1.0\r\n\r\n")
            client.shutdown(socket.SHUT_WR)
            assert client.recv(12) == b"HTTP/1.1 200"
            ((_, served),) = server.connections()
            wait.until(lambda: served._client_done, what="the server to read the FIN")
        wait.until(
            lambda: served.state is connection.ConnectionState.CLOSED, what="the server to close"
        )

    async def scenario():
        with socket.create_server(("127.0.0.1", 0)) as listener:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**17)
            server = HttpServer([HttpListener([listener], app, threads=1, deadline=60)])
            await server.open()
            await asyncio.to_thread(give_up, server, listener.getsockname())
            server.stop_accepting()

    asyncio.run(scenario())


def test_a_streamed_body_that_is_cut_short_resets_the_connection():
    async def half_a_body():
        (body := StreamedBody(2000)).write(bytes(1000))
        asyncio.get_running_loop().call_soon(body.ended.set_result, OSError("cut short"))
        return webob.Response(app_iter=body)

    def read_all(address):
        with socket.create_connection(address, 60) as client:
            client.sendall(b"GET / HTTP/1.0\r\n\r\n")
            while client.recv(2**16):
                pass

    def relaying(*_):
        return wsgi.Relay(half_a_body())

    async def scenario():
        with socket.create_server(("127.0.0.1", 0)) as listener:
            served = HttpListener([listener], relaying, 0, deadline=60, requests_at_once=4)
            await (server := HttpServer([served])).open()
            with pytest.raises(ConnectionResetError):
                await asyncio.to_thread(read_all, listener.getsockname())
            server.stop_accepting()

    asyncio.run(scenario())


@pytest.mark.parametrize("is_complete", [False, True])
def test_a_streamed_body_is_recorded_once_before_the_log_is_flushed(is_complete):
    events, bodies = [], []

    async def half_a_body():
        bodies.append(StreamedBody(2000))
        bodies[0].write(bytes(1000))
        return webob.Response(app_iter=bodies[0])

    async def scenario():
        with socket.create_server(("127.0.0.1", 0)) as listener:
            served = HttpListener(
                [listener],
                lambda *_: wsgi.Relay(half_a_body()),
                threads=0,
                deadline=60,
                requests_at_once=4,
                record=lambda _, answer: events.append(answer.status),
                on_close=lambda: events.append("flush"),
            )
            await (server := HttpServer([served])).open()
            with socket.create_connection(listener.getsockname(), 60) as client:
                client.sendall(b"GET / HTTP/1.0\r\n\r\n")
                assert await asyncio.to_thread(client.recv, 12) == b"HTTP/1.1 200"
                if is_complete:
                    bodies[0].write(bytes(1000))
                    bodies[0].ended.set_result(None)
                server.stop_accepting()
                for _, each in server.connections():
                    each.close()
                server.close()

    asyncio.run(scenario())
    assert events == [200 if is_complete else 502, "flush"]
