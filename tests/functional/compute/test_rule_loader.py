"""Loading real nftables rules in batches, with frames sent between any two runs of nft."""

import os
import socket

import pytest

from metadata_proxy.privileged import nft_rules, rule_loader, system
from metadata_proxy.privileged.nft_rules import FRAMES, STACK, TABLE, AllowedSource, TapRedirect
from metadata_proxy.privileged.rule_loader import RuleLoader
from tests.functional.compute import wire
from tests.lab import install
from tests.support import host_packets, nft_memory
from tests.support.compute_host import SERVER_V4, ComputeHost

MAC = "02:00:00:00:00:05"
SERVERS = host_packets.servers(host_packets.handler().guest)
# The second set of redirect IDs gives each tap an ID that another tap has in the first.
OLD, NEW = [1, 2, 3], [2, 3, 1]
_ARP = 0x0806


class Taps:
    """Taps and the service namespace's devices, as veths whose other ends the test holds."""

    def __init__(self, stack, count):
        self.host, self._stack = stack.enter_context(ComputeHost()), stack
        self.host.run("sysctl", "net.ipv6.conf.default.disable_ipv6=1")
        self.names = [f"tap{number}" for number in range(count)]
        for command in "link add {0} up type veth peer name {0}-end", "link set {0}-end up":
            self.host.ip(*map(command.format, (FRAMES, STACK, *self.names)))
        stack.enter_context(self.host.inside())

    def redirects(self, redirect_ids):
        return [
            TapRedirect(
                *(redirect_id, name, socket.if_nametoindex(name), [MAC]),
                sources=[
                    AllowedSource(MAC, f"10.0.{number >> 8}.{number & 255}", redirect_id + 10_000),
                    AllowedSource(MAC, "fe80::/64", redirect_id + 20_000),
                ],
                servers=SERVERS,
                **dict.fromkeys(("dhcp4", "dhcp6", "dns6", "metadata"), True),
                queries_per_second=100,
            )
            for number, (name, redirect_id) in enumerate(zip(self.names, redirect_ids, strict=True))
        ]

    def _end(self, name):
        end = self._stack.enter_context(socket.socket(socket.AF_PACKET, socket.SOCK_RAW))
        end.bind((f"{name}-end", _ARP))
        end.settimeout(20)
        return end

    def served_as(self, names=None):
        """Return the redirect ID on each tap's request, once a reply to that ID has come back."""
        found, worker = [], self._end(FRAMES)
        for guest in map(self._end, names or self.names):
            guest.send(wire.arp(MAC, SERVER_V4))
            request = worker.recv(1514)
            worker.send(request[6:12] + request[:6] + request[12:])
            assert guest.recv(1514)[12:] == request[12:]
            found.append(int.from_bytes(request[3:6]))
        return found


@pytest.fixture
def taps(stack, monkeypatch):
    """Three taps with the old redirect IDs, which another helper has loaded. A batch is one tap."""
    monkeypatch.setattr(rule_loader, "BATCH_COMMANDS", 1)
    taps = Taps(stack, 3)
    RuleLoader().apply(taps.redirects(OLD), [], afresh=True)
    return taps


@pytest.fixture
def after_each_transaction(monkeypatch):
    """Register a function to call after each transaction. nft refuses any that has `refused`."""

    def register(call, refused=None):
        run = system.run

        def watched_run(*argv, text=""):
            try:
                return run(*argv, text="nonsense" if refused and refused in text else text)
            finally:
                if text:
                    call()

        monkeypatch.setattr(system, "run", watched_run)

    return register


def test_a_table_is_replaced_at_one_moment_for_all_taps(taps, after_each_transaction):
    seen, loader = [], RuleLoader()
    after_each_transaction(lambda: seen.append(taps.served_as()))
    assert loader.apply(taps.redirects(NEW), [], afresh=True) == {}
    assert seen == [OLD] * 4 + [NEW]
    assert loader.inspect() == (True, "")


def test_replacements_leave_nothing_of_earlier_tables(taps):
    sizes = []
    for junk in "", "chain junk { ip saddr { 1.1.1.1, 2.2.2.2 } accept; }; set s { type mark; };":
        taps.host.run("nft", f"table {TABLE} {{ {junk} }}; add table netdev theirs")
        RuleLoader().apply(taps.redirects(NEW), [], afresh=True)
        sizes.append(taps.host.rules().count("\n"))
    assert sizes[0] == sizes[1]
    assert "table netdev theirs" in taps.host.rules()


