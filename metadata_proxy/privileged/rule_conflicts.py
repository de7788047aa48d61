"""Find other programs' nftables chains and tc filters that intercept host mode's frames. No I/O.

Only rules that clearly block every guest count. A rule with any other condition, such as a source
address, may be a legitimate anti-spoofing rule.
"""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from metadata_proxy.privileged import nft_rules

_TABLE_OR_CHAIN = re.compile(
    r"table (?P<table>netdev \S+) \{|chain (?P<chain>[\w.-]+) \{\s+(?:comment .*\s+)?"
    r"type filter hook (?P<hook>\w+) devices? (?P<devices>.*) priority (?P<priority>-?\d+);"
)
_PORTS = re.compile(r"(udp|tcp|th) ([sd])port (\d+|\{[\d, ]+\})")
_TAKES_ALL = re.compile(
    r"((ip6? daddr (169\.254\.169\.254|255\.255\.255\.255|fe80::a9fe:a9fe|ff02::1:2)"
    r"|(meta l4proto|ip protocol) (udp|tcp)|(ether type|meta protocol) (ip|arp)"
    r'|counter packets \d+ bytes \d+|log( prefix "[^"]*")?) )*(drop|fwd to \S+)( comment .*)?'
)
_MAY_PASS = re.compile(r"\b(accept|return|jump|goto|vmap)\b")
_SERVER_PORTS = {"udp": {53, 67, 547}, "tcp": {53, 80}, "th": {53, 67, 80, 547}}
_CLIENT_PORTS = {68, 546}
_OUR_PROTOCOLS = ("all", "ip", "arp")
_SERVICE_VETHS = (nft_rules.FRAMES, nft_rules.STACK)


@dataclass(frozen=True)
class NftChain:
    """A chain, named with its family and table, that sees either requests or replies."""

    name: str
    devices: frozenset[str]
    sees_requests: bool


def chains_in_the_way(listing: str) -> Iterator[NftChain]:
    """Parse `nft -y list chains netdev` for other programs' chains that our frames must pass."""
    table = ""
    for found in _TABLE_OR_CHAIN.finditer(listing):
        table = found["table"] or table
        if found["table"] or table == nft_rules.TABLE:
            continue
        name, is_ingress = f"{table} {found['chain']}", found["hook"] == "ingress"
        devices = frozenset(re.findall(r"[\w.-]+", found["devices"]))
        veths, priority = devices & {*_SERVICE_VETHS}, int(found["priority"])
        if veths and (not is_ingress or priority <= 0):
            yield NftChain(name, veths, not is_ingress)
        if devices - veths and (not is_ingress or priority <= nft_rules.TAP_PRIORITY):
            yield NftChain(name, devices - veths, is_ingress)


def chain_takes_frames(listing: str, *, sees_requests: bool) -> bool:
    """From `nft list chain`, whether it drops or redirects a whole kind of our frames."""
    lines = [line.strip() for line in listing.splitlines()]
    for rule in (line for line in lines if not line.startswith(("table ", "chain ", "type "))):
        if _MAY_PASS.search(rule):
            return False
        is_ours = all(_has_our_port(each, sees_requests) for each in _PORTS.finditer(rule))
        if is_ours and _TAKES_ALL.fullmatch(" ".join(_PORTS.sub("", rule).split())):
            return True
    return "policy drop;" in listing


def _has_our_port(condition: re.Match[str], sees_requests: bool) -> bool:
    protocol, end, ports = condition.groups()
    ours = _SERVER_PORTS[protocol] if (end == "d") == sees_requests else _CLIENT_PORTS
    return bool(ours & {*map(int, re.findall(r"\d+", ports))})


def filter_takes_frames(filters: Sequence[Mapping[str, Any]]) -> bool:
    """From `tc -json filter show`, whether the first filter drops or redirects every frame."""
    for each in filters:
        options = each.get("options", {})
        if each.get("kind") == "u32" and "match" not in options:
            continue  # A u32 hash table; the actual filters follow it.
        # Frames reach any chain but 0 only by way of another filter.
        if options and not each.get("chain") and each.get("protocol") in _OUR_PROTOCOLS:
            matches_all = each["kind"] == "matchall" or options.get("match", {}).get("mask") == "0"
            return matches_all and any(map(_always_takes, options.get("actions", ())))
    return False


def _always_takes(action: Mapping[str, Any]) -> bool:
    """Whether a tc action takes every frame. A policer drops only those above its rate."""
    return (
        action.get("kind") in ("gact", "mirred")
        and action.get("prob", {}).get("random_type", "none") == "none"
        and action.get("control_action", {}).get("type") in ("drop", "stolen")
    )


def stops_every_guest(devices: Collection[str], taps: Collection[str]) -> bool:
    """Whether blocking these devices would cut off every tap."""
    return bool(taps) and (any(each in devices for each in _SERVICE_VETHS) or {*taps} <= {*devices})
