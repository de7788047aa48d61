"""Index the DNS names of a network's ports, and look up a query's name in them. No I/O."""

import binascii
import contextlib
import enum
import ipaddress
import re
import socket
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import NamedTuple

from metadata_proxy.model import dns_names
from metadata_proxy.model.network import Subnet
from metadata_proxy.model.port import Cidr, Port
from metadata_proxy.protocols.dns import packet

# Every query for a name goes through all its addresses, so their number is limited.
MAX_ADDRESSES_PER_NAME = 512

_ARPA = packet.name_from_text("arpa")
_OCTET, _NIBBLE = re.compile(rb"0|[1-9][0-9]{0,2}"), re.compile(rb"[0-9a-f]")
_LABEL_OF_OCTET = rb"\x01\d|\x02[1-9]\d|\x03(?:1\d\d|2[0-4]\d|25[0-5])"
_REVERSE_V4 = re.compile(b"(%b)" % _LABEL_OF_OCTET * 4 + rb"\x07in-addr\x04arpa\x00")
_REVERSE_V6 = re.compile(rb"(?:\x01[0-9a-f]){32}\x03ip6\x04arpa\x00")
_OCTETS = {packet.name_from_text(str(number))[:-1]: number for number in range(256)}


class AddressRecord(NamedTuple):
    """One address of a port, packed, with its full name."""

    address: bytes
    fqdn: bytes
    port_id: str


@dataclass(frozen=True)
class Zone:
    """The names of one network's ports.

    `domains` are the direct parents of those names. `non_terminals` adds all their ancestors.
    """

    by_name: Mapping[bytes, Sequence[AddressRecord]] = field(default_factory=dict)
    by_address: Mapping[bytes, AddressRecord] = field(default_factory=dict)
    domains: Set[bytes] = frozenset()
    non_terminals: Set[bytes] = frozenset()
    port_ids: frozenset[str] = frozenset()


def build(ports: Iterable[Port], domain: str) -> Zone:
    """Index the ports. An invalid DNS name is left out, and its port keeps its other names."""
    by_name: dict[bytes, tuple[AddressRecord, ...]] = {}
    by_address, port_ids = {}, set()
    for port in ports:
        port_ids.add(port.id)
        for host, names in _records(port, domain):
            by_address[host.address], alone = host, (host,)
            for name in names:
                if len(held := by_name.get(name, ())) < MAX_ADDRESSES_PER_NAME:
                    by_name[name] = held + alone
    domains = frozenset({*map(packet.parent, by_name), *_valid(domain)} - {packet.ROOT})
    above = frozenset(name for each in domains for name in packet.suffixes(each))
    return Zone(by_name, by_address, domains, above, frozenset(port_ids))


def _records(port: Port, domain: str) -> Iterator[tuple[AddressRecord, set[bytes]]]:
    for each in dns_names.names(port, domain):
        if names := _valid(each.fqdn, each.hostname):
            family = socket.AF_INET6 if ":" in each.address else socket.AF_INET
            yield AddressRecord(socket.inet_pton(family, each.address), names[0], port.id), {*names}


class ZoneIndex:
    """A zone that changes one port at a time. Another thread may look up names meanwhile."""

    def __init__(self, domain: str) -> None:
        self._domain = domain
        self._by_name: dict[bytes, tuple[AddressRecord, ...]] = {}
        self._by_address: dict[bytes, AddressRecord] = {}
        # Records that wait for another to go: a full name's, and an address's older ones.
        self._surplus: dict[bytes, dict[AddressRecord, None]] = {}
        self._hidden: dict[bytes, list[AddressRecord]] = {}
        # The number of names in each domain, and of domains at or beneath each non-terminal.
        self._domains, self._non_terminals = Counter[bytes](), Counter[bytes]()
        self.zone = Zone(
            self._by_name, self._by_address, self._domains.keys(), self._non_terminals.keys()
        )
        for each in _valid(domain):
            self._count_domain(each, 1)

    def replace(self, old: Port | None, new: Port | None) -> None:
        """The names that both have are never missing, not even for a moment."""
        before, after = (dict(_records(each, self._domain)) if each else {} for each in (old, new))
        for host, names in after.items():
            if host not in before:
                self._add_address(host)
            for name in names - before.get(host, set()):
                self._add_name(name, host)
        for host, names in before.items():
            if host not in after:
                self._remove_address(host)
            for name in names - after.get(host, set()):
                self._remove_name(name, host)

    def _add_address(self, host: AddressRecord) -> None:
        if earlier := self._by_address.get(host.address):
            self._hidden.setdefault(host.address, []).append(earlier)
        self._by_address[host.address] = host

    def _remove_address(self, host: AddressRecord) -> None:
        held = [*self._hidden.pop(host.address, ()), self._by_address[host.address]]
        held.remove(host)
        if not held:
            del self._by_address[host.address]
            return
        self._by_address[host.address] = held.pop()
        if held:
            self._hidden[host.address] = held

    def _add_name(self, name: bytes, host: AddressRecord) -> None:
        if not (held := self._by_name.get(name, ())):
            self._count_domain(packet.parent(name), 1)
        if len(held) < MAX_ADDRESSES_PER_NAME:
            self._by_name[name] = (*held, host)
        else:
            self._surplus.setdefault(name, {})[host] = None

    def _remove_name(self, name: bytes, host: AddressRecord) -> None:
        surplus = self._surplus.pop(name, {})
        if host in surplus:
            del surplus[host]
        else:
            rest = [each for each in self._by_name[name] if each != host]
            if rest := [*rest, surplus.popitem()[0]] if surplus else rest:
                self._by_name[name] = tuple(rest)
            else:
                del self._by_name[name]
                self._count_domain(packet.parent(name), -1)
        if surplus:
            self._surplus[name] = surplus

    def _count_domain(self, domain: bytes, change: int) -> None:
        if domain != packet.ROOT and _count(self._domains, domain, change):
            for name in packet.suffixes(domain):
                _count(self._non_terminals, name, change)


