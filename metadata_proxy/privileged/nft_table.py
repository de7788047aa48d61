"""Generate the parts of host mode's nftables table that all taps share. No I/O.

Each tap's own chains are in `nft_rules`.
"""

from collections.abc import Iterable
from typing import NamedTuple

from metadata_proxy.privileged.nft_rules import FRAMES, METADATA_BIT, SOURCE_V4, STACK, TABLE
from metadata_proxy.privileged.system import checked

# The set that counts drops has an element for each mark that was seen within the timeout.
MAX_DROP_MARKS, DROP_TIMEOUT_SECONDS = 16_384, 3600

# Matches the reset that answers a SYN when nothing listens. The namespace can outlive its worker;
# with the reset dropped, a guest repeats its SYN until the next worker accepts it.
_REFUSAL = "tcp flags rst tcp sequence 0"


class TableContents(NamedTuple):
    """The names of everything in the table. A base chain is one that is hooked to a device."""

    base_chains: list[str]
    regular_chains: list[str]
    maps: list[str]
    sets: list[str]


def remove() -> str:
    return f"add table {TABLE}\ndelete table {TABLE}\n"


def create(drop_set: str) -> str:
    """The commands that add the table's shared chains, its maps and the set that counts drops.

    `drop` has a rule of its own, because a set that is full ends the rule that updates it.
    """
    return f"""table {TABLE} {{
        map by_mark {{ type ether_addr : verdict; }}
        map by_v4 {{ type ipv4_addr : verdict; }}
        map by_v6 {{ type ipv6_addr : verdict; }}
        set {drop_set} {{
            type mark; size {MAX_DROP_MARKS}; flags dynamic, timeout;
            timeout {DROP_TIMEOUT_SECONDS}s;
        }}
        chain over_limit {{
            tcp dport 80 meta mark set meta mark | {METADATA_BIT}
            update @{drop_set} {{ meta mark counter }}
            drop
        }}
        chain from_frames {{
            type filter hook ingress device "{FRAMES}" priority 0; policy drop;
        }}
        chain from_stack {{
            type filter hook ingress device "{STACK}" priority 0; policy drop;
            {_REFUSAL} drop
            ip daddr & {SOURCE_V4} | 10.0.0.0 vmap @by_v4
            ip6 daddr & ff00:ffff:ffff:ffff:: vmap @by_v6
        }}
    }}\n"""


def sign(ruleset_id: str) -> str:
    """Commands that stamp the ruleset ID on one short chain, where it is cheap to verify."""
    chain = f"{TABLE} from_frames"
    rule = f'ether saddr & ff:ff:00:ff:ff:ff vmap @by_mark comment "{ruleset_id}"'
    return f"flush chain {chain}\nadd rule {chain} {rule}\n"


def pause(pause_chain: str) -> str:
    """The commands that must precede paused chains, in a table of this or an earlier release."""
    chain = f"{TABLE} {pause_chain}"
    return f"add chain {TABLE} over_limit\nadd chain {chain}\nadd rule {chain} accept\n"


def require(pause_chain: str) -> str:
    """A command that changes nothing, and fails if something has deleted the chain."""
    return f"add rule {TABLE} {pause_chain} continue\n"


def resume(pause_chain: str, serials: Iterable[int], contents: TableContents) -> str:
    """The commands that resume the paused chains with these serials, and delete all others.

    `create` must follow in the same transaction.
    """
    kept = set(map(str, serials))
    base, regular = (
        [checked(name) for name in names if name.rpartition("_")[2] not in kept]
        for names in (contents.base_chains, contents.regular_chains)
    )
    # Older kernels delete a tap's base chain with the tap, which may happen at any moment.
    lines = [f"add chain {TABLE} {name}" for name in base]
    # Nothing can be deleted while a rule or a map's element still refers to it.
    emptied = dict.fromkeys([pause_chain, *base, *regular])
    lines += [f"flush chain {TABLE} {name}" for name in emptied]
    lines += [f"flush map {TABLE} {checked(name)}" for name in contents.maps]
    lines += [f"delete set {TABLE} {checked(name)}" for name in (*contents.maps, *contents.sets)]
    deleted = (name for name in emptied if name not in (pause_chain, "over_limit"))
    lines += [f"delete chain {TABLE} {name}" for name in deleted]
    return "\n".join([*lines, ""])
