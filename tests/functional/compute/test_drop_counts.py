"""The helper's counts of rate-limited packets, on real nftables rules with tiny rates."""

import re
from dataclasses import asdict, replace

import pytest

from metadata_proxy.privileged import (
    CONTEXT,
    drop_counts,
    nft_rules,
    nft_table,
    service_namespace,
    system,
)
from metadata_proxy.privileged.nft_rules import AllowedSource, TapRedirect
from metadata_proxy.privileged.rule_loader import RuleLoader
from tests.functional.compute import wire
from tests.support import host_packets, wait
from tests.support.compute_host import ComputeHost
from tests.support.dhcp_clients import Guest

MAC, ADDRESS, REDIRECT_ID = "02:00:00:00:00:05", "10.0.0.5", 7
FRAMES = wire.ours(MAC, ADDRESS)
FLOOD = 1000
_COUNT_ACCEPTED = """table netdev later { chain accepted {
    type filter hook ingress device "tap5" priority 0; tcp dport 80 counter
}\n}"""


class RedirectedTap:
    """One tap whose rules this process applies. Its frames end at veths that nobody reads."""

    def __init__(self, host, raw):
        self.host, self._raw = host, raw
        self.redirect = TapRedirect(
            *(REDIRECT_ID, "tap5", host.show("link", "show", "tap5")[0]["ifindex"], [MAC]),
            sources=[AllowedSource(MAC, ADDRESS, 8)],
            servers=host_packets.servers(host_packets.handler().guest),
            **dict.fromkeys(("dhcp4", "dhcp6", "dns6", "metadata"), True),
            queries_per_second=1,
        )

    def apply(self, *, afresh, **changes):
        with self.host.inside():
            fields = asdict(replace(self.redirect, **changes))
            service_namespace.apply_redirects([fields], [], afresh)

    def send(self, name):
        for _ in range(FLOOD):
            self._raw.send(FRAMES[name])

    def flood(self, name):
        before = self.listed() + self.passed()
        self.send(name)
        wait.until(lambda: self.listed() + self.passed() == before + FLOOD, what="every packet")

    def take(self):
        with self.host.inside():
            return {nft_rules.parse_drop_mark(m): n for m, n in service_namespace.take_drops()}

    def listed(self):
        """The drops in the present table, as nft itself reports them."""
        return sum(map(int, re.findall(r"counter packets (\d+)", self.host.rules())))

    def passed(self):
        links = self.host.show("-s", "link", "show")
        ours = (each for each in links if each["ifname"] in (nft_rules.FRAMES, nft_rules.STACK))
        return sum(each["stats64"]["tx"]["packets"] for each in ours)


@pytest.fixture
def tap(stack, monkeypatch):
    monkeypatch.setattr(CONTEXT, "client_mode", False)
    monkeypatch.setattr(service_namespace, "_rules", RuleLoader())
    for rate in "FRAMES", "CONNECTIONS", "PACKETS":
        monkeypatch.setattr(nft_rules, f"{rate}_PER_SECOND", 1)
    host = stack.enter_context(ComputeHost())
    host.run("sysctl", "net.ipv6.conf.default.disable_ipv6=1")
    for name in nft_rules.FRAMES, nft_rules.STACK:
        host.ip(f"link add {name} up type veth peer name {name}-end", f"link set {name}-end up")
    guest = stack.enter_context(Guest(MAC, host, outer="tap5"))
    return RedirectedTap(host, stack.enter_context(wire.raw(guest)))


@pytest.mark.parametrize(
    ("frame", "limits", "is_metadata"),
    [
        ("arp", {"frame_rate"}, False),
        ("dns udp6", {"packet_rate", "dns_rate"}, False),
        ("dns tcp4", {"packet_rate", "connection_rate"}, False),
        ("http4", {"packet_rate", "connection_rate"}, True),
    ],
)
def test_every_packet_is_passed_or_counted_once(tap, frame, limits, is_metadata):
    tap.redirect = replace(tap.redirect, sources=[*tap.redirect.sources, (MAC, "fe80::/64", 9)])
    tap.apply(afresh=True)
    tap.flood(frame)
    drops = tap.take()
    assert drops.keys() == {(REDIRECT_ID, limit, is_metadata) for limit in limits}
    assert (sum(drops.values()), tap.take()) == (tap.listed(), {})


@pytest.mark.parametrize("afresh", [False, True], ids=["the tap's rules", "the table"])
def test_counts_survive_a_rewrite(tap, afresh):
    tap.apply(afresh=True)
    tap.flood("arp")
    total = sum(tap.take().values())
    tap.flood("arp")
    tap.apply(afresh=afresh, dhcp6=False)
    tap.flood("arp")
    total += sum(tap.take().values())
    assert total + tap.passed() == 3 * FLOOD


def test_drops_while_nft_prepares_a_new_table_are_counted(tap, monkeypatch):
    tap.apply(afresh=True)
    run, read, readings = system.run, drop_counts.read, [0]

    def watched_read(name):
        readings.append(sum((counts := read(name)).values()))
        return counts

    def slow_run(*argv, **options):
        tap.flood("arp")
        wait.until(lambda: readings[-1] + tap.passed() == FLOOD, what="a reading")
        return run(*argv, **options)

    monkeypatch.setattr(drop_counts, "read", watched_read)
    monkeypatch.setattr(system, "run", slow_run)
    tap.apply(afresh=True)
    assert sum(tap.take().values()) + tap.passed() == FLOOD


def test_a_restored_copy_of_the_table_is_not_counted_again(tap):
    tap.apply(afresh=True)
    tap.flood("arp")
    saved = tap.host.rules()
    tap.flood("arp")
    assert tap.take()
    tap.host.run("nft", "flush ruleset")
    assert tap.take() == {}
    tap.host.run("nft", "-f", "-", input=saved)
    assert tap.take() == {}


def test_a_full_set_lets_no_packet_pass(tap, monkeypatch):
    monkeypatch.setattr(nft_table, "MAX_DROP_MARKS", 1)
    tap.apply(afresh=True)
    tap.flood("arp")
    before = tap.passed()
    tap.host.run("nft", "-f", "-", input=_COUNT_ACCEPTED)
    tap.send("http4")
    wait.until(lambda: tap.passed() > before, what="the packets within the limit")
    assert tap.take().keys() == {(REDIRECT_ID, "frame_rate", False)}
    assert tap.passed() - before < FLOOD
    assert "counter packets 0 " in tap.host.run("nft", "list table netdev later")


def test_an_element_that_expires_and_starts_again_is_counted_from_zero():
    baseline, timeout = drop_counts.DropBaseline(), nft_table.DROP_TIMEOUT_SECONDS
    assert baseline.advance({1: 50, 2: 50}, 0) == {1: 50, 2: 50}
    assert baseline.advance({1: 3}, timeout) == {1: 3}
    assert baseline.advance({1: 3, 2: 70}, timeout + 10) == {2: 70}
