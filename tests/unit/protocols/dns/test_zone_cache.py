"""The cache of networks' names, and how a stale list and this host's own ports combine."""

import ipaddress
import threading
from collections import Counter
from dataclasses import replace

import dns.name
import dns.reversename
import pytest

from metadata_proxy.model.port import FixedIp, Port
from metadata_proxy.protocols.dns import zone_cache, zones
from metadata_proxy.protocols.dns.zone_cache import ZoneCache
from metadata_proxy.protocols.dns.zones import MatchKind
from metadata_proxy.runtime.upstream_health import Unavailable
from tests.support import dhcp_samples as samples
from tests.support.dhcp_samples import V4, V6


class Cloud:
    """Networks of the given sizes, and a clock that the test moves."""

    def __init__(self, **sizes):
        self.sizes, self.now, self.fetches, self.during = sizes, 0, Counter(), lambda: None
        self.cache = ZoneCache(self._fetch, "lab", lambda: self.now)

    def _fetch(self, network):
        self.fetches[network] += 1
        self.during()
        return [
            Port(f"{network}{n}", network, "", (FixedIp("", f"10.0.{n // 256}.{n % 256}"),))
            for n in range(self.sizes[network])
        ]

    def refresh(self, *networks):
        for network in networks:
            if fetch := self.cache.refresh(network):
                fetch.done.result(60)

    def held(self):
        return {network for network in self.sizes if self.cache.cached(network).zone}


def test_three_large_networks_are_all_kept():
    cloud = Cloud(a=17_000, b=17_000, c=17_000)
    cloud.refresh(*"abc" * 3)
    assert (cloud.fetches, cloud.held()) == (Counter("abc"), set("abc"))


def test_largest_zone_is_dropped_and_its_limit_on_fetches_still_holds(monkeypatch):
    monkeypatch.setattr(zone_cache, "MAX_ADDRESSES", 2000)
    cloud = Cloud(s=5, a=900, b=1000, c=800)
    cloud.refresh(*"sabc" * 3)
    assert (cloud.fetches, cloud.held()) == (Counter("sabc"), set("sac"))


def test_one_network_fills_at_most_half_of_the_cache(monkeypatch):
    monkeypatch.setattr(zone_cache, "MAX_ADDRESSES", 100)
    cloud = Cloud(a=500)
    cloud.refresh("a")
    assert len(cloud.cache.cached("a").zone.by_address) == 50


def test_many_small_networks_are_each_fetched_once():
    cloud = Cloud(**{f"n{number}-": 1 for number in range(300)})
    cloud.refresh(*cloud.sizes, *cloud.sizes)
    assert set(cloud.fetches.values()) == {1}


@pytest.mark.parametrize(("ports", "seconds"), [(1, 5), (2000, 20)])
def test_changes_do_not_lift_the_limit_on_fetches(ports, seconds):
    cloud = Cloud(a=ports)
    for cloud.now, fetches in (0, 1), (seconds - 0.1, 1), (seconds, 2):
        cloud.cache.expire("a", "a0")
        cloud.refresh("a")
        assert cloud.fetches["a"] == fetches


@pytest.mark.parametrize(("error", "lines"), [(Unavailable("neutron", "down"), 0), (KeyError(), 1)])
def test_failed_fetch_keeps_the_zone_and_backs_off_for_its_duration(error, lines, caplog):
    def fail():
        cloud.now += 60
        raise error

    cloud = Cloud(a=1)
    cloud.refresh("a")
    cloud.during = fail
    for cloud.now, fetches in (10, 2), (129, 2), (130, 3):
        cloud.refresh("a")
        assert (cloud.fetches["a"], cloud.held()) == (fetches, {"a"})
    assert len(caplog.records) == lines


@pytest.mark.parametrize("network", ["a", None], ids=["an update", "a deletion"])
def test_change_during_a_fetch_leaves_the_zone_stale(network):
    cloud = Cloud(a=1)
    cloud.during = lambda: cloud.cache.expire(network, "a0")
    cloud.refresh("a")
    assert not cloud.cache.cached("a").is_fresh


@pytest.mark.parametrize(
    ("age", "changed", "state"),
    [
        (59, False, (True, False)),
        (59, True, (False, False)),
        (61, False, (False, False)),
        (61, True, (False, True)),
        (601, False, (False, True)),
    ],
)
def test_zone_goes_stale_and_then_old(age, changed, state):
    cloud = Cloud(a=1)
    cloud.refresh("a")
    cloud.cache.expire(None, "a0" if changed else "another")
    cloud.now = age
    assert cloud.cache.cached("a")[1:] == state


def test_network_that_nobody_asks_about_is_forgotten():
    cloud = Cloud(a=1, b=1)
    cloud.refresh("a")
    cloud.now = zone_cache.UNUSED_SECONDS + 1
    cloud.refresh("b")
    assert cloud.held() == {"b"}


