"""The host is unready if its forwarders fail for all guests, but not if single names fail."""

from unittest import mock

import pytest

from metadata_proxy.model.port import FixedIp
from metadata_proxy.protocols.dns import forwarder_check, forwarder_pool
from tests.functional.compute import dns_peers
from tests.support import host_samples, wait


@pytest.fixture(autouse=True)
def _short_waits(monkeypatch):
    monkeypatch.setattr(forwarder_pool, "QUERY_SECONDS", 1)
    monkeypatch.setattr(forwarder_check, "_GAP_SECONDS", 0)


@pytest.fixture
def host(upstream):
    subnet = dns_peers.NETWORK.subnets[0]
    ports = [
        host_samples.port(
            n,
            project_id=f"project-{n}",
            network_id=dns_peers.NETWORK.id,
            fixed_ips=(FixedIp(subnet.id, str(subnet.cidr[n])),),
        )
        for n in (5, 6)
    ]
    with dns_peers.Host(ports, ports, forwarders=(upstream.forwarder,), routed_only=False) as made:
        yield made


def test_names_that_fail_upstream_do_not_make_the_host_unready(host):
    for guest, name in (5, "servfail.example.com"), (6, "silent.example.com"):
        host.ask(name, guest=guest)
        assert host.resolver.problems() == {}


def test_silent_forwarders_are_reported_until_they_answer(host, upstream):
    with mock.patch.object(upstream, "_always", "silent"):
        host.ask("www.example.com")
        assert host.resolver.problems() == {
            "dns": f"no DNS forwarder answers: 127.0.0.1#{upstream.port}"
        }
    wait.until(lambda: not host.resolver.problems(), what="the forwarder to be cleared")


def test_refusing_forwarders_are_reported_once_a_second_project_fails(host, upstream):
    with mock.patch.object(upstream, "_always", "refused"):
        host.ask("www.example.com", guest=5)
        assert host.resolver.problems() == {}
        host.ask("www.example.com", guest=6)
        assert "refuses or fails" in host.resolver.problems()["dns"]


def test_answers_from_the_cache_do_not_hide_silent_forwarders(host, upstream, monkeypatch):
    monkeypatch.setattr(forwarder_pool, "QUERY_SECONDS", 60)  # The first query must be answered.
    upstream.ttl = 600
    assert host.ask("www.example.com") == [dns_peers.OUTSIDE]
    with mock.patch.object(upstream, "_always", "silent"):
        for _ in range(2):
            assert host.ask("www.example.com") == [dns_peers.OUTSIDE]
            assert "no DNS forwarder answers" in host.resolver.problems()["dns"]
    wait.until(lambda: not host.resolver.problems(), what="the forwarder to be cleared")
