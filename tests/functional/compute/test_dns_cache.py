"""Forwarded answers are cached within their TTL, for one network and project."""

import time
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import dns.edns
import dns.flags
import dns.message
import pytest

from metadata_proxy.http.tcp import reset_on_close
from metadata_proxy.monitoring import metrics
from metadata_proxy.protocols.dns import forwarder_pool, forwarding, query_handler
from tests.functional.compute.dns_peers import OUTSIDE, Host, exchange, framed, port, query
from tests.support import wait
from tests.support.dhcp_samples import V4, V6, an_id

VM, NEIGHBOUR, OTHER_NETWORK, OTHER_PROJECT = 5, 6, 7, 8
PORTS = [
    port(VM, "vm", subnets=(V4, V6)),
    port(NEIGHBOUR, "neighbour"),
    replace(port(OTHER_NETWORK, "other-network"), network_id=an_id(101)),
    replace(port(OTHER_PROJECT, "other-project"), project_id="another"),
]
NAME, TTL = "www.example.org", 200


@pytest.fixture
def start(stack, upstream, monkeypatch):
    monkeypatch.setattr(forwarder_pool, "_REPEAT_SECONDS", 60)  # The tests count queries.
    monkeypatch.setattr(query_handler, "_NEEDED_SECONDS", 60)
    monkeypatch.setattr("metadata_proxy.protocols.dns.server._TEND_SECONDS", 0.02)
    upstream.ttl = TTL
    forwarders = (upstream.forwarder,)
    return lambda **more: stack.enter_context(Host(PORTS, PORTS, forwarders=forwarders, **more))


def ask(host, name=NAME, over="udp", guest=VM, **how):
    data = exchange(host.address, query(name, **how), over, f"127.0.0.{guest}")
    return dns.message.from_wire(data)


@pytest.mark.parametrize(("name", "result"), [(NAME, [OUTSIDE]), ("absent.example", "NXDOMAIN")])
def test_answer_counts_down_and_is_then_forwarded_again(start, upstream, monkeypatch, name, result):
    host, clock = start(), SimpleNamespace(monotonic=mock.Mock(return_value=int(time.monotonic())))
    monkeypatch.setattr(forwarding, "time", clock)
    assert host.ask(name) == result
    clock.monotonic.return_value += TTL - 1
    for over in "udp", "tcp":
        assert host.ask(name.upper(), over=over, guest=NEIGHBOUR) == result
    reply = ask(host, name)
    assert ([each.ttl for each in reply.answer + reply.authority], len(upstream.received)) == (
        [1],
        1,
    )
    clock.monotonic.return_value += 1
    assert (host.ask(name), len(upstream.received)) == (result, 2)


@pytest.mark.parametrize("guest", [OTHER_NETWORK, OTHER_PROJECT])
def test_another_network_or_project_does_not_read_the_answer(start, upstream, guest):
    host = start()
    assert host.ask(NAME) == [OUTSIDE]
    with mock.patch.object(upstream, "_always", "absent"):
        assert host.ask(NAME, guest=guest) == "NXDOMAIN"
    assert (host.ask(NAME), host.ask(NAME, guest=guest)) == ([OUTSIDE], "NXDOMAIN")
    assert len(upstream.received) == 2


def test_a_network_displaces_only_its_own_answers(start, upstream):
    host = start(cache_bytes=8192)
    for guest in VM, OTHER_NETWORK:
        host.ask(NAME, guest=guest)
    for number in range(50):
        host.ask(f"www.{number}.example.org", guest=OTHER_NETWORK)
    with mock.patch.object(upstream, "_always", "absent"):
        assert (host.ask(NAME), host.ask(NAME, guest=OTHER_NETWORK)) == ([OUTSIDE], "NXDOMAIN")


def test_answers_are_freed_when_their_network_leaves_the_host(start, upstream):
    host = start()
    wait.until(lambda: metrics.DNS_CACHE_BYTES.read() == 0)
    host.ask(NAME, guest=OTHER_NETWORK)
    wait.until(metrics.DNS_CACHE_BYTES.read, what="the answer to be counted")
    host.bind(PORTS[:2])
    wait.until(lambda: metrics.DNS_CACHE_BYTES.read() == 0, what="the answer to be freed")
    host.bind(PORTS)
    assert (host.ask(NAME, guest=OTHER_NETWORK), len(upstream.received)) == ([OUTSIDE], 2)


@pytest.mark.parametrize(
    ("label", "ttl", "cache_bytes"),
    [
        ("www", 0, 8192),
        ("www", TTL, 0),
        *((label, TTL, 8192) for label in ("servfail", "refused", "truncated", "malformed")),
    ],
)
def test_what_may_not_be_cached_is_forwarded_each_time(start, upstream, label, ttl, cache_bytes):
    host, upstream.ttl = start(cache_bytes=cache_bytes), ttl
    for _ in range(2):
        host.ask(f"{label}.example.org")
    assert len(upstream.received) == 2


@pytest.mark.parametrize("label", ["wrongid", "wrongname"])
def test_reply_with_the_wrong_id_or_question_does_not_enter_the_cache(start, upstream, label):
    host = start()
    assert [host.ask(f"{label}.example.org") for _ in range(2)] == [[OUTSIDE]] * 2
    assert len(upstream.received) == 1


def test_cookie_is_not_replayed_and_a_client_subnet_bypasses_the_cache(start, upstream):
    host, cookie = start(), [dns.edns.CookieOption(b"12345678", b"")]
    subnet = [dns.edns.ECSOption("192.0.2.0", 24)]
    for options in subnet, cookie, subnet:
        assert list(ask(host, options=options).options) == options
    assert not ask(host, guest=NEIGHBOUR, use_edns=0).options
    assert len(upstream.received) == 3


def test_answer_that_is_too_long_for_a_datagram_is_cached_for_tcp(start, upstream):
    host, name = start(), "medium.example.org"
    assert len(ask(host, name, payload=1232).answer[0]) == 50
    assert ask(host, name).flags & dns.flags.TC
    assert len(ask(host, name, "tcp").answer[0]) == 50
    assert [each.over for each in upstream.received] == ["udp", "udp"]


def test_guest_that_may_not_forward_gets_no_cached_answer(start):
    host = start(routed_only=True)
    host.bind(PORTS, routed=[V6.id])
    assert (host.ask(NAME), host.ask(NAME, guest=NEIGHBOUR)) == ([OUTSIDE], "REFUSED")


def test_new_port_takes_precedence_over_a_cached_denial(start, upstream):
    host = start()
    assert [host.ask("new.openstacklocal") for _ in range(2)] == ["NXDOMAIN"] * 2
    assert len(upstream.received) == 1
    host.bind([*PORTS, port(9, "new")])
    assert host.ask("new.openstacklocal") == ["10.0.0.9"]


def test_abandoned_tcp_query_does_not_keep_its_name_out_of_the_cache(start, upstream):
    host, name = start(), "held.example.org"
    with host.connect("tcp") as client:
        client.sendall(framed(query(name)))
        wait.until(lambda: upstream.received)
        reset_on_close(client)
    upstream.release()

    def is_cached():
        before = len(upstream.received)
        return host.ask(name) == [OUTSIDE] and len(upstream.received) == before

    wait.until(is_cached)
