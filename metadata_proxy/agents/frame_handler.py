"""Turn a guest's DHCP, ARP or neighbour discovery frame into the reply frame. No I/O."""

import socket
from collections.abc import Iterable

from metadata_proxy.model.errors import MalformedPacket
from metadata_proxy.monitoring.activity import DHCP_RESULTS
from metadata_proxy.privileged import nft_rules
from metadata_proxy.privileged.nft_rules import ServerAddress
from metadata_proxy.protocols.dhcp import packet4, packet6, server4, server6
from metadata_proxy.protocols.dhcp.dhcp_guest import DhcpGuest
from metadata_proxy.protocols.dhcp.packet4 import NO_ADDRESS
from metadata_proxy.protocols.link import frames
from metadata_proxy.protocols.link.arp_ndp import advertisement, arp_reply
from metadata_proxy.protocols.link.frames import DHCP4_START

_MAX_CACHED_REPLIES = 4
_OFFER, _ACK, _NAK, _ADVERTISE, _REPLY, _NO_REPLY = range(len(DHCP_RESULTS))
_RESULTS4 = {bytes([packet4.OFFER]): _OFFER, bytes([packet4.NAK]): _NAK}

# The guest, the IP version, the request's message type, and its result as an index of DHCP_RESULTS.
# One is made for each request, and a plain tuple is the cheapest.
DhcpExchange = tuple[DhcpGuest, int, int, int]


class FrameHandler:
    """Answers the frames of one tap. It is replaced whenever anything about the tap changes.

    `redirect_id` goes into each reply's source MAC, by which nftables sends the reply to the tap.
    `siblings` are the same instance's ports on the same network, each with its tap's redirect ID.
    `last_exchange` describes the last frame for which `respond` returned "dhcp4" or "dhcp6".
    """

    __slots__ = (
        "__weakref__",
        "_macs",
        "_redirect_id",
        "_replies",
        "_server_numbers",
        "_siblings",
        "declined_by",
        "guest",
        "last_exchange",
    )
    last_exchange: DhcpExchange

    def __init__(
        self,
        guest: DhcpGuest,
        redirect_id: int,
        servers: Iterable[ServerAddress],
        siblings: Iterable[tuple[DhcpGuest, int]] = (),
    ) -> None:
        self.guest, self._redirect_id = guest, redirect_id
        packed = {frames.packed_address(each.address): each for each in servers}
        self._macs = {address: frames.packed_mac(each.mac) for address, each in packed.items()}
        self._server_numbers = {address: each.number for address, each in packed.items()}
        self._siblings = {frames.packed_mac(each[0].port.mac): each for each in siblings}
        self._replies: dict[bytes, tuple[bytes, bytes, DhcpExchange]] = {}
        self.declined_by = ""  # The id of the first port that has sent a DHCPDECLINE.

    def respond(self, frame: bytes) -> tuple[str, bytes | None]:
        """Return the frame's kind, as a metric label, and its reply, if any.

        Raises MalformedPacket. The tap's nftables rules have already checked that the port may use
        the frame's source MAC.
        """
        sender, kind, packet = frame[6:12], frame[12:14], frame[14:]
        if kind == frames.IPV4:
            return "dhcp4", self._dhcp4(sender, packet[16:20], frames.udp4_payload(packet))
        if kind == frames.ARP:
            reply = arp_reply(packet, self._macs)
            return "neighbour", self._ethernet_header(sender, packet[24:28], kind) + reply
        if kind != frames.IPV6:
            raise MalformedPacket("neither IP nor ARP")
        protocol, source, payload = frames.ipv6_parts(packet)
        if protocol == frames.ICMPV6:
            advert = advertisement(source, payload, self._macs)
            return "neighbour", advert and self._ethernet_header(
                sender, payload[8:24], kind
            ) + advert
        if protocol != frames.UDP:
            raise MalformedPacket("neither UDP nor ICMPv6")
        guest, _ = self._siblings.get(sender, (self.guest, self._redirect_id))
        message = server6.answer(packet6.parse(payload), guest)
        result = _ADVERTISE if message and message[0] == packet6.ADVERTISE else _REPLY
        self.last_exchange = guest, 6, payload[0], result if message else _NO_REPLY
        server = guest.identity.packed_ipv6
        head = self._ethernet_header(sender, server, kind)
        return "dhcp6", message and head + frames.udp6(server, source, packet6.PORTS, message)

    def _ethernet_header(self, destination: bytes, server: bytes, kind: bytes) -> bytes:
        return (
            destination
            + nft_rules.redirect_mac(self._redirect_id, self._server_numbers.get(server, 0))
            + kind
        )

    def _dhcp4(self, sender: bytes, sent_to: bytes, message: bytes) -> bytes | None:
        """Answer a DHCPv4 message. Replies are cached, as retries differ only in xid and secs."""
        key = sender + sent_to + message[:4] + message[10:]
        if parts := self._replies.get(key):
            self.last_exchange = parts[2]
            return parts[0] + message[4:8] + parts[1]
        request = packet4.parse(message)
        guest, redirect_id = self._siblings.get(request.hardware, (self.guest, self._redirect_id))
        if request.kind == packet4.DECLINE and not self.declined_by:
            self.declined_by = guest.port.id
        if not (reply := server4.answer(request, guest, socket.inet_ntoa(sent_to))):
            self.last_exchange = guest, 4, request.kind, _NO_REPLY
            return None
        # A BOOTP reply has no type. Like an ACK, it gives the client its address.
        result = _RESULTS4.get(reply.options.get(packet4.TYPE, b""), _ACK)
        self.last_exchange = guest, 4, request.kind, result
        # Choose the destination as in RFC 2131, section 4.1.
        if reply.client_address != NO_ADDRESS:
            mac, address = sender, reply.client_address
        elif reply.broadcast:
            mac, address = frames.BROADCAST_MAC, frames.BROADCAST
        else:
            mac, address = sender, reply.your_address
        server = sent_to if sent_to in self._macs else reply.server
        head = self._ethernet_header(mac, server, frames.IPV4)
        if (
            redirect_id != self._redirect_id
            and sender != request.hardware
            and sent_to != frames.BROADCAST
        ):
            # The guest sent one NIC's renewal through another NIC, but listens on the first.
            head = request.hardware + nft_rules.redirect_mac(redirect_id) + frames.IPV4
        encoded = packet4.encode(reply, request, server4.max_reply_bytes(request, guest))
        frame = head + frames.udp4(server, address, packet4.PORTS, encoded)
        if len(self._replies) >= _MAX_CACHED_REPLIES:
            self._replies.clear()
        self._replies[key] = frame[: DHCP4_START + 4], frame[DHCP4_START + 8 :], self.last_exchange
        return frame


def is_renewal(reply: bytes) -> bool:
    """Whether a reply frame is DHCPv4 for a client that already has its address."""
    client_address = reply[DHCP4_START + 12 : DHCP4_START + 16]
    return reply[12:14] == frames.IPV4 and client_address != NO_ADDRESS
