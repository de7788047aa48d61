"""Answer a DHCPv4 request (RFC 2131, section 4.3). No I/O, and no lease database.

The caller identifies the guest. The client id in the request is ignored.
"""

import socket

from metadata_proxy.model.dns_names import DnsName
from metadata_proxy.protocols.dhcp import packet4, policy, static_routes, values
from metadata_proxy.protocols.dhcp.dhcp_guest import DhcpGuest, Offer4
from metadata_proxy.protocols.dhcp.extra_opts import DhcpOption
from metadata_proxy.protocols.dhcp.lease_times import REBINDING, RENEWAL, lease_options
from metadata_proxy.protocols.dhcp.packet4 import NO_ADDRESS, Dhcp4Reply, Dhcp4Request
from metadata_proxy.protocols.dhcp.server_addresses import ServerChoice

_NETMASK, _HOSTNAME, _DOMAIN, _MTU, _BROADCAST = 1, 12, 15, 26, 28
_SERVER_NAME, _BOOT_FILE, _FQDN = 66, 67, 81
_IPXE, _NEXT_SERVER = 175, 255
# For these, an option without a value means that none is sent.
_WITHHELD_IF_EMPTY = (_NETMASK, policy.ROUTER, policy.RESOLVERS, _HOSTNAME, _DOMAIN, _BROADCAST)
_IP_UDP_HEADER_BYTES = 28
# The size of a reply without its routes, and the space for routes that every reply has.
_BYTES_WITHOUT_ROUTES, _MIN_ROUTE_BYTES = 400, 255
# A BOOTP reply has room for few options, so these come first.
_FOR_BOOTP = bytes([_NETMASK, policy.ROUTER, policy.RESOLVERS, _HOSTNAME, _DOMAIN, _BROADCAST])


def max_reply_bytes(request: Dhcp4Request, guest: DhcpGuest) -> int:
    stated = int.from_bytes(request.options.get(packet4.MAX_SIZE, b"")[:2])
    return max(
        packet4.DEFAULT_MAX_BYTES,
        min(stated, guest.network.mtu or 1500, 1500) - _IP_UDP_HEADER_BYTES,
    )


def answer(request: Dhcp4Request, guest: DhcpGuest, sent_to: str) -> Dhcp4Reply | None:
    """Return the reply, if any. `sent_to` is the destination of the request's IP packet."""
    leases = {
        socket.inet_aton(name.address): (subnet_id, name)
        for subnet_id, name in guest.offer.leases
        if subnet_id in guest.subnets and ":" not in name.address
    }
    asked = request.options.get(packet4.REQUESTED_ADDRESS, request.address)
    if not leases:
        return None
    # If the port has several addresses, offer the last, as dnsmasq does.
    address = asked if asked in leases else [*leases][-1]
    subnet_id, name = leases[address]
    if request.kind == packet4.REQUEST and packet4.SERVER_ID in request.options:
        sent_to = ".".join(map(str, request.options[packet4.SERVER_ID]))
        if not guest.is_server(sent_to):
            return None
    is_configured = request.address != NO_ADDRESS and not _is_acquiring(request)
    server = guest.server(subnet_id, sent_to, is_configured=is_configured)
    if request.kind in (packet4.DISCOVER, packet4.BOOTP):
        return _reply(packet4.OFFER, request, guest, server, address, subnet_id, name)
    if request.kind == packet4.INFORM and is_configured:
        return _reply(packet4.ACK, request, guest, server, NO_ADDRESS, subnet_id, name)
    if request.kind != packet4.REQUEST:
        return None
    if asked in leases:
        return _reply(packet4.ACK, request, guest, server, address, subnet_id, name)
    # A guest may send another NIC's renewal through this NIC. A NAK would end that lease.
    if is_configured and request.hardware.hex(":") != guest.port.mac:
        return None
    # udhcpc ignores a NAK that does not name the server which it asked.
    return _nak(socket.inet_aton(sent_to if guest.is_server(sent_to) else server.server_id))


def _is_acquiring(request: Dhcp4Request) -> bool:
    """Whether the client has no address yet. Some such clients still put an old one in ciaddr."""
    is_selecting = request.kind == packet4.REQUEST and packet4.REQUESTED_ADDRESS in request.options
    return is_selecting or request.kind == packet4.DISCOVER


def _nak(server: bytes) -> Dhcp4Reply:
    options = {packet4.TYPE: bytes([packet4.NAK]), packet4.SERVER_ID: server}
    return Dhcp4Reply(options | {packet4.MESSAGE: b"wrong address"}, server, broadcast=True)


