"""A guest within its DNS limits is served in full, and one past them does not affect others."""

import contextlib
import logging
import socket
import threading
import time
from unittest import mock

import pytest

from metadata_proxy.model.guest_status import GuestStatus
from metadata_proxy.monitoring import activity, metrics
from metadata_proxy.protocols.dns import forwarder_pool, limits, tcp_server, udp_server, zones
from tests.functional.compute.dns_peers import (
    OUTSIDE,
    Host,
    framed,
    outcome,
    port,
    query,
    read_frame,
)
from tests.support import wait

GUESTS = [port(5, "greedy"), port(6, "modest")]
GREEDY, MODEST = 5, 6


@pytest.fixture
def start(stack, upstream, monkeypatch):
    # On a busy machine, the fake forwarder needs longer than a query's deadline for these bursts.
    monkeypatch.setattr(forwarder_pool, "QUERY_SECONDS", 120)

    def start(descriptors=65536, **settings):
        with mock.patch("resource.getrlimit", return_value=(descriptors, descriptors)):
            host = Host(GUESTS, GUESTS, forwarders=(upstream.forwarder,), **settings)
        stack.enter_context(host)
        wait.until(lambda: host.ask("missing") == "NXDOMAIN", what="the network's names")
        upstream.received.clear()
        return host

    return start


@pytest.fixture
def drops(monkeypatch):
    """Return a function that gives a limit's drops in this test: the metric's and the guest's."""
    monkeypatch.setattr(activity, "TABLE", table := activity.ActivityTable())
    before = {limit: metrics.DROPS.read(limit) for limit in metrics.DROPS.columns}

    def drops(limit):
        greedy = table.read().fill(GuestStatus.of(GUESTS[0], "served"))
        return metrics.DROPS.read(limit) - before[limit], greedy.dns.dropped

    return drops


def numbered(pattern, count):
    return [query(pattern.format(number), id=number) for number in range(count)]


def pipeline(client, queries):
    client.sendall(b"".join(map(framed, queries)))


def assert_served(host, guest):
    for over in "udp", "tcp":
        assert host.ask("www.example.org", over=over, guest=guest) == [OUTSIDE]


def test_open_queries_are_counted_across_a_guests_addresses(stack, start, upstream, drops):
    host = start()
    clients = [stack.enter_context(host.connect("udp", GREEDY, alias)) for alias in (0, 1)]
    for number, each in enumerate(numbered("held.{}.example.org", 256)):
        clients[number % 2].send(each)
    wait.until(lambda: len(upstream.names()) == 256)
    assert host.ask("www.example.org", guest=GREEDY) == "REFUSED"
    assert drops("dns_open_queries") == (1, 1)
    assert host.ask("modest", guest=GREEDY) == ["10.0.0.6"], "a known name needs no open query"
    assert_served(host, MODEST)
    assert len({each.port for each in upstream.received if each.over == "udp"}) <= 33
    upstream.release()
    assert [outcome(each.recv(512)) for each in clients * 128] == [[OUTSIDE]] * 256
    assert_served(host, GREEDY)


@contextlib.contextmanager
def paused(host):
    """Pause the resolver, so that queries pile up in the kernel as they do under overload."""
    began, resume = threading.Event(), threading.Event()
    host.loop.call_soon_threadsafe(lambda: (began.set(), resume.wait()))
    began.wait()
    try:
        yield
    finally:
        resume.set()


def test_a_whole_burst_is_answered(start):
    host = start()
    with host.connect("udp") as client:
        with paused(host):
            for each in numbered("modest.openstacklocal", 2048):
                client.send(each)
        assert {int.from_bytes(client.recv(512)[:2]) for _ in range(2048)} == set(range(2048))


def test_udp_queries_beyond_the_buffer_are_counted_as_drops(start, drops, monkeypatch):
    host = start()
    monkeypatch.setattr(udp_server, "DATAGRAM_OVERHEAD_BYTES", limits.UDP_BYTES_IN_ALL)
    with host.connect("udp") as client, paused(host):
        for each in numbered("modest", 100):  # Only a backlog is buffered.
            client.send(each)
    wait.until(lambda: drops("dns_buffer") == (100, 100), what="the drops")


def test_a_query_does_not_wait_behind_another_guests_backlog(start, upstream):
    host = start()
    with host.connect("udp", GREEDY) as greedy, host.connect("udp", MODEST) as modest:
        with paused(host):
            for each in numbered("www.{}.example.org", 200):
                greedy.send(each)
            modest.send(query("modest.example.org"))
        assert outcome(modest.recv(512)) == [OUTSIDE]
    assert "modest.example.org." in [each.name for each in upstream.received[:10]]


