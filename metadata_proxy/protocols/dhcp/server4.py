"""Answer a DHCPv4 request (RFC 2131, section 4.3). No I/O, and no lease database.

The caller identifies the guest. The client id in the request is ignored. Nothing about a request
is remembered, so a guest's first request costs the same as any later one.
"""

import itertools
import socket

from metadata_proxy.protocols.dhcp import packet4
from metadata_proxy.protocols.dhcp.dhcp_guest import DhcpGuest
from metadata_proxy.protocols.dhcp.options4 import RenderedOptions
from metadata_proxy.protocols.dhcp.packet4 import (
    ACK,
    BOOTP,
    DISCOVER,
    INFORM,
    NAK,
    NO_ADDRESS,
    OFFER,
    REQUEST,
    REQUESTED_ADDRESS,
    SERVER_ID,
    Dhcp4Reply,
    Dhcp4Request,
)

# A tenant can give a port many addresses. The others are rendered for each request.
MAX_RENDERED_ADDRESSES = 8

_IPXE = 175
_IP_UDP_HEADER_BYTES, _MAX_PACKET_BYTES = 28, 1500
_USUAL_TAGS = ("known",)
# The first options of each kind of reply, up to the server identifier's value.
_OPENINGS = {kind: bytes([packet4.TYPE, 1, kind, SERVER_ID, 4]) for kind in (OFFER, ACK, NAK)}
_WRONG_ADDRESS = packet4.option(packet4.MESSAGE, b"wrong address")


class Dhcp4Server:
    """One guest's DHCPv4 server. Make a new one whenever the guest's port or network changes.

    It renders the options once, for a guest that boots or renews its lease. Options that differ
    from those, as for a lease from another DHCP port's address, are rendered for each request.
    """

    __slots__ = (
        "_addresses",
        "_broadcast",
        "_has_tags",
        "_leases",
        "_mtu",
        "_offered",
        "_rendered",
        "guest",
    )

    def __init__(self, guest: DhcpGuest) -> None:
        self.guest, self._broadcast = guest, guest.dhcp_settings.broadcast
        self._mtu = min(guest.network.mtu or _MAX_PACKET_BYTES, _MAX_PACKET_BYTES)
        self._addresses = tuple(map(socket.inet_aton, guest.server_addresses4()))
        self._has_tags = any(option.tags for option in guest.offer.extras.options)
        self._leases = {
            socket.inet_aton(lease[1].address): lease
            for lease in guest.offer.leases
            if lease[0] in guest.subnets and ":" not in lease[1].address
        }
        # If the port has several addresses, offer the last, as dnsmasq does.
        self._offered = next(reversed(self._leases), NO_ADDRESS)
        last = itertools.islice(reversed(self._leases.items()), MAX_RENDERED_ADDRESSES)
        self._rendered = {
            address: RenderedOptions(guest, subnet_id, name, guest.server(subnet_id), _USUAL_TAGS)
            for address, (subnet_id, name) in last
        }

    def answer(self, request: Dhcp4Request, sent_to: bytes) -> Dhcp4Reply | None:
        """Return the reply, if any. `sent_to` is the destination of the request's IP packet."""
        kind, options = request.kind, request.options
        if kind not in (DISCOVER, REQUEST, INFORM, BOOTP) or self._offered == NO_ADDRESS:
            return None
        if kind == REQUEST and SERVER_ID in options:
            sent_to = options[SERVER_ID]
            if sent_to not in self._addresses:
                return None
        # Some clients that have no address yet still put an old one in ciaddr.
        is_acquiring = kind == DISCOVER or (kind == REQUEST and REQUESTED_ADDRESS in options)
        client_address = NO_ADDRESS if is_acquiring else request.address
        is_configured = client_address != NO_ADDRESS
        if kind == INFORM and not is_configured:
            return None
        asked = options.get(REQUESTED_ADDRESS, request.address)
        address = asked if asked == self._offered or asked in self._leases else self._offered
        rendered = self._options(request, address, sent_to, is_configured)
        if kind == REQUEST and asked != address:
            return self._refuse(request, sent_to, rendered.server_id, is_configured)

        max_bytes = packet4.DEFAULT_MAX_BYTES
        if packet4.MAX_SIZE in options:
            stated = int.from_bytes(options[packet4.MAX_SIZE][:2])
            max_bytes = max(max_bytes, min(stated, self._mtu) - _IP_UDP_HEADER_BYTES)
        is_offer = kind in (DISCOVER, BOOTP)
        selected, server_name, boot_file = rendered.select(request, max_bytes, is_offer)
        reply_kind = BOOTP if kind == BOOTP else OFFER if is_offer else ACK
        if kind != BOOTP:
            lease = b"" if kind == INFORM else rendered.lease(request)
            selected = b"".join((_OPENINGS[reply_kind], rendered.server_id, lease, selected))
        return Dhcp4Reply(
            reply_kind,
            selected,
            max_bytes,
            rendered.server_id,
            request.broadcast or self._broadcast,
            client_address,
            NO_ADDRESS if kind == INFORM else address,
            rendered.next_server,
            server_name,
            boot_file,
        )

    def _options(
        self, request: Dhcp4Request, address: bytes, sent_to: bytes, is_configured: bool
    ) -> RenderedOptions:
        usual = self._rendered.get(address)
        if self._has_tags and (_IPXE in request.options or request.kind == BOOTP):
            usual = None
        # In these two cases, the guest's choice of server is known without working it out.
        if usual and (
            sent_to == usual.server_id or not (is_configured or sent_to in self._addresses)
        ):
            return usual
        subnet_id, name = self._leases[address]
        server = self.guest.server(
            subnet_id, socket.inet_ntoa(sent_to), is_configured=is_configured
        )
        if usual and server == usual.server:
            return usual
        tags = {"known": True, "ipxe": _IPXE in request.options, "bootp": request.kind == BOOTP}
        return RenderedOptions(self.guest, subnet_id, name, server, [t for t in tags if tags[t]])

    def _refuse(
        self, request: Dhcp4Request, sent_to: bytes, server_id: bytes, is_configured: bool
    ) -> Dhcp4Reply | None:
        """Answer a request for an address that is not the port's."""
        # A guest may send another NIC's renewal through this NIC. A NAK would end that lease.
        if is_configured and request.hardware.hex(":") != self.guest.port.mac:
            return None
        # udhcpc ignores a NAK that does not name the server which it asked.
        server = sent_to if sent_to in self._addresses else server_id
        options = _OPENINGS[NAK] + server + _WRONG_ADDRESS
        return Dhcp4Reply(NAK, options, server=server, broadcast=True)
