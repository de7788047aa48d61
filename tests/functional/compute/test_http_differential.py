"""Every unusual request that haproxy accepts reaches Nova, in host mode and behind haproxy."""

import contextlib
import http.client
import socket
from types import SimpleNamespace
from unittest import mock

import pytest

from tests.functional.compute import stock_haproxy
from tests.lab import install
from tests.support import fake_nova, guest, wait
from tests.support.compute_host import SERVER_V4
from tests.support.deployment import USER_DATA, owner

OPTIONS = {"metadata_request_deadline": 5}

GET, POST = b"GET /openstack HTTP/1.1\r\n", b"POST /openstack HTTP/1.1\r\n"
CHUNKED = POST + b"Transfer-Encoding: chunked\r\n\r\n"


def line(text):
    return text + b"\r\nHost: h\r\n\r\n"


def headers(*lines, start=GET, body=b""):
    return start + b"\r\n".join([*lines, b"", body])


def post(*lines, body=b"hi"):
    return headers(*lines, start=POST, body=body)


PASSED = {
    "bare line feeds": b"GET /openstack HTTP/1.0\n\n",
    "mixed line ends": b"GET /openstack HTTP/1.1\r\nA: b\nC: d\r\n\n",
    "empty lines first": b"\r\n\n" + GET + b"\r\n",
    "no host": GET + b"\r\n",
    "several spaces": line(b"GET  /openstack   HTTP/1.1"),
    "tabs": line(b"GET\t/openstack\tHTTP/1.1"),
    "version 0.9": line(b"GET /openstack HTTP/0.9"),
    "version 1.2": line(b"GET /openstack HTTP/1.2"),
    "version 2.0": line(b"GET /openstack HTTP/2.0"),
    "method in lower case": line(b"get /openstack HTTP/1.1"),
    "unknown method": line(b"FETCH /openstack HTTP/1.1"),
    "OPTIONS": line(b"OPTIONS /openstack HTTP/1.1"),
    "absolute target": line(b"GET http://h/openstack HTTP/1.1"),
    "absolute target without a path": line(b"GET http://h HTTP/1.1"),
    "another scheme": line(b"GET ftp://h/openstack HTTP/1.1"),
    "user and port": line(b"GET http://u:p@h:80/openstack HTTP/1.1"),
    "unescaped marks": line(b'GET /a"<>\\^`{|}?[] HTTP/1.1'),
    "bad escape": line(b"GET /%zz% HTTP/1.1"),
    "dots and slashes": line(b"GET /openstack//./../a/? HTTP/1.1"),
    "long target": line(b"GET /" + b"a" * 15_000 + b" HTTP/1.1"),
    "folded header": headers(b"A: b", b" c", b"\td"),
    "empty header": headers(b"A:"),
    "control characters": headers(b"A: \x01\x1b\x7f\xff"),
    "underscore": headers(b"X_Forwarded_For: 10.0.0.6"),
    "another's identity": headers(b"X-Forwarded-For: 10.0.0.6", b"X-Neutron-Router-ID: r"),
    "identity named as hop-by-hop": headers(b"Connection: x-forwarded-for"),
    "two hosts": headers(b"Host: h", b"Host: h"),
    "100 headers": headers(*[b"A: b"] * 100),
    "unknown expectation": headers(b"Expect: more"),
    "upgrade": headers(b"Connection: upgrade", b"Upgrade: h2c"),
    "upgrade with a body": post(b"Connection: upgrade", b"Upgrade: h2c", b"Content-Length: 2"),
    "bytes after the request": headers(b"Connection: close", body=b"\r\nmore"),
    "no length": b"POST /openstack HTTP/1.0\r\n\r\n",
    "padded length": post(b"Content-Length:\t002 "),
    "length twice": post(b"Content-Length: 2", b"Content-Length: 2"),
    "list of lengths": post(b"Content-Length: 2, 2"),
    "continue": post(b"Expect: 100-continue", b"Content-Length: 2"),
    "length and chunks": post(
        b"Content-Length: 9", b"Transfer-Encoding: Chunked", body=b"2\r\nhi\r\n0\r\n\r\n"
    ),
    "chunks in 1.0": CHUNKED.replace(b"1.1", b"1.0") + b"2\r\nhi\r\n0\r\n\r\n",
    "chunks with line feeds": CHUNKED + b"2\nhi\n0\n\n",
    "chunk extensions": CHUNKED + b"01 \r\nh\r\n1 ;a=b c\r\ni\r\n00\r\n\r\n",
    "trailer": CHUNKED + b"2\r\nhi\r\n0\r\nX-Forwarded-For: 10.0.0.6\n\n",
    "a password byte by byte": CHUNKED + b"1\r\nx\r\n" * 1020 + b"0\r\n\r\n",
}
REFUSED = {
    "no version": b"GET /openstack\r\n",
    "version in lower case": line(b"GET /openstack http/1.1"),
    "another protocol": line(b"GET /openstack RTSP/1.0"),
    "relative target": line(b"GET openstack HTTP/1.1"),
    "space in the target": line(b"GET /a b HTTP/1.1"),
    "raw UTF-8": line("GET /é HTTP/1.1".encode()),
    "CONNECT": line(b"CONNECT /openstack HTTP/1.1"),
    "space before a colon": headers(b"A : b"),
    "no colon": headers(b"A"),
    "no name": headers(b": b"),
    "bare carriage return": headers(b"A: b\rc"),
    "signed length": post(b"Content-Length: +2"),
    "lengths that differ": post(b"Content-Length: 2", b"Content-Length: 1"),
    "unknown coding": post(b"Transfer-Encoding: identity"),
    "bad chunk": CHUNKED + b"0x2\r\nhi\r\n0\r\n\r\n",
}
# Requests that haproxy accepts and the agent refuses. docs/metadata.md gives the reasons.
KEPT = {
    "asterisk": (line(b"OPTIONS * HTTP/1.1"), 400),
    "path not UTF-8": (line(b"GET /%ff HTTP/1.1"), 400),
    "NUL in a header": (headers(b"A: b\0c"), 400),
    "large body": (post(b"Content-Length: 65537", body=b"x" * 65537), 413),
}


