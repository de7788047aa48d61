"""The resolver on loopback: where its names come from, and how it forwards."""

import threading
from dataclasses import replace

import dns.message
import pytest

from metadata_proxy.protocols.dns import forwarder_pool, query_handler, zone_cache
from metadata_proxy.runtime.upstream_health import Unavailable
from tests.functional.compute.dns_peers import (
    NETWORK,
    OUTSIDE,
    Host,
    Upstream,
    exchange,
    framed,
    outcome,
    port,
    query,
    read_frame,
)
from tests.support import wait
from tests.support.dhcp_samples import V4, V6

VM, WEB, DB = port(5, "vm"), port(6, "web"), port(8, "db", "team.example")
BOTH = pytest.mark.parametrize("over", ["udp", "tcp"])


@pytest.fixture
def long_fetch_waits(monkeypatch):
    """Make queries wait a minute for a fetch: a slow fetch passes, a hanging one fails the test."""
    monkeypatch.setattr(query_handler, "_NEEDED_SECONDS", 60)
    monkeypatch.setattr(query_handler, "_OPTIONAL_SECONDS", 60)


def down():
    raise Unavailable("neutron", "it is down")


def hanging(stack):
    """Return a fetch function that blocks until the test ends."""
    ended = threading.Event()
    stack.callback(ended.set)
    return lambda: ended.wait() and []


def forwarding_host(stack, *upstreams, bound=(VM,), **settings):
    forwarders = tuple(each.forwarder for each in upstreams)
    return stack.enter_context(Host(bound, [*bound, WEB, DB], forwarders=forwarders, **settings))


@pytest.mark.parametrize("neutron", ["down", "hanging"])
def test_guests_on_this_host_resolve_without_neutron(stack, long_fetch_waits, neutron):
    host = stack.enter_context(Host([VM, WEB], down if neutron == "down" else hanging(stack)))
    assert host.ask("vm") == ["10.0.0.5"]
    assert host.ask("web.openstacklocal") == ["10.0.0.6"]
    assert host.ask("6.0.0.10.in-addr.arpa", "PTR") == ["web.openstacklocal."]


def test_a_new_guest_resolves_before_its_network_may_be_fetched_again(
    stack, long_fetch_waits, monkeypatch
):
    monkeypatch.setattr(zone_cache, "REFETCH_SECONDS", 600)
    host = stack.enter_context(Host([VM], [VM]))
    assert host.ask("web") == "NXDOMAIN"
    host.bind([VM, WEB])
    assert (host.ask("web", guest=6), host.ask("web"), host.fetches) == (["10.0.0.6"],) * 2 + (1,)


def test_a_neighbour_in_another_domain_is_found_before_forwarding(
    stack, long_fetch_waits, upstream
):
    host = forwarding_host(stack, upstream)
    assert host.ask("db.team.example") == ["10.0.0.8"]
    assert not upstream.received


def test_only_a_miss_that_could_be_a_port_fetches_again(stack, long_fetch_waits, monkeypatch):
    monkeypatch.setattr(zone_cache, "REFETCH_SECONDS", 0)
    monkeypatch.setattr(zone_cache, "_INTERVALS_IF_UNCHANGED", 10**6)
    host = stack.enter_context(Host([VM], [VM, DB]))
    assert host.ask("db") == ["10.0.0.8"]
    host.listed = [VM, DB, port(9, "new", "team.example")]
    assert (host.ask("www.example.org"), host.ask("a.b.team.example")) == ("REFUSED", "NXDOMAIN")
    assert host.fetches == 1
    wait.until(lambda: host.ask("new.team.example") == ["10.0.0.9"])


def test_in_an_outage_only_queries_at_the_start_of_a_fetch_wait(stack, monkeypatch):
    monkeypatch.setattr(zone_cache, "REFETCH_SECONDS", 0)
    host = stack.enter_context(Host([VM], [VM, WEB]))
    wait.until(lambda: host.ask("web") == ["10.0.0.6"])
    host.listed = hanging(stack)
    host.names.expire(NETWORK.id, WEB.id)
    wait.until(lambda: host.ask("missing") == "NXDOMAIN" and host.fetches > 1)
    assert host.ask("missing") == "NXDOMAIN"
    with host.connect("udp") as client:
        # A query that waited would be overtaken by one for the guest's own name.
        for name in "web", "missing", "vm":
            client.send(query(name))
        replies = [outcome(client.recv(512)) for _ in range(3)]
    assert replies == [["10.0.0.6"], "NXDOMAIN", ["10.0.0.5"]]


def test_a_slow_fetch_does_not_get_a_busy_guests_queries_refused(
    stack, long_fetch_waits, monkeypatch
):
    monkeypatch.setattr(zone_cache, "REFETCH_SECONDS", 0)
    monkeypatch.setattr(zone_cache, "_SECONDS_PER_PORT", 0)
    host = stack.enter_context(Host([VM], [VM, WEB], open_queries=8))
    assert host.ask("web") == ["10.0.0.6"]
    host.listed = hanging(stack)
    host.names.expire(NETWORK.id, WEB.id)
    with host.connect("udp") as client:
        for _ in range(20):
            client.send(query("web"))
        assert [outcome(client.recv(512)) for _ in range(16)] == [["10.0.0.6"]] * 16


