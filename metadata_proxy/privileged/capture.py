"""The nftables rules that lead a guest's frames to the gate and back. No I/O.

A rule, never the guest, says which tap a frame came from: it writes the tap's `slot` into the
frame, as a MAC for the responder, or as a private source address for the gate's own IP stack.
"""

import functools
import ipaddress
from collections.abc import Sequence
from dataclasses import dataclass

from metadata_proxy.forms import MAC, METADATA_V4, METADATA_V6
from metadata_proxy.privileged.system import checked

TABLE = "netdev metadata_proxy"
FRAMES, STACK = "mp-frames", "mp-stack"

# The same on every host, so that a guest which moves finds its server and caches still valid.
SERVER_MAC = "02:00:a9:fe:a9:fe"
SERVER_V4, SERVER_V6 = METADATA_V4, "fe80::a9fe:a9fd"

MAX_SLOT = 2**24 - 2
MARK_PREFIX = b"\x06\0\0"
# For each tap: a second's worth, with bursts of twice that.
FRAMES_PER_SECOND = 100
QUERIES_PER_SECOND = 200
CONNECTIONS_PER_SECOND = 200
PACKETS_PER_SECOND = 10_000

_PRIVATE_V4, _PRIVATE_V6 = 10 << 24, 0xFD << 120
_INTERFACE_ID = "::ffff:ffff:ffff:ffff"


@dataclass(frozen=True)
class Diversion:
    """`addresses` pairs each of the port's IPv4 addresses with a slot of its own."""

    slot: int
    tap: str
    index: int
    mac: str
    addresses: Sequence[tuple[str, int]]
    dhcp4: bool
    dhcp6: bool
    metadata: bool

    def __post_init__(self) -> None:
        checked(self.tap)
        numbers = [self.slot, self.index, *(slot for _, slot in self.addresses)]
        is_a_guests = self.tap.startswith("tap") and MAC.fullmatch(self.mac)
        if not is_a_guests or not all(type(number) is int for number in numbers):
            raise ValueError("not a diversion")
        for address, _ in self.addresses:
            ipaddress.IPv4Address(address)


def mark(slot: int) -> bytes:
    return MARK_PREFIX + slot.to_bytes(3)


@functools.lru_cache(4096)  # Each request asks three times.
def slot_of(peer: str) -> int:
    """The slot that a private address stands for."""
    address = ipaddress.ip_address(peer)
    if address.version == 4:
        return int(address) ^ _PRIVATE_V4
    return (int(address) ^ _PRIVATE_V6) >> 64


def _private_v4(slot: int) -> str:
    return str(ipaddress.IPv4Address(_PRIVATE_V4 | slot))


def _private_v6(slot: int) -> str:
    return str(ipaddress.IPv6Address(_PRIVATE_V6 | slot << 64))


def remove_table() -> str:
    return f"add table {TABLE}\ndelete table {TABLE}\n"


def new_table() -> str:
    return f"""{remove_table()}table {TABLE} {{
        map by_mark {{ type ether_addr : verdict; }}
        map by_v4 {{ type ipv4_addr : verdict; }}
        map by_v6 {{ type ipv6_addr : verdict; }}
        chain from_frames {{
            type filter hook ingress device "{FRAMES}" priority 0; policy drop;
        }}
        chain from_stack {{
            type filter hook ingress device "{STACK}" priority 0; policy drop;
            ip daddr vmap @by_v4
            ip6 daddr & ffff:ffff:ffff:ffff:: vmap @by_v6
        }}
    }}\n"""


def sign(edition: str) -> str:
    """Ends each transaction, so that one short chain tells whether the table is current."""
    chain = f"{TABLE} from_frames"
    return f'flush chain {chain}\nadd rule {chain} ether saddr vmap @by_mark comment "{edition}"\n'


def _keys(each: Diversion) -> list[tuple[str, str]]:
    keys = [("by_mark", mark(each.slot).hex(":")), ("by_v6", _private_v6(each.slot))]
    return keys + [("by_v4", _private_v4(slot)) for _, slot in each.addresses]


def _limit(rate: int) -> str:
    return f"limit rate over {rate}/second burst {2 * rate} packets counter drop"


