"""Look for damage to host mode's rules, and for others' rules that take frames before ours do."""

import contextlib
import json
import random
import socket
import struct
from collections.abc import Sequence

from metadata_proxy.privileged import links, nft_rules, rule_conflicts, system
from metadata_proxy.privileged.nft_rules import TapRedirect

# What stops every guest shows on any tap, so a few are enough to rule it out.
_SAMPLED_TAPS = 3
_NETLINK_NETFILTER, _NFPROTO_NETDEV, _NFT_MSG_GETTABLE, _NLM_F_REQUEST = 12, 5, 0xA01, 1
_NLMSG_ERROR, _NFTA_TABLE_NAME, _NFTA_TABLE_FLAGS, _NFT_TABLE_F_DORMANT = 2, 1, 2, 1
_HEADERS = struct.Struct("=IHHIIB3x")


def is_table_active() -> bool:
    """False if it is gone or dormant. nft shows that flag only along with every tap's rules."""
    name = nft_rules.TABLE.split()[1].encode() + b"\0"
    attribute = struct.pack("=HH", 4 + len(name), _NFTA_TABLE_NAME) + name + bytes(-len(name) % 4)
    size = _HEADERS.size + len(attribute)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_NETFILTER) as kernel:
        head = _HEADERS.pack(size, _NFT_MSG_GETTABLE, _NLM_F_REQUEST, 1, 0, _NFPROTO_NETDEV)
        kernel.send(head + attribute)
        reply = kernel.recv(2**16)
    if _HEADERS.unpack_from(reply)[1] == _NLMSG_ERROR:
        return False
    flags = dict(links.attributes(reply[_HEADERS.size :])).get(_NFTA_TABLE_FLAGS, b"")
    return not int.from_bytes(flags) & _NFT_TABLE_F_DORMANT


def has_rules(redirect: TapRedirect, serial: int) -> bool:
    """Whether this tap's way in and its ways back are still in our table."""
    try:
        said = [system.run("nft", command) for command in nft_rules.show(redirect, serial)]
    except OSError:
        said = []
    if said and "iif !=" in said[0] and "vmap" in said[1]:
        return True
    return not links.read(redirect.index)  # Older kernels delete the chain of a tap that goes.


def obstacle(taps: Sequence[str]) -> str:
    """Names what keeps every guest's frames from us, or ours from them. Empty if nothing does."""
    sample = random.sample(taps, min(len(taps), _SAMPLED_TAPS))
    for find in _nftables_chain, _tc_filter:
        # A chain or tap may go while we look, and tc need not be installed.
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
        said = system.run("tc", "-json", "filter", "show", "dev", device, "ingress")
        return rule_conflicts.filter_takes_frames(json.loads(said or "[]"))

    taken = [*filter(is_taken, (nft_rules.FRAMES, nft_rules.STACK))]
    if not taken and all(map(is_taken, taps)):
        taken = [*taps]
    return f"a tc filter on {min(taken)}" if rule_conflicts.stops_every_guest(taken, taps) else ""