def _reply(
    kind: int,
    request: Dhcp4Request,
    guest: DhcpGuest,
    server: ServerChoice,
    address: bytes,
    subnet_id: str,
    name: DnsName,
) -> Dhcp4Reply:
    cidr, dhcp_settings = guest.subnets[subnet_id].cidr, guest.dhcp_settings
    server_id, offer = (
        socket.inet_aton(server.server_id),
        guest.offer4(subnet_id, name.address, server),
    )
    is_bootp = request.kind == packet4.BOOTP
    tags = ["known", *["ipxe"] * (_IPXE in request.options), *["bootp"] * is_bootp]
    given = {code: _data(o, server_id) for code, o in guest.select(4, offer.options, tags).items()}
    options = {} if is_bootp else {packet4.TYPE: bytes([kind]), packet4.SERVER_ID: server_id}
    timers = given.pop(RENEWAL, b""), given.pop(REBINDING, b"")
    if address != NO_ADDRESS and not is_bootp:
        options |= lease_options(request, dhcp_settings, *map(int.from_bytes, timers))
    always = {_NETMASK: cidr.netmask.packed, _BROADCAST: cidr.broadcast_address.packed}
    if guest.network.mtu:
        always[_MTU] = min(guest.network.mtu, 2**16 - 1).to_bytes(2)
    hostname = name.fqdn.partition(".")[0].lower()
    known = always | {
        _DOMAIN: dhcp_settings.domain.removesuffix(".").encode(),
        _HOSTNAME: hostname.encode(),
    }
    if kind == packet4.OFFER and _has_another_name(request, hostname):
        del known[_HOSTNAME]
    known |= given
    next_server = known.pop(_NEXT_SERVER, server_id)[:4]
    for code in known.keys() & {policy.ROUTES, policy.WINDOWS_ROUTES}:
        whole = _with_required_routes(known[code], offer, known.get(policy.ROUTER, b""))
        known[code] = static_routes.last(
            whole, max(max_reply_bytes(request, guest) - _BYTES_WITHOUT_ROUTES, _MIN_ROUTE_BYTES)
        )
    unasked = (code for code in known if code not in (_SERVER_NAME, _BOOT_FILE))
    forced = (code for code in always if code not in given)
    wanted = dict.fromkeys(
        [*(_FOR_BOOTP if is_bootp else forced), *request.options.get(packet4.WANTED, unasked)]
    )
    # Keep the client's order, with two exceptions. The netmask comes before the router (RFC 2132),
    # and long options come last, so that they cannot displace short ones.
    present = (code for code in wanted if code in known)
    for code in sorted(present, key=lambda code: (code != _NETMASK, len(known[code]) > 64)):
        if known[code] or code not in _WITHHELD_IF_EMPTY:
            # Some boot ROMs expect these strings to end in a zero byte.
            options[code] = known[code] + b"\0" * (code in (_SERVER_NAME, _BOOT_FILE))
    if len(fqdn := request.options.get(_FQDN, b"")) >= 3:
        options[_FQDN] = _fqdn(fqdn[0], hostname, dhcp_settings.domain.removesuffix("."))
    return Dhcp4Reply(
        options,
        server_id,
        broadcast=request.broadcast or dhcp_settings.broadcast,
        client_address=NO_ADDRESS if _is_acquiring(request) else request.address,
        your_address=address,
        next_server=next_server,
        server_name=b"" if _SERVER_NAME in options else known.get(_SERVER_NAME, b""),
        boot_file=b"" if _BOOT_FILE in options else known.get(_BOOT_FILE, b""),
    )


def _has_another_name(request: Dhcp4Request, hostname: str) -> bool:
    """Whether the client sent a different hostname.

    Such a client may reject an offer that renames it, so only the ACK carries the hostname.
    """
    client_name = request.options.get(_HOSTNAME, b"").rstrip(b"\0").lower()
    return _FQDN not in request.options and client_name not in (b"", hostname.encode())


def _data(option: DhcpOption, server_id: bytes) -> bytes:
    data = option.value.data
    if not option.value.addresses:
        return data
    parts = (data[at : at + 4] for at in range(0, len(data), 4))
    return b"".join(server_id if part == NO_ADDRESS else part for part in parts)


def _with_required_routes(given: bytes, offer: Offer4, routers: bytes) -> bytes:
    """Add the routes to the server, which a port's own routes option would otherwise replace."""
    if not given and offer.required_routes and routers:
        # RFC 3442: once there are routes, the client ignores the router option.
        given = static_routes.default_route(routers[:4])
    return static_routes.merge(given, offer.required_routes)


def _fqdn(flags: int, hostname: str, domain: str) -> bytes:
    """Build the FQDN option (RFC 4702). The flags say that the server does the DNS updates."""
    in_labels, name = flags & 4, ".".join(filter(None, (hostname, domain)))
    text = values.domain_bytes(name)[: None if domain else -1] if in_labels else name.encode()
    return bytes([in_labels | (1 if flags & 1 else 3), 255, 255]) + text