def test_after_a_failed_fetch_nothing_waits_for_the_next(stack, long_fetch_waits, monkeypatch):
    monkeypatch.setattr(zone_cache, "REFETCH_SECONDS", 0)
    host = stack.enter_context(Host([VM], [VM, WEB]))
    assert host.ask("web") == ["10.0.0.6"]
    host.listed = down
    host.names.expire(NETWORK.id, WEB.id)
    wait.until(lambda: host.ask("web") == ["10.0.0.6"] and host.fetches > 1)
    host.listed, before = hanging(stack), host.fetches
    wait.until(lambda: host.ask("web") == ["10.0.0.6"] and host.fetches > before)
    assert (host.ask("web"), host.ask("missing")) == (["10.0.0.6"], "NXDOMAIN")


def test_without_neutron_outside_names_and_search_lists_still_work(stack, upstream):
    host = stack.enter_context(Host([VM], down, forwarders=(upstream.forwarder,)))
    assert host.ask("www.example.org.openstacklocal") == "NXDOMAIN"
    assert host.ask("www.example.org") == [OUTSIDE]
    assert (host.ask("web"), host.ask("web", "MX")) == ("SERVFAIL", "SERVFAIL")


@BOTH
def test_routed_forwards_only_for_guests_on_a_routed_subnet(
    stack, long_fetch_waits, upstream, over
):
    dual = port(7, "dual", subnets=(V4, V6))
    host = forwarding_host(stack, upstream, bound=[VM, dual], routed_only=True)
    host.bind([VM, dual], routed=[V6.id])
    asked = ["www.example.org", "secret.openstacklocal", "a.b.openstacklocal", "openstacklocal"]
    assert [host.ask(each, over=over) for each in asked] == ["REFUSED", "NXDOMAIN", "NXDOMAIN", []]
    assert (host.ask("web", over=over), host.ask("web", "TXT", over)) == (["10.0.0.6"], [])
    assert not upstream.received
    assert host.ask("www.example.org", over=over, guest=7) == [OUTSIDE]
    host.bind([VM, dual])
    assert host.ask("www.example.org", over=over, guest=7) == "REFUSED"


@BOTH
@pytest.mark.parametrize("fault", ["silent", "refused", "servfail", "malformed", "closed"])
def test_failing_forwarder_is_skipped(stack, upstream, monkeypatch, fault, over):
    monkeypatch.setattr(forwarder_pool, "_NEXT_SERVER_SECONDS", 0.05 if fault == "silent" else 60)
    bad = [stack.enter_context(Upstream(always=fault)) for _ in range(4)]
    host = forwarding_host(stack, *bad, upstream)
    if fault == "closed":
        for each in bad:
            each.close()
    assert host.ask("first.example.org", over=over) == [OUTSIDE]
    monkeypatch.setattr(forwarder_pool, "_NEXT_SERVER_SECONDS", 60)
    assert host.ask("second.example.org", over=over) == [OUTSIDE]
    assert not any("second.example.org." in each.names() for each in bad)


@BOTH
def test_late_reply_is_accepted_after_the_next_forwarder_was_asked(stack, upstream, over):
    silent = stack.enter_context(Upstream(always="silent"))
    host = forwarding_host(stack, upstream, silent)
    with host.connect(over) as client:
        sent = query("held.example.org")
        client.sendall(sent if over == "udp" else framed(sent))
        wait.until(lambda: silent.received, what="the second forwarder to be asked")
        upstream.release()
        assert outcome(client.recv(512) if over == "udp" else read_frame(client)) == [OUTSIDE]


@BOTH
def test_silent_forwarder_gives_servfail(stack, upstream, monkeypatch, over):
    monkeypatch.setattr(forwarder_pool, "QUERY_SECONDS", 0.2)
    assert forwarding_host(stack, upstream).ask("silent.example.org", over=over) == "SERVFAIL"


def test_query_is_answered_after_the_forwarder_closed_the_connection(stack, upstream):
    host = forwarding_host(stack, upstream)
    assert [host.ask("closes.example.org", over="tcp") for _ in range(5)] == [[OUTSIDE]] * 5


def test_the_longest_domain_wins_and_only_whole_labels_match(stack):
    general, corp, lab = (stack.enter_context(Upstream()) for _ in range(3))
    chosen = (
        replace(lab.forwarder, domain="lab.corp.example."),
        general.forwarder,
        replace(corp.forwarder, domain="corp.example."),
    )
    host = stack.enter_context(Host([VM], [VM], forwarders=chosen))
    for name in "a.LAB.corp.example", "corp.example", "xcorp.example", r"a\.corp.example":
        assert host.ask(name) == [OUTSIDE]
    assert (lab.names(), corp.names()) == ({"a.lab.corp.example."}, {"corp.example."})


def test_forwarded_queries_get_random_ids_and_source_ports(stack, upstream):
    host, sent = forwarding_host(stack, upstream), query("www.example.org", id=7)
    for _ in range(200):
        assert dns.message.from_wire(exchange(host.address, sent, source="127.0.0.5")).id == 7
    assert len({each.data[:2] for each in upstream.received}) > 150
    assert len({each.port for each in upstream.received}) > 4