@pytest.mark.parametrize("descriptors", [1024, 65536])
def test_pipelined_queries_are_forwarded_concurrently_and_all_answered(
    start, upstream, descriptors
):
    host = start(descriptors)
    with host.connect("tcp") as client:
        pipeline(client, numbered("held.{}.example.org", 300))
        client.shutdown(socket.SHUT_WR)
        wait.until(lambda: len(upstream.names()) >= 256)
        assert_served(host, MODEST)
        held = [each for each in upstream.received if each.name.startswith("held")]
        assert len({each.name for each in held}) == 256
        assert sum(each.over == "tcp" for each in held) == min(64, descriptors // 32)
        upstream.release()
        replies = list(iter(lambda: read_frame(client), None))
    assert sorted(int.from_bytes(each[:2]) for each in replies) == list(range(300))
    assert {tuple(outcome(each)) for each in replies} == {(OUTSIDE,)}


def test_long_answers_wait_for_a_connection_to_the_forwarder(start, upstream):
    with start(1024).connect("tcp") as client:
        pipeline(client, numbered("held-big.{}.example.org", 100))
        wait.until(lambda: len(upstream.names()) == 100)
        upstream.release()
        assert [int.from_bytes(read_frame(client)[6:8]) for _ in range(100)] == [200] * 100


def test_a_slow_query_does_not_hold_up_the_next_on_its_connection(start):
    with start().connect("tcp") as client:
        pipeline(client, [query("held.example.org"), query("modest")])
        assert outcome(read_frame(client)) == ["10.0.0.6"]


def test_the_rate_over_tcp_is_shared_by_a_guests_connections(stack, start):
    host, began = start(queries_per_second=50), time.monotonic()
    clients = [stack.enter_context(host.connect("tcp", GREEDY, alias)) for alias in range(10)]
    for each in clients:
        pipeline(each, numbered("modest", 15))
    assert [outcome(read_frame(each)) for each in clients * 15] == [["10.0.0.6"]] * 150
    assert time.monotonic() - began >= 1, "the burst covers 100, and the rest must wait"


@pytest.mark.parametrize(("descriptors", "allowed"), [(65536, 256), (1024, 128)])
def test_connections_past_the_limit_are_reset(stack, start, drops, descriptors, allowed):
    host = start(descriptors)
    clients = [stack.enter_context(host.connect("tcp", GREEDY, n % 4)) for n in range(allowed + 1)]
    assert read_frame(clients.pop()) is None
    assert drops("dns_connections") == (1, 1)
    assert_served(host, MODEST)
    for each in clients:
        pipeline(each, [query("modest")])
        assert outcome(read_frame(each)) == ["10.0.0.6"]
        each.close()

    def is_served():
        with contextlib.suppress(ConnectionError), host.connect("tcp") as again:
            pipeline(again, [query("modest")])
            return read_frame(again)

    wait.until(is_served, what="the connections to be given back")


def is_reset(client):
    return client.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1) == b"\7"  # TCP_CLOSE


def test_a_guest_that_does_not_read_loses_its_connection_at_the_limit(start, upstream, monkeypatch):
    monkeypatch.setattr(tcp_server, "IDLE_SECONDS", 600)
    host = start()
    with host.connect("tcp") as client:
        pipeline(client, numbered("held-huge.{}.example.org", 200))
        wait.until(lambda: len(upstream.names()) == 200)
        upstream.release()
        wait.until(lambda: is_reset(client), what="the reset")
    assert_served(host, MODEST)
    assert len(host.ask("huge.example.org", over="tcp", guest=GREEDY)) == 4000


def test_unfinished_queries_count_as_buffered(stack, start, drops, monkeypatch):
    monkeypatch.setattr(tcp_server, "IDLE_SECONDS", 600)
    host, fitting = start(), limits.TCP_BYTES // 0xFFFF
    clients = [stack.enter_context(host.connect("tcp")) for _ in range(fitting + 3)]
    for each in clients:
        each.sendall(b"\xff\xff")
    wait.until(lambda: sum(map(is_reset, clients)) == 3, what="three resets")
    assert drops("dns_buffer") == (3, 3)
    assert_served(host, MODEST)


def test_a_connection_is_closed_when_idle_but_not_while_it_waits(
    stack, start, upstream, monkeypatch
):
    monkeypatch.setattr(tcp_server, "IDLE_SECONDS", 1)
    host = start()
    waiting, silent, halfway = (stack.enter_context(host.connect("tcp")) for _ in range(3))
    pipeline(waiting, [query("held.example.org")])
    halfway.sendall(framed(query("modest"))[:-1])
    assert (read_frame(silent), read_frame(halfway)) == (None, None)
    upstream.release()
    assert outcome(read_frame(waiting)) == [OUTSIDE]
    assert read_frame(waiting) is None


def test_a_connection_ends_when_its_guest_is_no_longer_served(start):
    host = start()
    with host.connect("tcp") as client:
        pipeline(client, [query("modest")])
        assert read_frame(client)
        host.bind(GUESTS[1:])
        pipeline(client, [query("modest")])
        assert read_frame(client) is None


def test_queries_that_raise_an_exception_log_one_line(start, caplog):
    host, look_up = start(), zones.look_up

    def faulty(name, *others):
        return 1 / 0 if name.startswith(b"\3bug") else look_up(name, *others)

    with mock.patch.object(zones, "look_up", faulty), host.connect("udp") as client:
        for each in numbered("bug.{}.example.org", 50):
            client.send(each)
        assert_served(host, MODEST)
    assert [each.levelno for each in caplog.records] == [logging.ERROR]
