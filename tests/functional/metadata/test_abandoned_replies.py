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
