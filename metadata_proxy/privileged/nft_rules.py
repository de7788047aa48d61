"""Generate the nftables rules that redirect guests' requests to the service namespace. No I/O.

A rule, never the guest, records which tap a frame came from, by writing a redirect ID into it. In
frames for the worker's packet socket (ARP, NDP, DHCP), the ID is part of the destination MAC. In
packets for the namespace's IP stack (DNS, metadata), it is part of a private source address. That
address also encodes which server address the guest used, so that the reply can come from there
without connection tracking.
"""

import collections
import functools
import ipaddress
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from metadata_proxy.model.constants import (
    LOCALPORT_DEVICE,
    MAC,
    METADATA_V4,
    METADATA_V6,
    SERVER_MAC,
    SERVER_V4,
    SERVER_V6,
)
from metadata_proxy.privileged.system import checked

TABLE = "netdev metadata_proxy"
FRAMES, STACK = "mp-frames", "mp-stack"  # The veths to the packet socket and to the IP stack.

TAP_PRIORITY = -500
MAX_REDIRECT_ID = 2**24 - 2
# Limits per tap.
MAX_SERVERS, MAX_SOURCES = 64, 256
# Rate limits per tap. Bursts may be twice as large.
FRAMES_PER_SECOND = 100
CONNECTIONS_PER_SECOND = 200
PACKETS_PER_SECOND = 10_000
# The rate limits, by their labels in the metrics. A dropped packet's mark holds an index of these.
RATE_LIMITS = ("frame_rate", "packet_rate", "dns_rate", "connection_rate")
METADATA_BIT = 4  # Set in the mark of a dropped packet that was for metadata.

_REDIRECT_ID_BITS = 2**24 - 1
_INTERFACE_ID = "::ffff:ffff:ffff:ffff"
# The parts of a private address that do not depend on the server's number.
SOURCE_V4, SOURCE_V6 = "0.255.255.255", "ff00:ffff:ffff:ffff:ffff:ffff:ffff:ffff"


class ServerAddress(NamedTuple):
    """A server address that a tap's guest may use. Its `number` is unique on that tap."""

    address: str
    mac: str
    number: int


class AllowedSource(NamedTuple):
    """A MAC and address that may use DNS and metadata. In IPv6, `address` may be a whole /64."""

    mac: str
    address: str
    redirect_id: int


@dataclass(frozen=True)
class TapRedirect:
    """What to redirect from one tap: DHCP from `dhcp_macs`, the rest from the `sources`' MACs.

    `dhcp4` also enables DNS over IPv4. `dns6` is separate, since a SLAAC subnet has no DHCP. The
    helper receives servers and sources as plain tuples, so they are read by position. `gateways`
    are the servers for which the host's kernel answers ARP.
    """

    redirect_id: int
    tap: str
    index: int
    dhcp_macs: Sequence[str]
    sources: Sequence[AllowedSource]
    servers: Sequence[ServerAddress]
    dhcp4: bool
    dhcp6: bool
    dns6: bool
    metadata: bool
    queries_per_second: int
    gateways: Sequence[str] = ()
    router_solicitations: bool = False

    def __post_init__(self) -> None:
        checked(self.tap)
        numbers = [self.redirect_id, self.index, self.queries_per_second]
        numbers += [each[2] for each in (*self.sources, *self.servers)]
        macs = [*self.dhcp_macs, *self.macs(), *(mac for _, mac, _ in self.servers)]
        addresses = [*(each[1] for each in self.sources), *(each[0] for each in self.servers)]
        if not (
            (self.tap.startswith("tap") or LOCALPORT_DEVICE.fullmatch(self.tap))
            and self.sources
            and all(map(MAC.fullmatch, macs))
            and all(type(number) is int for number in numbers)
            and all(map(_is_address, addresses))
        ):
            raise ValueError("not a valid tap redirect")

    @classmethod
    def of(cls, fields: Mapping[str, Any]) -> "TapRedirect":
        """Rebuild a redirect from its `fields`, after JSON has turned the tuples into lists."""
        sequences = {
            "dhcp_macs": tuple(fields["dhcp_macs"]),
            "gateways": tuple(fields["gateways"]),
            "sources": tuple(AllowedSource(*each) for each in fields["sources"]),
            "servers": tuple(ServerAddress(*each) for each in fields["servers"]),
        }
        return cls(**{**fields, **sequences})

    def fields(self) -> dict[str, Any]:
        return dict(vars(self))

    def macs(self) -> list[str]:
        return list(dict.fromkeys(mac for mac, _, _ in self.sources))

    def neighbours(self) -> list[str]:
        """The addresses whose ARP requests and neighbour solicitations we answer."""
        needed = {"ip": self.dhcp4 or self.metadata, "ip6": self.dns6}
        return [
            address
            for address, _, _ in self.servers
            if (self.metadata if address == METADATA_V6 else needed[family(address)])
            if address not in self.gateways
        ]

    def dhcp_servers(self) -> list[str]:
        """The destinations of the DHCPv4 requests that we answer."""
        in_v4 = [address for address, _, _ in self.servers if family(address) == "ip"]
        return ["255.255.255.255", *in_v4] if self.dhcp4 else []

    def services(self) -> list[tuple[str, str, int]]:
        """The address, protocol and port of each service on the namespace's IP stack."""
        has_dns = {"ip": self.dhcp4, "ip6": self.dns6}
        found = [
            (address, protocol, 53)
            for address, _, _ in self.servers
            if address != METADATA_V6 and has_dns[family(address)]
            for protocol in ("udp", "tcp")
        ]
        return found + [(METADATA_V4, "tcp", 80), (METADATA_V6, "tcp", 80)] * self.metadata