@pytest.fixture(scope="module")
def ways(running):
    """Yield a guest, and the addresses of the reference haproxy and of both paths to the agent."""
    install.apt("haproxy")
    network = running.network("10.0.0.0/24")
    running.port(network, "10.0.0.6")
    vm = running.boot(network, "10.0.0.5").configure()
    wait.until(lambda: vm.fetch().status == 200, what="metadata")
    with contextlib.ExitStack() as stack:
        any_method = dict.fromkeys(["do_FETCH", "do_OPTIONS"], fake_nova.Handler.serve)
        stack.enter_context(mock.patch.multiple(fake_nova.Handler, create=True, **any_method))
        recorder = stack.enter_context(stock_haproxy.RecordingServer(running.folder / "recorder"))
        reference, behind = (
            stack.enter_context(stock_haproxy.running(vm, port, backend, running.folder))
            for port, backend in [(81, recorder.server_address), (82, running.socket)]
        )
        yield SimpleNamespace(
            vm=vm,
            instance=running.nova.instances[vm.port["device_id"]],
            recorder=recorder,
            reference=reference,
            ours={"behind haproxy": behind, "host mode": (SERVER_V4, 80)},
        )


def send(ways, address, data):
    with ways.vm.connect(*address) as connection:
        connection.sendall(data)
        return guest.read(connection).status


@pytest.mark.parametrize("data", PASSED.values(), ids=PASSED)
def test_nova_gets_what_haproxy_passes_on(running, ways, data):
    assert send(ways, ways.reference, data) == 200
    for way, address in ways.ours.items():
        before = len(running.nova.requests_of(ways.instance))
        assert send(ways, address, data) in (200, 404), way
        seen = running.nova.requests_of(ways.instance)[before:]
        assert [(each.method, each.target, each.body) for each in seen] == ways.recorder.seen[-1:]


@pytest.mark.parametrize("data", REFUSED.values(), ids=REFUSED)
def test_what_haproxy_refuses_is_refused(ways, data):
    assert send(ways, ways.reference, data) == send(ways, ways.ours["host mode"], data) == 400


@pytest.mark.parametrize(("data", "status"), KEPT.values(), ids=KEPT)
def test_listed_requests_are_refused_although_haproxy_accepts_them(ways, data, status):
    assert send(ways, ways.reference, data) == 200
    assert send(ways, ways.ours["host mode"], data) == status


@pytest.mark.parametrize("way", ["behind haproxy", "host mode"])
def test_half_close_stray_line_end_and_keep_alive_are_served(ways, way):
    address = ways.ours[way]
    ways.instance.user_data = bytes(range(256)) * 8192
    request = guest.request(None, USER_DATA)
    # If the whole reply fitted in its socket, haproxy could close before the stray line end came.
    ways.vm.run("sysctl", "net.ipv4.tcp_wmem=4096 16384 65536")

    with ways.vm.connect(*address) as connection:  # As netcat does.
        connection.sendall(request)
        connection.shutdown(socket.SHUT_WR)
        assert guest.read(connection).body == ways.instance.user_data

    with ways.vm.connect(*address) as connection:  # Send a stray line end mid-reply.
        connection.sendall(request)
        connection.recv(1, socket.MSG_PEEK)
        connection.sendall(b"\r\n")
        assert guest.read(connection).body == ways.instance.user_data

    with ways.vm.inside(), contextlib.closing(http.client.HTTPConnection(*address)) as kept_alive:
        for _ in range(3):
            kept_alive.request("GET", "/openstack")
            assert kept_alive.getresponse().read().endswith(b"latest")


def test_a_connection_may_be_opened_long_before_its_request(ways):
    with contextlib.ExitStack() as stack:
        early = [stack.enter_context(ways.vm.connect(*each)) for each in ways.ours.values()]
        # The 408 for an unfinished request shows that a whole deadline has passed.
        assert send(ways, ways.ours["host mode"], post(b"Content-Length: 3")) == 408
        for connection in early:
            connection.sendall(guest.request(None))
            assert owner(guest.read(connection)) == ways.instance.id
