"""Check that host mode's nftables rules are intact, and that no other rule takes its frames."""

import contextlib
import json
import random
from collections.abc import Iterator, Sequence

from metadata_proxy.privileged import links, nft_rules, nft_socket, rule_conflicts, system
from metadata_proxy.privileged.nft_rules import TapRedirect
from metadata_proxy.privileged.nft_table import TableContents

# A rule that blocks every guest shows on any tap, so sampling a few taps can rule it out.
_SAMPLED_TAPS = 3
_NFT_MSG_GETTABLE, _NFTA_TABLE_NAME, _NFTA_TABLE_FLAGS, _NFT_TABLE_F_DORMANT = 0xA01, 1, 2, 1
_NFT_MSG_GETCHAIN, _NFTA_CHAIN_NAME, _NFTA_CHAIN_HOOK = 0xA04, 3, 4
_NFT_MSG_GETSET, _NFTA_SET_NAME, _NFTA_SET_FLAGS = 0xA0A, 2, 3
_NFT_SET_ANONYMOUS, _NFT_SET_MAP = 1, 8


def is_table_active() -> bool:
    """Whether the table exists and is not dormant. Uses netlink, as nft would list every rule."""
    with nft_socket.request(_NFT_MSG_GETTABLE, {_NFTA_TABLE_NAME: nft_socket.TABLE_NAME}) as kernel:
        kind, body = next(nft_socket.replies(kernel))
    if kind == nft_socket.NLMSG_ERROR:
        return False
    flags = dict(links.attributes(body[nft_socket.FAMILY_BYTES :])).get(_NFTA_TABLE_FLAGS, b"")
    return not int.from_bytes(flags) & _NFT_TABLE_F_DORMANT


def table_contents() -> TableContents:
    """List the names of the table's chains, sets and maps, whoever has added them."""
    found = TableContents([], [], [], [])
    for name, chain in _named(_NFT_MSG_GETCHAIN, _NFTA_CHAIN_NAME):
        (found.base_chains if _NFTA_CHAIN_HOOK in chain else found.regular_chains).append(name)
    for name, each in _named(_NFT_MSG_GETSET, _NFTA_SET_NAME):
        if not (flags := int.from_bytes(each.get(_NFTA_SET_FLAGS, b""))) & _NFT_SET_ANONYMOUS:
            (found.maps if flags & _NFT_SET_MAP else found.sets).append(name)
    return found


def _named(kind: int, name_attribute: int) -> Iterator[tuple[str, dict[int, bytes]]]:
    for each in nft_socket.dump(kind, {_NFTA_TABLE_NAME: nft_socket.TABLE_NAME}):
        # The kernel may list the chains of every table.
        if each[_NFTA_TABLE_NAME].rstrip(b"\0") == nft_socket.TABLE_NAME.encode():
            yield each[name_attribute].rstrip(b"\0").decode(errors="replace"), each


def has_rules(redirect: TapRedirect, serial: int) -> bool:
    """Whether this tap's rules for requests and for replies are still in the table."""
    try:
        output = [system.run("nft", command) for command in nft_rules.show(redirect, serial)]
    except OSError:
        output = []
    if output and "iif !=" in output[0] and "vmap" in output[1]:
        return True
    return not links.read(redirect.index)  # Older kernels delete a removed tap's chain.


def obstacle(taps: Sequence[str]) -> str:
    """Name the chain or tc filter that blocks all guests' requests or replies; "" if none does."""
    sample = random.sample(taps, min(len(taps), _SAMPLED_TAPS))
    for find in _nftables_chain, _tc_filter:
        # A chain or tap may disappear meanwhile, and tc may not be installed.
        with contextlib.suppress(OSError, ValueError):
            if find(sample) and (found := find(taps)):
                return found
    return ""


def _nftables_chain(taps: Sequence[str]) -> str:
    taken: dict[str, str] = {}
    for chain in rule_conflicts.chains_in_the_way(system.run("nft", "-y", "list chains netdev")):
        if devices := chain.devices & {*taps, nft_rules.FRAMES, nft_rules.STACK}:
            listing = system.run("nft", f"list chain {chain.name}")
            if rule_conflicts.chain_takes_frames(listing, sees_requests=chain.sees_requests):
                taken |= dict.fromkeys(devices, chain.name)
    is_total = rule_conflicts.stops_every_guest(taken, taps)
    return f"the nftables chain `{min(taken.values())}`" if is_total else ""


def _tc_filter(taps: Sequence[str]) -> str:
    def is_taken(device: str) -> bool:
        output = system.run("tc", "-json", "filter", "show", "dev", device, "ingress")
        return rule_conflicts.filter_takes_frames(json.loads(output or "[]"))

    taken = [*filter(is_taken, (nft_rules.FRAMES, nft_rules.STACK))]
    if not taken and all(map(is_taken, taps)):
        taken = [*taps]
    return f"a tc filter on {min(taken)}" if rule_conflicts.stops_every_guest(taken, taps) else ""