@functools.lru_cache(256)  # Most of a tap's addresses are those of every tap on its network.
def _is_address(text: str) -> bool:
    """Whether this is an address or a CIDR without a scope. Other text raises ValueError."""
    return bool(ipaddress.ip_network(text)) and "%" not in text


def family(address: str) -> str:
    """The address's family as nftables names it."""
    return "ip6" if ":" in address else "ip"


def redirect_mac(redirect_id: int, server: int = 0) -> bytes:
    """The MAC that encodes a redirect ID. In a reply, `server` selects the source MAC."""
    return bytes([6, 0, server]) + redirect_id.to_bytes(3)


@functools.lru_cache(4096)  # Called three times for each request.
def redirect_id_of(peer: str) -> int:
    """The redirect ID encoded in a private source address."""
    address = ipaddress.ip_address(peer)
    return int(address) >> (64 if address.version == 6 else 0) & _REDIRECT_ID_BITS


def _private_v4(redirect_id: int, server: int = 0) -> str:
    return str(ipaddress.IPv4Address((10 + server) << 24 | redirect_id))


def _private_v6(redirect_id: int, server: int = 0) -> str:
    return str(ipaddress.IPv6Address((0xFD00 | server) << 112 | redirect_id << 64))


def _keys(each: TapRedirect) -> list[tuple[str, str]]:
    return [("by_mark", redirect_mac(each.redirect_id).hex(":"))] + [
        ("by_v6", _private_v6(redirect_id))
        if ":" in address
        else ("by_v4", _private_v4(redirect_id))
        for _, address, redirect_id in each.sources
    ]


def show(each: TapRedirect, serial: int) -> list[str]:
    """nft commands that list the tap's ingress chain, `from_stack` and the tap's map entries."""
    keys = [f"get element {TABLE} {name} {{ {key} }}" for name, key in dict(_keys(each)).items()]
    return [f"list chain {TABLE} tap_{serial}", f"list chain {TABLE} from_stack", "; ".join(keys)]


def _limit(each: TapRedirect, name: str, rate: int) -> str:
    mark = each.redirect_id << 3 | RATE_LIMITS.index(name)
    over = f"limit rate over {rate}/second burst {2 * rate} packets"
    return f"{over} meta mark set {mark} goto over_limit"


def parse_drop_mark(mark: int) -> tuple[int, str, bool]:
    """Return a dropped packet's redirect ID, its rate limit, and whether it was for metadata."""
    return mark >> 3, RATE_LIMITS[mark & 3], bool(mark & METADATA_BIT)


def _any_of(values: Sequence[str]) -> str:
    """A set of the values. Comparing each in turn could exceed a rule's 128 expressions."""
    return values[0] if len(values) == 1 else f"{{ {', '.join(values)} }}"


def add_chains(
    each: TapRedirect, serial: int, frames_index: int, stack_index: int, pause_chain: str = ""
) -> str:
    """The commands that add a tap's chains. `serial` names the chains, and is never reused.

    The chains redirect nothing for as long as `pause_chain`, if given, accepts every frame.
    """
    chains = {
        "frames": [
            _limit(each, "frame_rate", FRAMES_PER_SECOND),
            f"ether daddr set {redirect_mac(each.redirect_id).hex(':')} fwd to {frames_index}",
        ],
        "server": [
            f"{_to_namespace(address, number)} ether daddr set {SERVER_MAC} fwd to {stack_index}"
            for address, _, number in each.servers
        ],
        "stack": [
            _limit(each, "packet_rate", max(PACKETS_PER_SECOND, 4 * each.queries_per_second)),
            f"meta l4proto udp {_limit(each, 'dns_rate', each.queries_per_second)}",
            f"tcp flags syn {_limit(each, 'connection_rate', CONNECTIONS_PER_SECOND)}",
            *(
                f"ether saddr {mac} {_from_guest(address, redirect_id)} goto server_{serial}"
                for mac, address, redirect_id in each.sources
            ),
        ],
        "back": _replies(each, frames_index),
        "tap": [
            # Newer kernels hook a chain to whatever device takes the name next.
            f"iif != {each.index} accept",
            # Nearly all of a guest's traffic leaves the chain here.
            "tcp dport != 53 tcp dport != 80 accept",
            "udp dport != 53 udp dport != 67 udp dport != 547 accept",
            *([f"jump {pause_chain}"] if pause_chain else []),
            f"ether saddr != {_any_of(each.macs())} accept",
            "@ll,96,16 0x8100 accept",
            "@ll,96,16 0x88a8 accept",
            *(
                f"ether saddr {mac} udp dport != 53 accept"
                for mac in each.macs()
                if mac not in each.dhcp_macs
            ),
            *(f"{match} goto {chain}_{serial}" for match, chain in _matches(each)),
        ],
    }
    hooks = {"tap": f'{{ type filter hook ingress device "{each.tap}" priority {TAP_PRIORITY}; }}'}
    # Each command stands alone, because nft allocates half a MiB for every `table { ... }` block.
    lines = []
    for name, rules in chains.items():
        chain = f"{TABLE} {name}_{serial}"
        lines.append(f"add chain {chain} {hooks.get(name, '')}\n")
        lines += [f"add rule {chain} {rule}\n" for rule in rules]
    return "".join(lines)


