"""The HTTP server on loopback, when a client gives up on its reply."""

import asyncio
import socket

from metadata_proxy.http import connection
from metadata_proxy.http.server import HttpListener, HttpServer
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
