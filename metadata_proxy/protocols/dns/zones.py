"""The names of a network's ports, and what they say of a query's name. No I/O."""

import contextlib
import enum
import ipaddress
import re
import socket
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from metadata_proxy.model import dns_names
from metadata_proxy.model.network import Subnet
from metadata_proxy.model.port import Cidr, Port
from metadata_proxy.protocols.dns import packet

# Each is looked at for every query for that name.
MAX_ADDRESSES_PER_NAME = 512

_ARPA = packet.name_from_text("arpa")
_OCTET, _NIBBLE = re.compile(rb"0|[1-9][0-9]{0,2}"), re.compile(rb"[0-9a-f]")


class AddressRecord(NamedTuple):
    """One address of a port, packed, with its full name."""

    address: bytes
    fqdn: bytes
    port_id: str


@dataclass(frozen=True)
class Zone:
    """`domains` hold ports' names directly. `non_terminals` are those and all above them."""

    by_name: Mapping[bytes, Sequence[AddressRecord]] = field(default_factory=dict)
    by_address: Mapping[bytes, AddressRecord] = field(default_factory=dict)
    domains: frozenset[bytes] = frozenset()
    non_terminals: frozenset[bytes] = frozenset()
    port_ids: frozenset[str] = frozenset()


def build(ports: Iterable[Port], domain: str) -> Zone:
    """A name that DNS cannot hold is left out, and the port keeps its others."""
    by_name: dict[bytes, tuple[AddressRecord, ...]] = {}
    by_address, port_ids = {}, set()
    for port in ports:
        port_ids.add(port.id)
        for each in dns_names.names(port, domain):
            if not (names := _valid(each.fqdn, each.hostname)):
                continue
            family = socket.AF_INET6 if ":" in each.address else socket.AF_INET
            host = AddressRecord(socket.inet_pton(family, each.address), names[0], port.id)
            by_address[host.address], alone = host, (host,)
            for name in set(names):
                if len(held := by_name.get(name, ())) < MAX_ADDRESSES_PER_NAME:
                    by_name[name] = held + alone
    domains = frozenset({*map(packet.parent, by_name), *_valid(domain)} - {packet.ROOT})
    above = frozenset(name for each in domains for name in packet.suffixes(each))
    return Zone(by_name, by_address, domains, above, frozenset(port_ids))


def _valid(*texts: str) -> list[bytes]:
    found = []
    for text in texts:
        with contextlib.suppress(ValueError):
            found.append(packet.name_from_text(text))
    return found


def reverse_prefix(name: bytes) -> Cidr | None:
    """The addresses that a name under in-addr.arpa or ip6.arpa stands for."""
    if not name.endswith(_ARPA) or len(labels := packet.labels(name)[::-1]) < 2:
        return None
    tree, digits = labels[:2], labels[2:]
    with contextlib.suppress(ValueError):
        if tree == [b"arpa", b"in-addr"] and all(map(_OCTET.fullmatch, digits)):
            return ipaddress.IPv4Network((bytes(map(int, digits)).ljust(4, b"\0"), 8 * len(digits)))
        if tree == [b"arpa", b"ip6"] and all(map(_NIBBLE.fullmatch, digits)):
            return ipaddress.IPv6Network(
                (int(b"".join(digits).ljust(32, b"0"), 16), 4 * len(digits))
            )
    return None


class MatchKind(enum.Enum):
    HOST = "A port has this name or address."
    NON_TERMINAL = "No port has it, but there are names beneath it (RFC 8020)."
    VACANT = "No port is known to have it, but a new one could."
    DEEP = "It is too far down in a local domain to be a port's, as a search list's tries are."
    OUTSIDE = "It is in no local domain or subnet."


class ZoneMatch(NamedTuple):
    """`on_this_host` says that the answer stands without Neutron."""

    kind: MatchKind
    hosts: Sequence[AddressRecord] = ()
    is_reverse: bool = False
    on_this_host: bool = False


def look_up(name: bytes, subnets: Sequence[Subnet], bound: Zone, fetched: Zone) -> ZoneMatch:
    """`bound` has the ports on this host, and wins. `fetched` has all ports, but may be old."""
    if prefix := reverse_prefix(name):
        return _look_up_address(prefix, subnets, bound, fetched)
    own, listed = bound.by_name.get(name, ()), fetched.by_name.get(name, ())
    others = [host for host in listed if _is_elsewhere(host, bound)]
    if own:
        # A list that predates our port may show the port that had its name before.
        shares_name = set(own) <= set(listed)
        return ZoneMatch(MatchKind.HOST, [*own, *others] if shares_name else own, on_this_host=True)
    if others:
        return ZoneMatch(MatchKind.HOST, others)
    if name in bound.non_terminals or name in fetched.non_terminals or name == _ARPA:
        return ZoneMatch(MatchKind.NON_TERMINAL)
    return ZoneMatch(_kind_of_miss(name, bound.domains, fetched.domains))


def _is_elsewhere(host: AddressRecord, bound: Zone) -> bool:
    return host.port_id not in bound.port_ids and host.address not in bound.by_address


def _kind_of_miss(name: bytes, some: Container[bytes], more: Container[bytes]) -> MatchKind:
    depth = -1
    for depth, each in enumerate(packet.suffixes(name)):
        if each in some or each in more:
            return MatchKind.VACANT if depth == 1 else MatchKind.DEEP
    return MatchKind.VACANT if depth == 0 else MatchKind.OUTSIDE


def _look_up_address(
    prefix: Cidr, subnets: Sequence[Subnet], bound: Zone, fetched: Zone
) -> ZoneMatch:
    is_whole = prefix.prefixlen == prefix.max_prefixlen
    if is_whole:
        address = prefix.network_address.packed
        if host := bound.by_address.get(address):
            return ZoneMatch(MatchKind.HOST, [host], is_reverse=True, on_this_host=True)
        if (host := fetched.by_address.get(address)) and _is_elsewhere(host, bound):
            return ZoneMatch(MatchKind.HOST, [host], is_reverse=True)
    first = prefix.network_address
    if any(first in each.cidr or each.cidr.network_address in prefix for each in subnets):
        return ZoneMatch(MatchKind.VACANT if is_whole else MatchKind.NON_TERMINAL, is_reverse=True)
    return ZoneMatch(MatchKind.OUTSIDE)
