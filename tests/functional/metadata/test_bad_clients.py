"""Malformed, oversized, slow and noisy clients."""

import contextlib
import socket

import pytest

from tests.support import guest, wait
from tests.support.deployment import PASSWORD, new_id

DEADLINE = 8
OPTIONS = {"metadata_request_deadline": DEADLINE, "metadata_threads": 16}
NETWORK = new_id()


def request(address="10.0.0.5", path=PASSWORD, **parts):
    return guest.request(address, path, **{"network": NETWORK} | parts)


def post(*headers, body=None):
    return request(method="POST", headers=headers, body=body)


CHUNKED = ("Transfer-Encoding", "chunked")
REFUSED = {
    "not HTTP": (b"\x16\x03\x01\xff\r\n\r\n", 400),
    "no id": (request(network=None), 400),
    "no address": (request(None), 400),
    "bad address": (request("10.0.0.256"), 400),
    "space in path": (request(path="/a b"), 400),
    "path not UTF-8": (request(path="/%ff"), 400),
    "NUL in header": (request(headers=[("A", "b\0c")]), 400),
    "space before colon": (request(headers=[("X-Forwarded-For ", "10.0.0.6")]), 400),
    "negative length": (post(("Content-Length", "-1")), 400),
    "two lengths": (post(("Content-Length", "1"), body=b"ab"), 400),
    "unknown coding": (post(("Transfer-Encoding", "gzip"), body=b"0\r\n\r\n"), 400),
    "bad chunk": (post(CHUNKED) + b"xyz\r\n", 400),
    "long header": (request(headers=[("A", "b" * 17_000)]), 431),
    "endless head": (b"GET / HTTP/1.1\r\nA: " + b"b" * 17_000, 431),
    "many headers": (request(headers=[(f"A{n}", "b") for n in range(125)]), 431),
    "announced big body": (post(("Content-Length", 2**16 + 1)), 413),
    "big body": (post(body=b"x" * (2**16 + 1)), 413),
    "big chunked body": (post(CHUNKED) + (b"1000\r\n" + b"x" * 4096 + b"\r\n") * 17, 413),
}


@pytest.mark.parametrize(("data", "status"), REFUSED.values(), ids=REFUSED)
def test_malformed_request_is_refused_before_any_lookup(shared, data, status):
    with guest.connect(shared.socket) as connection:
        with contextlib.suppress(BrokenPipeError):
            connection.sendall(data)
        assert guest.read(connection).status == status
    assert not shared.neutron.lookups_of(NETWORK)
    assert "Traceback" not in shared.log()


def test_requests_just_inside_the_limits_are_served(shared):
    vm = shared.boot()
    assert vm.fetch(headers=[("A", "b" * 16_000)]).status == 200
    assert vm.fetch(headers=[(f"A{n}", "b") for n in range(124)]).status == 200
    assert vm.fetch(method="POST", body=b"x" * 2**16).status == 200


def test_a_request_cut_short_is_never_served(shared):
    vm = shared.boot()
    for data in vm.request()[:-2], vm.request(PASSWORD, method="POST", body=b"sealed")[:-1]:
        with guest.connect(shared.socket) as connection:
            connection.sendall(data)
            connection.shutdown(socket.SHUT_WR)
            assert connection.recv(12) in (b"", b"HTTP/1.1 400")
    assert not shared.neutron.lookups_of(vm.network)


def test_a_connection_carries_one_request(shared):
    vm, other = shared.boot(), shared.boot()
    first = vm.request().replace(b"connection: close", b"connection: keep-alive")
    with guest.connect(shared.socket) as connection:
        connection.sendall(first + other.request())
        assert connection.makefile("rb").read().count(b"HTTP/1.1 ") == 1
    assert not shared.neutron.lookups_of(other.network)


def test_silent_and_dripping_clients_do_not_delay_a_healthy_one(shared):
    vm = shared.boot()
    with contextlib.ExitStack() as stack:
        slow = [stack.enter_context(guest.connect(shared.socket)) for _ in range(450)]
        heads, bodies = slow[150:300], slow[300:]
        for connection in heads:
            connection.sendall(b"GET / HTTP/1.1\r\nA: ")
        for number, connection in enumerate(bodies):  # From two guests, each within its limit.
            length = [("Content-Length", 1000)]
            connection.sendall(request(f"10.0.0.{5 + number % 2}", method="POST", headers=length))
        for _ in range(5):
            for connection in heads + bodies:
                connection.sendall(b"x")
            answer = vm.fetch()
            assert answer.status == 200
            assert answer.seconds < DEADLINE / 2

        def drip():
            for connection in heads + bodies:
                with contextlib.suppress(ConnectionError):
                    connection.sendall(b"x")

        # Dripping does not extend the deadline.
        with guest.Load(drip, threads=1, pause=0.2):
            for connection in slow:
                connection.settimeout(DEADLINE + 3)
                assert connection.recv(12) == b"HTTP/1.1 408"


def test_clients_that_never_read_or_close_do_not_delay_a_healthy_one(shared):
    idlers = [shared.boot(user_data=b"x" * 48_000) for _ in range(40)]
    with contextlib.ExitStack() as stack:
        for vm in idlers:
            connection = stack.enter_context(guest.connect(shared.socket))
            connection.sendall(vm.request("/openstack/latest/user_data"))
        answer = shared.boot().fetch()
    assert answer.status == 200
    assert answer.seconds < DEADLINE / 2


def test_a_noisy_guest_cannot_keep_another_waiting(shared, background):
    noisy = shared.boot()
    quiet = shared.boot("10.0.0.6", noisy.network)
    with shared.nova.holding(noisy.instance) as held:
        flood = [background.submit(noisy.fetch) for _ in range(40)]
        wait.until(lambda: len(held.waiting) >= 8, what="the noisy guest's share of requests")
        quiet.assert_served()
        assert shared.health("/livez")[0] == 200
        assert len(held.waiting) == 8
    assert [each.result().status for each in flood] == [200] * 40


def test_a_boot_of_28_requests_is_not_rate_limited(shared):
    vm = shared.boot()
    assert [vm.fetch().status for _ in range(28)] == [200] * 28
