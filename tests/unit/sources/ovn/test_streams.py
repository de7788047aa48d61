"""The changes to the `ovs` library's streams."""

import errno
import json
import select
import socket
import ssl
from unittest import mock

import trustme
from ovs import jsonrpc, stream

from metadata_proxy.sources.ovn import streams
from metadata_proxy.sources.ovn.endpoints import TlsFiles


def test_a_message_may_arrive_in_pieces_that_split_its_characters():
    streams.set_up(None)
    name = "\u2603\U0001f600"
    message = json.dumps({"id": 1, "result": [name], "error": None}, ensure_ascii=False).encode()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        _, opened = stream.Stream.open(f"tcp:127.0.0.1:{listener.getsockname()[1]}")
        client, results = jsonrpc.Connection(opened), []
        with listener.accept()[0] as server:
            for byte in message:
                server.sendall(bytes([byte]))
                select.select([opened.socket], [], [], 30)
                results.append(client.recv())
        client.close()
    assert {error for error, _ in results[:-1]} == {errno.EAGAIN}
    assert results[-1][1].result == [name]


def test_a_slow_tls_handshake_is_awaited_without_spinning(tmp_path):
    authority, own, ca = trustme.CA(), tmp_path / "own.pem", tmp_path / "ca.pem"
    authority.issue_cert("a.test").private_key_and_cert_chain_pem.write_to_path(own)
    authority.cert_pem.write_to_path(ca)
    streams.set_up(TlsFiles(str(own), str(own), str(ca)))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        remote = f"ssl:127.0.0.1:{listener.getsockname()[1]}"
        error, opened = stream.Stream.open_block(stream.Stream.open(remote), 5000)
        assert (error, type(opened.socket)) == (0, ssl.SSLSocket)
        assert opened.send("{}") == -errno.EAGAIN
        opened.send_wait(waiting := mock.Mock())
        waiting.fd_wait.assert_called_once_with(opened.socket, select.POLLIN)
        opened.close()
        own.unlink()
        assert stream.Stream.open(remote) == (errno.EHOSTUNREACH, None)