def test_concurrent_refreshes_share_one_fetch():
    cloud, release = Cloud(a=1), threading.Event()
    cloud.during = lambda: release.wait(60)
    first, second = cloud.cache.refresh("a"), cloud.cache.refresh("a")
    assert not cloud.held()
    release.set()
    first.done.result(60)
    assert second is first
    assert (cloud.fetches["a"], cloud.held()) == (1, {"a"})


def test_expiry_affects_only_its_network_and_ends_with_the_next_fetch():
    cloud = Cloud(a=1, b=1)
    cloud.refresh("a", "b")
    cloud.cache.expire("a", "new")
    cloud.cache.expire("never fetched", "b0")
    assert [cloud.cache.cached(each).is_fresh for each in "ab"] == [False, True]
    cloud.now = zone_cache.REFETCH_SECONDS
    cloud.refresh("a")
    assert cloud.cache.cached("a").is_fresh


def test_ports_of_another_network_are_left_out_of_a_zone():
    cache = ZoneCache(lambda _: [Port("a0", "a", "", ()), Port("b0", "b", "", ())], "lab")
    cache.refresh("a").done.result(60)
    assert cache.cached("a").zone.port_ids == {"a0"}


def port(number, name, address=None, domain="lab"):
    placed = (V4, f"10.0.0.{address or number}")
    return samples.port(placed, number=number, names=(name, f"{name}.{domain}."))


def look_up(name, bound=(), fetched=()):
    """The addresses or the name that it has, or else its kind."""
    asked = dns.name.from_text(name)
    if name.startswith("10.0.") and name.count(".") == 3:
        asked = dns.reversename.from_address(name)
    match = zones.look_up(
        asked.to_wire(), [V4, V6], zones.build(bound, "lab"), zones.build(fetched, "lab")
    )
    found = [
        dns.name.from_wire(h.fqdn, 0)[0] if match.is_reverse else ipaddress.ip_address(h.address)
        for h in match.hosts
    ]
    return sorted(map(str, found)) or match.kind


@pytest.mark.parametrize(
    "stale",
    [
        pytest.param(port(5, "old"), id="it was renamed"),
        pytest.param(port(5, "vm", address=9), id="its address changed"),
        pytest.param(port(9, "vm"), id="a deleted port had its name"),
        pytest.param(port(9, "old", address=5), id="a deleted port had its address"),
    ],
)
def test_stale_zone_never_overrides_a_port_on_this_host(stale):
    known = [port(5, "vm")], [stale]
    assert (look_up("vm", *known), look_up("10.0.0.5", *known)) == (["10.0.0.5"], ["vm.lab."])
    assert look_up("old", *known) == MatchKind.VACANT


def test_ports_here_and_elsewhere_can_share_a_name():
    here, elsewhere = port(5, "vm"), port(6, "vm")
    assert look_up("vm.lab", [here], [here, elsewhere]) == ["10.0.0.5", "10.0.0.6"]


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        *(
            (n, MatchKind.NON_TERMINAL)
            for n in ("lab", "team.example", "example", "arpa", "ip6.arpa")
        ),
        *((n, MatchKind.NON_TERMINAL) for n in ("10.in-addr.arpa", "0.0.10.in-addr.arpa")),
        ("0.0.d.f.ip6.arpa", MatchKind.NON_TERMINAL),
        *((n, MatchKind.VACANT) for n in ("new", "new.lab", "new.team.example", "10.0.0.99")),
        *((n, MatchKind.DEEP) for n in ("example.org.lab", "x.db.team.example")),
        *(
            (n, MatchKind.OUTSIDE)
            for n in (".", "other.example", "10.0.1.5", "1.0.10.in-addr.arpa")
        ),
        *((f"{n}.0.0.10.in-addr.arpa", MatchKind.OUTSIDE) for n in ("08", "256", "x", "1.8")),
        ("0." * 31 + "d.f.ip6.arpa", MatchKind.OUTSIDE),
    ],
)
def test_name_without_a_port_is_classified(name, kind):
    assert look_up(name, fetched=[port(8, "db", domain="team.example")]) == kind


@pytest.mark.parametrize("domain", ["a..b", "x" * 64, "a." * 125 + "b"])
def test_invalid_dns_name_is_skipped_and_others_are_kept(domain):
    unnamed = samples.port((V4, "10.0.0.7"), number=7)
    zone = zones.build([unnamed, port(5, "vm")], domain)
    assert set(zone.by_name) == {b"\x0dhost-10-0-0-7\0", b"\2vm\0", b"\2vm\3lab\0"}


def test_addresses_of_one_name_are_limited():
    many = tuple(FixedIp("", f"fd00::{n}", "vm", "vm.lab.") for n in range(1000))
    found = look_up("vm", fetched=[replace(port(5, "vm"), fixed_ips=many)])
    assert len(found) == zones.MAX_ADDRESSES_PER_NAME
