"""Answer a DHCPv6 message (RFC 8415, sections 16 and 18.3). No I/O, and no lease database."""

import ipaddress
import socket

from metadata_proxy.model.errors import MalformedPacket
from metadata_proxy.protocols.dhcp import packet6, policy, values
from metadata_proxy.protocols.dhcp.dhcp_guest import DhcpGuest
from metadata_proxy.protocols.dhcp.extra_opts import DhcpOption
from metadata_proxy.protocols.dhcp.lease_times import FOREVER, lease_seconds
from metadata_proxy.protocols.dhcp.packet6 import Dhcp6Message, Options

MAX_ASSOCIATIONS = 8
# The UDP payload that fits in IPv6's minimum MTU.
_MAX_REPLY_BYTES = 1232

_SUCCESS, _NO_ADDRESSES, _NO_BINDING, _NOT_ON_LINK, _NO_PREFIXES = 0, 2, 3, 4, 6
_TO_ANY_SERVER = (packet6.SOLICIT, packet6.CONFIRM, packet6.REBIND)
_TO_ONE_SERVER = (packet6.REQUEST, packet6.DECLINE)
# Each kind of identity association, and where the options inside it begin.
_ASSOCIATIONS = {packet6.ASSOCIATION: 12, packet6.TEMPORARY: 4, packet6.PREFIXES: 12}
# In an option's value, these stand for the server's global, unique local and link-local address, as
# in dnsmasq.
_SERVER_PLACEHOLDERS = [ipaddress.IPv6Address(each).packed for each in ("::", "fd00::", "fe80::")]
_SHORTEST_REFRESH = 600


def answer(message: Dhcp6Message, guest: DhcpGuest) -> bytes | None:
    duid = guest.identity.duid
    if not (guest.has_dhcp(6) and _is_for_server(message, duid, guest.identity.has_peers)):
        return None
    kind, options = packet6.REPLY, [(packet6.SERVER_ID, message.first(packet6.SERVER_ID) or duid)]
    if client := message.first(packet6.CLIENT_ID):
        options.insert(0, (packet6.CLIENT_ID, client))
    if message.kind in (packet6.RELEASE, packet6.DECLINE):
        options.append(_status(_SUCCESS))
    elif message.kind == packet6.CONFIRM:
        if not (held := _all_addresses_in(message)):
            return None
        # A port's address can change within the same subnet. The guest must then start over.
        assigned = {address for group in _addresses_of(guest) for address in group}
        options.append(_status(_SUCCESS if assigned.issuperset(held) else _NOT_ON_LINK))
    else:
        if message.kind == packet6.SOLICIT and message.first(packet6.RAPID_COMMIT) is None:
            kind = packet6.ADVERTISE
            options.append((packet6.PREFERENCE, b"\0"))
        elif message.kind == packet6.SOLICIT:
            options.append((packet6.RAPID_COMMIT, b""))
        options += [*_assignments(message, guest), *_settings(message, guest)]
    reply = bytes([kind]) + message.transaction
    for encoded in (packet6.option(code, value) for code, value in options):
        if len(reply) + len(encoded) <= _MAX_REPLY_BYTES:
            reply += encoded
    return reply


def _is_for_server(message: Dhcp6Message, duid: bytes, has_peers: bool) -> bool:
    client, server = message.first(packet6.CLIENT_ID), message.first(packet6.SERVER_ID)
    if max(len(client or b""), len(server or b"")) > 130:
        raise MalformedPacket("a DUID is too long")
    if message.kind == packet6.INFORMATION_REQUEST:
        has_association = any(code in _ASSOCIATIONS for code, _ in message.options)
        return server in (None, duid) and not has_association
    if message.kind in _TO_ANY_SERVER:
        return bool(client) and server is None
    # In host mode, the server that gave the lease no longer receives these messages.
    if message.kind in (packet6.RENEW, packet6.RELEASE):
        return bool(client and server) and (server == duid or not has_peers)
    return message.kind in _TO_ONE_SERVER and bool(client) and server == duid


def _status(code: int) -> tuple[int, bytes]:
    return packet6.STATUS, code.to_bytes(2)


def _associations(message: Dhcp6Message) -> Options:
    found = [pair for pair in message.options if pair[0] in _ASSOCIATIONS]
    if any(len(body) < _ASSOCIATIONS[code] for code, body in found):
        raise MalformedPacket("an identity association is cut short")
    return found[:MAX_ASSOCIATIONS]


def _all_addresses_in(message: Dhcp6Message) -> list[bytes]:
    return [address for each in _associations(message) for address in _addresses_in(*each)]


def _addresses_in(kind: int, body: bytes) -> list[bytes]:
    inner = packet6.parse_options(body[_ASSOCIATIONS[kind] :])
    return [value[:16] for code, value in inner if code == packet6.ADDRESS and len(value) >= 24]