def add(each: Diversion, serial: int, frames_index: int, stack_index: int) -> str:
    """`serial` names the chains, and is never used again."""
    to_stack = f"ether daddr set {SERVER_MAC} fwd to {stack_index}"
    to_tap = f"ether daddr set {each.mac} fwd to {each.index}"
    private_v6 = _private_v6(each.slot)
    chains = {
        "frames": [
            _limit(FRAMES_PER_SECOND),
            f"ether daddr set {mark(each.slot).hex(':')} fwd to {frames_index}",
        ],
        "stack": [
            _limit(PACKETS_PER_SECOND),
            f"meta l4proto udp {_limit(QUERIES_PER_SECOND)}",
            f"tcp flags syn {_limit(CONNECTIONS_PER_SECOND)}",
            *(f"ip saddr {a} ip saddr set {_private_v4(n)} {to_stack}" for a, n in each.addresses),
            f"ip6 saddr fe80::/64 ip6 saddr set ip6 saddr & {_INTERFACE_ID} | {private_v6} "
            + to_stack,
        ],
        "back": [
            f"iif {frames_index} ether saddr set {SERVER_MAC} fwd to {each.index}",
            *(f"ip daddr {_private_v4(n)} ip daddr set {a} {to_tap}" for a, n in each.addresses),
            f"ip6 daddr set ip6 daddr & {_INTERFACE_ID} | fe80:: {to_tap}",
        ],
        "tap": [
            f'type filter hook ingress device "{each.tap}" priority -500;',
            # Newer kernels hook a chain to whatever device takes the name next.
            f"iif != {each.index} accept",
            f"ether saddr != {each.mac} accept",
            "@ll,96,16 0x8100 accept",
            "@ll,96,16 0x88a8 accept",
            *(f"{match} goto {chain}_{serial}" for match, chain in _matches(each)),
        ],
    }
    body = "".join(
        f"chain {name}_{serial} {{\n" + "\n".join(rules) + "\n}\n" for name, rules in chains.items()
    )
    return f"table {TABLE} {{\n{body}}}\n" + "".join(
        f"add element {TABLE} {name} {{ {key} : goto back_{serial} }}\n"
        for name, key in _keys(each)
    )


def _matches(each: Diversion) -> list[tuple[str, str]]:
    def solicits(address: str) -> tuple[str, str]:
        target = int(ipaddress.IPv6Address(address))
        return f"icmpv6 type nd-neighbor-solicit @th,64,128 {target:#x}", "frames"

    found = []
    if each.dhcp4 or each.metadata:
        found.append((f"arp operation request arp daddr ip {SERVER_V4}", "frames"))
    if each.dhcp4:
        for server in "255.255.255.255", SERVER_V4:
            found.append((f"ip daddr {server} udp sport 68 udp dport 67", "frames"))
        found += [(f"ip daddr {SERVER_V4} {kind} dport 53", "stack") for kind in ("udp", "tcp")]
    if each.dhcp6:
        found += [("ip6 daddr ff02::1:2 udp dport 547", "frames"), solicits(SERVER_V6)]
        found += [(f"ip6 daddr {SERVER_V6} {kind} dport 53", "stack") for kind in ("udp", "tcp")]
    if each.metadata:
        found += [(f"ip daddr {SERVER_V4} tcp dport 80", "stack"), solicits(METADATA_V6)]
        found.append((f"ip6 daddr {METADATA_V6} tcp dport 80", "stack"))
    return found


def remove(each: Diversion, serial: int) -> str:
    lines = [f"delete element {TABLE} {name} {{ {key} }}" for name, key in _keys(each)]
    for name in "tap", "frames", "stack", "back":
        # Older kernels have already deleted the chain of a device that is gone.
        lines += [f"{verb} chain {TABLE} {name}_{serial}" for verb in ("add", "flush", "delete")]
    return "\n".join([*lines, ""])


def switch_flows(each: Diversion) -> list[str]:
    """What a userspace switch must drop: it reads a tap before nftables has taken its frames."""

    def in_v4(kind: str, port: int) -> list[str]:
        return [f"{kind},nw_src={a},nw_dst={SERVER_V4},tp_dst={port}" for a, _ in each.addresses]

    def in_v6(kind: str, server: str, port: int) -> str:
        return f"{kind}6,ipv6_src=fe80::/64,ipv6_dst={server},tp_dst={port}"

    found = []
    if each.dhcp4 or each.metadata:
        found.append(f"arp,arp_op=1,arp_tpa={SERVER_V4}")
    if each.dhcp4:
        found += [f"udp,nw_dst={to},tp_src=68,tp_dst=67" for to in ("255.255.255.255", SERVER_V4)]
        found += in_v4("udp", 53) + in_v4("tcp", 53)
    if each.dhcp6:
        found.append("udp6,ipv6_dst=ff02::1:2,tp_dst=547")
        found += [in_v6(kind, SERVER_V6, 53) for kind in ("udp", "tcp")]
        found.append(f"icmp6,icmp_type=135,nd_target={SERVER_V6}")
    if each.metadata:
        found += [*in_v4("tcp", 80), in_v6("tcp", METADATA_V6, 80)]
        found.append(f"icmp6,icmp_type=135,nd_target={METADATA_V6}")
    return [f"in_port={each.tap},dl_src={each.mac},vlan_tci=0,{match}" for match in found]