def add_elements(taps: Iterable[tuple[TapRedirect, int]]) -> str:
    """The commands that lead replies to these taps' chains. Each tap comes with its serial."""
    by_map = collections.defaultdict(list)
    for each, serial in taps:
        for name, key in _keys(each):
            by_map[name].append(f"{key} : goto back_{serial}")
    return "".join(
        f"add element {TABLE} {name} {{ {', '.join(elements)} }}\n"
        for name, elements in by_map.items()
    )


def _matches(each: TapRedirect) -> list[tuple[str, str]]:
    frames = [
        f"icmpv6 type nd-neighbor-solicit @th,64,128 {int(ipaddress.IPv6Address(address)):#x}"
        if ":" in address
        else f"arp operation request arp daddr ip {address}"
        for address in each.neighbours()
    ]
    frames += [f"ip daddr {server} udp sport 68 udp dport 67" for server in each.dhcp_servers()]
    frames += ["ip6 daddr ff02::1:2 udp dport 547"] * each.dhcp6
    frames += ["icmpv6 type nd-router-solicit"] * each.router_solicitations
    stack = [f"{family(to)} daddr {to} {kind} dport {port}" for to, kind, port in each.services()]
    return [(match, "frames") for match in frames] + [(match, "stack") for match in stack]


def _from_guest(address: str, redirect_id: int) -> str:
    if ":" not in address:
        return f"ip saddr {address} ip saddr set {_private_v4(redirect_id)}"
    private = f"ip6 saddr & {_INTERFACE_ID} | {_private_v6(redirect_id)}"
    return f"ip6 saddr {address} ip6 saddr set {private}"


def _to_namespace(server: str, number: int) -> str:
    if ":" not in server:
        numbered = f"ip saddr & {SOURCE_V4} | {_private_v4(0, number)}"
        return f"ip daddr {server} ip saddr set {numbered} ip daddr set {SERVER_V4}"
    destination = server if server == METADATA_V6 else SERVER_V6
    numbered = f"ip6 saddr & {SOURCE_V6} | {_private_v6(0, number)}"
    return f"ip6 daddr {server} ip6 saddr set {numbered} ip6 daddr set {destination}"


def _replies(each: TapRedirect, frames_index: int) -> list[str]:
    to_tap = f"fwd to {each.index}"
    rules = [
        f"iif {frames_index} ether saddr {redirect_mac(each.redirect_id, number).hex(':')} "
        f"ether saddr set {mac} {to_tap}"
        for _, mac, number in each.servers
        if mac != SERVER_MAC
    ]
    rules.append(f"iif {frames_index} ether saddr set {SERVER_MAC} {to_tap}")
    for address, mac, number in each.servers:
        asked = f"{_private_v6(0, number)}/16" if ":" in address else f"{_private_v4(0, number)}/8"
        kind = family(address)
        rules.append(f"{kind} daddr {asked} {kind} saddr set {address} ether saddr set {mac}")
    for mac, address, redirect_id in each.sources:
        if ":" in address:
            prefix = ipaddress.IPv6Network((address.partition("/")[0], 64), strict=False)[0]
            match = f"ip6 daddr & ff00:ffff:ffff:ffff:: == {_private_v6(redirect_id)}"
            restore = f"ip6 daddr set ip6 daddr & {_INTERFACE_ID} | {prefix}"
        else:
            match = f"ip daddr & {SOURCE_V4} == {ipaddress.IPv4Address(redirect_id)}"
            restore = f"ip daddr set {address}"
        rules.append(f"{match} {restore} ether daddr set {mac} {to_tap}")
    return rules


def remove(each: TapRedirect, serial: int) -> str:
    lines = [f"delete element {TABLE} {name} {{ {key} }}" for name, key in _keys(each)]
    for name in "tap", "frames", "stack", "server", "back":
        # Older kernels have already deleted the chain of a device that is gone.
        lines += [f"{verb} chain {TABLE} {name}_{serial}" for verb in ("add", "flush", "delete")]
    return "\n".join([*lines, ""])