def _addresses_of(guest: DhcpGuest) -> list[list[bytes]]:
    """Return the port's DHCPv6 addresses, grouped by subnet."""
    groups: dict[str, list[bytes]] = {}
    for subnet_id, name in guest.offer.leases:
        if subnet_id in guest.subnets and ":" in name.address:
            groups.setdefault(subnet_id, []).append(socket.inet_pton(socket.AF_INET6, name.address))
    return list(groups.values())


def _assignments(message: Dhcp6Message, guest: DhcpGuest) -> Options:
    """Give each identity association one free address per subnet, preferring one that it holds."""
    free, found = _addresses_of(guest), []
    seconds = lease_seconds(guest.dhcp_settings)
    renewing = message.kind in (packet6.RENEW, packet6.REBIND)
    taken = _all_addresses_in(message)
    for code, body in _associations(message):
        held = _addresses_in(code, body)[:MAX_ASSOCIATIONS]
        if status := _refusal(code, held if message.kind == packet6.REQUEST else [], guest):
            head = body[:4].ljust(_ASSOCIATIONS[code], b"\0")
            found.append((code, head + packet6.option(*_status(status))))
            continue
        choices = (
            [a for a in group if a in held] or [a for a in group if a not in taken]
            for group in free
        )
        # If there are several, give the last, as dnsmasq does.
        given = [some[-1] for some in choices if some]
        free = [[address for address in group if address not in given] for group in free]
        inner = [_lifetime(address, seconds) for address in given]
        if renewing:
            inner += [_lifetime(address, 0) for address in held if address not in given]
        if not inner:
            inner.append(_status(_NO_BINDING if renewing else _NO_ADDRESSES))
        found.append((code, body[:4] + _timers(seconds if given else 0) + packet6.options(inner)))
    return found


def _refusal(kind: int, requested: list[bytes], guest: DhcpGuest) -> int | None:
    if kind != packet6.ASSOCIATION:
        return _NO_PREFIXES if kind == packet6.PREFIXES else _NO_ADDRESSES
    for address in map(ipaddress.IPv6Address, requested):
        if not any(address in subnet.cidr for subnet in guest.network.subnets):
            return _NOT_ON_LINK
    return None


def _lifetime(address: bytes, seconds: int) -> tuple[int, bytes]:
    return packet6.ADDRESS, address + seconds.to_bytes(4) * 2


def _timers(seconds: int) -> bytes:
    if seconds == FOREVER:
        return seconds.to_bytes(4) * 2
    return (seconds // 2).to_bytes(4) + (seconds // 8 * 7).to_bytes(4)


def _settings(message: Dhcp6Message, guest: DhcpGuest) -> Options:
    tags = ["known", "dhcpv6"] + ["ipxe6"] * (b"iPXE" in (message.first(packet6.USER_CLASS) or b""))
    known = {}
    if message.kind == packet6.INFORMATION_REQUEST:
        seconds = max(_SHORTEST_REFRESH, lease_seconds(guest.dhcp_settings))
        known[packet6.REFRESH_TIME] = seconds.to_bytes(4)
    offered = (
        o for each in guest.subnets.values() if each.version == 6 for o in guest.options6(each)
    )
    known |= {code: _data(o, guest) for code, o in guest.select(6, offered, tags).items()}
    if not known.get(policy.RESOLVERS_V6):
        known.pop(policy.RESOLVERS_V6, None)
    found = list(known.items())
    if (listed := message.first(packet6.WANTED)) is not None:
        wanted = {listed[at : at + 2] for at in range(0, len(listed), 2)}
        found = [(code, value) for code, value in found if code.to_bytes(2) in wanted]
    names = [name for _, name in guest.offer.leases if ":" in name.address]
    if names and (flags := (message.first(packet6.FQDN) or b"")[:1]):
        name = names[0 if guest.dhcp_settings.address_lists else -1]
        found.append((packet6.FQDN, _fqdn(flags[0], name.fqdn, guest.dhcp_settings.domain)))
    return found


def _data(option: DhcpOption, guest: DhcpGuest) -> bytes:
    data = option.value.data
    if not option.value.addresses:
        return data
    parts = (data[at : at + 16] for at in range(0, len(data), 16))
    link_local = guest.identity.packed_ipv6
    own = guest.identity.global_ipv6 and ipaddress.IPv6Address(guest.identity.global_ipv6).packed
    meant = dict(zip(_SERVER_PLACEHOLDERS, (own, own, b""), strict=True))
    return b"".join(meant.get(part, part) or link_local for part in parts)


def _fqdn(flags: int, fqdn: str, domain: str) -> bytes:
    """Build the FQDN option (RFC 4704). The flags say that the server does the DNS updates."""
    name = ".".join(filter(None, (fqdn.partition(".")[0].lower(), domain)))
    return bytes([1 if flags & 1 else 3]) + values.domain_bytes(name)[: None if domain else -1]
