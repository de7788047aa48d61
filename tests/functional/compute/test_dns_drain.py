"""A resolver that stops answers what it has read, and leaves the rest to its successor."""

import pytest

from metadata_proxy.protocols.dns import forwarder_pool, tcp_server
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

VM = port(5, "vm")


@pytest.fixture
def host(stack, upstream, monkeypatch):
    monkeypatch.setattr(forwarder_pool, "QUERY_SECONDS", 120)
    monkeypatch.setattr(tcp_server, "IDLE_SECONDS", 600)
    return stack.enter_context(Host([VM], [VM], forwarders=(upstream.forwarder,)))


def send(client, over, name):
    client.sendall(query(name) if over == "udp" else framed(query(name)))


def receive(client, over):
    return outcome(client.recv(512) if over == "udp" else read_frame(client))


@pytest.mark.parametrize("over", ["udp", "tcp"])
def test_forwarded_query_is_answered_before_the_drain_ends(host, upstream, over):
    with host.connect(over) as client:
        send(client, over, "held.example.org")
        wait.until(lambda: upstream.received)
        assert not host.resolver.drain(0.05)
        upstream.release()
        assert receive(client, over) == [OUTSIDE]
    assert host.resolver.drain(60)


@pytest.mark.parametrize("over", ["udp", "tcp"])
def test_later_query_waits_in_the_socket_for_the_successor(stack, host, over):
    assert host.ask("vm", over=over) == ["10.0.0.5"]
    assert host.resolver.drain(60)
    with host.connect(over) as client:
        send(client, over, "new")
        stack.enter_context(Host([VM, port(6, "new")], sockets=host.sockets))
        assert receive(client, over) == ["10.0.0.6"]


def test_open_connection_is_served_until_it_is_idle(host, upstream):
    with host.connect("tcp") as client:
        send(client, "tcp", "held.example.org")
        wait.until(lambda: upstream.received)
        assert not host.resolver.drain(0.05)
        send(client, "tcp", "vm")
        assert receive(client, "tcp") == ["10.0.0.5"]
        upstream.release()
        assert receive(client, "tcp") == [OUTSIDE]
        assert host.resolver.drain(60)
        assert read_frame(client) is None
