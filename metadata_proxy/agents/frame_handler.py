"""Turn a guest's DHCP, ARP or neighbour discovery frame into the reply frame. No I/O."""

from collections.abc import Iterable

from metadata_proxy.model.errors import MalformedPacket
from metadata_proxy.monitoring.activity import DHCP_RESULTS
from metadata_proxy.privileged import nft_rules
from metadata_proxy.privileged.nft_rules import ServerAddress
from metadata_proxy.protocols.dhcp import packet4, packet6, server6
from metadata_proxy.protocols.dhcp.dhcp_guest import DhcpGuest
from metadata_proxy.protocols.dhcp.packet4 import NO_ADDRESS
from metadata_proxy.protocols.dhcp.server4 import Dhcp4Server
from metadata_proxy.protocols.link import frames, router_advertisement
from metadata_proxy.protocols.link.arp_ndp import advertisement, arp_reply
from metadata_proxy.protocols.link.frames import DHCP4_START
from metadata_proxy.protocols.link.router_advertisement import RouterAdvertisement

_OFFER, _ACK, _NAK, _ADVERTISE, _REPLY, _NO_REPLY = range(len(DHCP_RESULTS))
# A BOOTP reply has no type. Like an ACK, it gives the client its address.
_RESULTS4 = {packet4.OFFER: _OFFER, packet4.ACK: _ACK, packet4.BOOTP: _ACK, packet4.NAK: _NAK}

# udhcpc reopens its socket after sending a renewal, and misses a reply that comes sooner.
RENEWAL_DELAY = 0.05

# The guest, the IP version, the request's message type, and its result as an index of DHCP_RESULTS.
# One is made for each request, and a plain tuple is the cheapest.
DhcpExchange = tuple[DhcpGuest, int, int, int]


class FrameHandler:
    """Answers the frames of one tap. It is replaced whenever anything about the tap changes.

    `redirect_id` goes into each reply's source MAC, by which nftables sends the reply to the tap.
    `siblings` serve the same instance's ports on the same network, each with its tap's redirect ID.
    `last_exchange` describes the last frame for which `respond` returned "dhcp4" or "dhcp6".
    """

    __slots__ = (
        "__weakref__",
        "_macs",
        "_redirect_id",
        "_server4",
        "_siblings",
        "_source_macs",
        "advertisement",
        "declined_by",
        "guest",
        "last_exchange",
    )
    last_exchange: DhcpExchange

    def __init__(
        self,
        server4: Dhcp4Server,
        redirect_id: int,
        servers: Iterable[ServerAddress],
        siblings: Iterable[tuple[Dhcp4Server, int]] = (),
        advertisement: RouterAdvertisement | None = None,
    ) -> None:
        self.advertisement = advertisement
        self.guest, self._server4, self._redirect_id = server4.guest, server4, redirect_id
        packed = {frames.packed_address(each.address): each for each in servers}
        self._macs = {address: frames.packed_mac(each.mac) for address, each in packed.items()}
        self._source_macs = {
            address: nft_rules.redirect_mac(redirect_id, each.number)
            for address, each in packed.items()
        }
        self._siblings = {frames.packed_mac(each[0].guest.port.mac): each for each in siblings}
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
        if protocol == frames.ICMPV6 and payload[:2] == router_advertisement.SOLICITATION:
            return "neighbour", self.advertise(sender, source) if any(source) else self.advertise()
        if protocol == frames.ICMPV6:
            advert = advertisement(source, payload, self._macs)
            return "neighbour", advert and self._ethernet_header(
                sender, payload[8:24], kind
            ) + advert
        if protocol != frames.UDP:
            raise MalformedPacket("neither UDP nor ICMPv6")
        guest = self._siblings[sender][0].guest if sender in self._siblings else self.guest
        message = server6.answer(packet6.parse(payload), guest)
        self.last_exchange = guest, 6, payload[0], result6(message)
        server = guest.identity.packed_ipv6
        head = self._ethernet_header(sender, server, kind)
        return "dhcp6", message and head + frames.udp6(server, source, packet6.PORTS, message)

    def advertise(
        self,
        mac: bytes = router_advertisement.ALL_NODES_MAC,
        address: bytes = router_advertisement.ALL_NODES,
    ) -> bytes | None:
        """Return the frame of the tap's router advertisement, if it has one."""
        head = self._ethernet_header(mac, self.guest.identity.packed_ipv6, frames.IPV6)
        return head + self.advertisement.packet(address) if self.advertisement else None

    def _ethernet_header(self, destination: bytes, server: bytes, kind: bytes) -> bytes:
        source = self._source_macs.get(server) or nft_rules.redirect_mac(self._redirect_id)
        return destination + source + kind

    def _dhcp4(self, sender: bytes, sent_to: bytes, message: bytes) -> bytes | None:
        request = packet4.parse(message)
        server4, redirect_id = self._siblings.get(request.hardware) or (
            self._server4,
            self._redirect_id,
        )
        if not (reply := server4.answer(request, sent_to)):
            if request.kind == packet4.DECLINE and not self.declined_by:
                self.declined_by = server4.guest.port.id
            self.last_exchange = server4.guest, 4, request.kind, _NO_REPLY
            return None
        self.last_exchange = server4.guest, 4, request.kind, _RESULTS4[reply.kind]
        # Choose the destination as in RFC 2131, section 4.1.
        if reply.client_address != NO_ADDRESS:
            mac, address = sender, reply.client_address
        elif reply.broadcast:
            mac, address = frames.BROADCAST_MAC, frames.BROADCAST
        else:
            mac, address = sender, reply.your_address
        server = sent_to if sent_to in self._source_macs else reply.server
        head = self._ethernet_header(mac, server, frames.IPV4)
        if (
            redirect_id != self._redirect_id
            and sender != request.hardware
            and sent_to != frames.BROADCAST
        ):
            # The guest sent one NIC's renewal through another NIC, but listens on the first.
            head = request.hardware + nft_rules.redirect_mac(redirect_id) + frames.IPV4
        return head + frames.udp4(server, address, packet4.PORTS, packet4.encode(reply, request))


def result4(reply: packet4.Dhcp4Reply | None) -> int:
    return _RESULTS4[reply.kind] if reply else _NO_REPLY


def result6(reply: bytes | None) -> int:
    return _NO_REPLY if not reply else _ADVERTISE if reply[0] == packet6.ADVERTISE else _REPLY


def is_renewal(reply: bytes) -> bool:
    """Whether a reply frame is DHCPv4 for a client that already has its address."""
    client_address = reply[DHCP4_START + 12 : DHCP4_START + 16]
    return reply[12:14] == frames.IPV4 and client_address != NO_ADDRESS