@pytest.mark.parametrize("batch_commands", [1, 10_000])
def test_a_refused_tap_interrupts_no_other_during_a_replacement(
    taps, after_each_transaction, monkeypatch, batch_commands
):
    monkeypatch.setattr(rule_loader, "BATCH_COMMANDS", batch_commands)
    seen = []
    after_each_transaction(lambda: seen.append(taps.served_as(["tap0", "tap2"])), '"tap1"')
    assert RuleLoader().apply(taps.redirects(NEW), [], afresh=True).keys() == {NEW[1]}
    assert seen == [OLD[::2]] * (len(seen) - 1) + [NEW[::2]]
    assert "tap1" not in taps.host.rules()


def test_changed_taps_stay_served_and_a_refused_one_loses_its_rules(taps, after_each_transaction):
    seen, loader = [], RuleLoader()
    loader.apply(taps.redirects(OLD), [], afresh=True)
    after_each_transaction(lambda: seen.append(taps.served_as(["tap0", "tap2"])), '"tap1"')
    assert loader.apply(taps.redirects(OLD), [], afresh=False).keys() == {OLD[1]}
    assert set(map(tuple, seen)) == {tuple(OLD[::2])}
    assert "tap1" not in taps.host.rules()
    assert [each.tap for each in loader.redirects()] == ["tap0", "tap2"]


@pytest.mark.parametrize("damage", ["flush ruleset", f"flush table {TABLE}", "restore"])
def test_damage_during_a_replacement_leaves_no_tap_unserved(taps, after_each_transaction, damage):
    commands = f"flush ruleset\n{taps.host.rules()}" if damage == "restore" else damage
    pending = ["", commands]
    after_each_transaction(
        lambda: pending and taps.host.run("nft", "-f", "-", input=pending.pop(0))
    )
    assert RuleLoader().apply(taps.redirects(NEW), [], afresh=True) == {}
    assert taps.served_as() == NEW


def test_a_replacement_that_is_cut_short_leaves_the_old_rules_in_use(taps, after_each_transaction):
    pending = [None, None, KeyboardInterrupt]

    def die():
        if pending and (error := pending.pop(0)):
            raise error

    after_each_transaction(die)
    with pytest.raises(KeyboardInterrupt):
        RuleLoader().apply(taps.redirects(NEW), [], afresh=True)
    assert taps.served_as() == OLD
    RuleLoader().apply(taps.redirects(NEW), [], afresh=True)
    assert taps.served_as() == NEW
    assert taps.host.rules().count("chain tap_") == 3


def test_a_replacement_does_not_bring_back_a_table_that_a_stop_has_removed(
    taps, after_each_transaction
):
    loader, pending = RuleLoader(), [False, True]

    def stop():
        if pending and pending.pop(0):
            loader.close()
            loader.remove_table()

    after_each_transaction(stop)
    with pytest.raises(OSError, match="stopping"):
        loader.apply(taps.redirects(NEW), [], afresh=True)
    assert not pending
    assert TABLE not in taps.host.rules()


def test_a_removal_that_succeeds_at_the_second_try_is_not_reported_as_refused(taps, monkeypatch):
    loader, run, failures = RuleLoader(), system.run, ["nonsense"]
    loader.apply(taps.redirects(OLD), [], afresh=True)
    monkeypatch.setattr(
        system, "run", lambda *argv, text="": run(*argv, text=failures.pop() if failures else text)
    )
    assert loader.apply([], [OLD[1]], afresh=False) == {}
    assert not failures
    assert "tap1" not in taps.host.rules()


@pytest.mark.long
def test_nft_needs_under_50_mib_for_1000_taps(stack, tmp_path, monkeypatch):
    install.apt(*nft_memory.PACKAGES)
    memory, taps, loader = nft_memory.NftMemory(tmp_path), Taps(stack, 1000), RuleLoader()
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    redirects = taps.redirects(range(1, 1001))
    for afresh in True, True, False:
        assert loader.apply(redirects, [], afresh) == {}
    assert taps.served_as(["tap0", "tap999"]) == [1, 1000]
    assert loader.inspect() == (True, "")
    loader.apply([], range(1, 1001), afresh=False)
    assert nft_rules.TABLE in taps.host.rules()
    assert memory.peak_mib() < 50