def _count(counts: Counter[bytes], key: bytes, change: int) -> bool:
    """Returns whether the key has appeared or disappeared."""
    counts[key] += change
    if not (count := counts[key]):
        del counts[key]
    return count in (0, change)


def _valid(*texts: str) -> list[bytes]:
    found = []
    for text in texts:
        with contextlib.suppress(ValueError):
            found.append(packet.name_from_text(text))
    return found


def reverse_address(name: bytes) -> bytes | None:
    """The packed address whose reverse name this is. It is much faster than `reverse_prefix`."""
    if found := _REVERSE_V4.fullmatch(name):
        return bytes(map(_OCTETS.__getitem__, found.group(4, 3, 2, 1)))
    return binascii.a2b_hex(name[63:0:-2]) if _REVERSE_V6.fullmatch(name) else None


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
    NON_TERMINAL = "No port has this name, but there are names beneath it (RFC 8020)."
    VACANT = "No known port has this name, but a new one could."
    DEEP = "It is too deep in a local domain to be a port's. Search lists produce such names."
    OUTSIDE = "It is in no local domain or subnet."


# Reading a member from its class takes a tenth as long as a whole lookup.
HOST, NON_TERMINAL, VACANT, DEEP, OUTSIDE = MatchKind


@dataclass(slots=True)
class ZoneMatch:
    """A lookup's result. `on_this_host` means that a local port matched, so no fetch is awaited."""

    kind: MatchKind
    hosts: Sequence[AddressRecord] = ()
    is_reverse: bool = False
    on_this_host: bool = False


_NON_TERMINAL, _VACANT, _DEEP, _OUTSIDE = map(ZoneMatch, (NON_TERMINAL, VACANT, DEEP, OUTSIDE))


def look_up(name: bytes, subnets: Sequence[Subnet], local: Zone, fetched: Zone) -> ZoneMatch:
    """Look up a name in two zones.

    `local` holds the ports on this host and takes precedence. `fetched` holds all the network's
    ports, but may be out of date.
    """
    if name.endswith(_ARPA) and (match := _look_up_reverse(name, subnets, local, fetched)):
        return match
    local_hosts, listed = local.by_name.get(name), fetched.by_name.get(name, ())
    if local_hosts:
        # A zone fetched before the local port existed may list an earlier owner of its name.
        if local_hosts != listed and set(local_hosts) <= set(listed):
            local_hosts = [*local_hosts, *(each for each in listed if _is_elsewhere(each, local))]
        return ZoneMatch(HOST, local_hosts, False, True)
    if listed and (others := [host for host in listed if _is_elsewhere(host, local)]):
        return ZoneMatch(HOST, others)
    if name in local.non_terminals or name in fetched.non_terminals or name == _ARPA:
        return _NON_TERMINAL
    return _miss(name, local.domains, fetched.domains)


def _is_elsewhere(host: AddressRecord, local: Zone) -> bool:
    return host.port_id not in local.port_ids and host.address not in local.by_address


def _miss(
    name: bytes, local_domains: Container[bytes], fetched_domains: Container[bytes]
) -> ZoneMatch:
    depth = 0
    while size := name[0]:
        if name in local_domains or name in fetched_domains:
            return _VACANT if depth == 1 else _DEEP
        name = name[1 + size :]
        depth += 1
    return _VACANT if depth == 1 else _OUTSIDE


def _look_up_reverse(
    name: bytes, subnets: Sequence[Subnet], local: Zone, fetched: Zone
) -> ZoneMatch | None:
    """Return None if the name stands for no address or prefix."""
    if address := reverse_address(name):
        if host := local.by_address.get(address):
            return ZoneMatch(HOST, (host,), True, True)
        if (host := fetched.by_address.get(address)) and _is_elsewhere(host, local):
            return ZoneMatch(HOST, (host,), True)
        parsed = ipaddress.ip_address(address)
        is_local = any(parsed in each.cidr for each in subnets)
        return ZoneMatch(VACANT, is_reverse=True) if is_local else _OUTSIDE
    if not (prefix := reverse_prefix(name)):
        return None
    first = prefix.network_address
    is_local = any(first in each.cidr or each.cidr.network_address in prefix for each in subnets)
    return ZoneMatch(NON_TERMINAL, is_reverse=True) if is_local else _OUTSIDE
