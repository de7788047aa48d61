"""Find the port and the link of a DHCP request, and make its reply. No I/O.

Every agent of a network sees its broadcasts. So a request gets no reply, and never a refusal,
unless it is from a port that this agent knows and is not addressed to another server.
"""

import socket
from collections import OrderedDict
from typing import NamedTuple

from metadata_proxy.agents import frame_handler
from metadata_proxy.agents.frame_handler import DhcpExchange
from metadata_proxy.agents.network.builtin.port_index import PortIndex
from metadata_proxy.agents.network.builtin.served_network import Plan, ServedLink, ServedNetwork
from metadata_proxy.model.errors import MalformedPacket
from metadata_proxy.model.port import Port
from metadata_proxy.protocols.dhcp import packet4, packet6, relay4, relay6, server6
from metadata_proxy.protocols.dhcp.packet4 import NO_ADDRESS, Dhcp4Reply, Dhcp4Request
from metadata_proxy.protocols.dhcp.relay4 import Envelope
from metadata_proxy.protocols.dhcp.server4 import Dhcp4Server
from metadata_proxy.protocols.link import frames

# A guest sends a few requests and then none for hours, so only the latest guests are kept rendered.
_RENDERED_GUESTS = 1024


class Datagram(NamedTuple):
    """A reply that the namespace's IP stack delivers."""

    message: bytes
    source: bytes
    destination: tuple[str, int]
    is_renewal: bool = False


# The request's label in the metrics, the exchange to record, and the reply: a datagram or a frame.
Outcome = tuple[str, DhcpExchange | None, Datagram | bytes | None]

_UNKNOWN: Outcome = "unknown", None, None


class DhcpResponder:
    """Both methods raise MalformedPacket. `number` is that of the receiving segment."""

    def __init__(self) -> None:
        self._servers: OrderedDict[tuple[str, ServedLink], Dhcp4Server] = OrderedDict()

    def _server(self, plan: Plan, port: Port, link: ServedLink) -> Dhcp4Server:
        server = self._servers.pop((port.id, link), None)
        if not server or server.guest.port is not port:
            server = Dhcp4Server(plan.dhcp_guest(port, link))
        self._servers[port.id, link] = server
        if len(self._servers) > _RENDERED_GUESTS:
            self._servers.popitem(False)
        return server

    def answer4(self, served: ServedNetwork, number: int, data: bytes, sent_to: bytes) -> Outcome:
        request, envelope = relay4.parse(data)
        plan, port = served.plan, _port4(served.index, request, envelope)
        # A client behind a relay renews its lease directly.
        is_routed = envelope.relay == NO_ADDRESS and sent_to != frames.BROADCAST
        link = plan.link(number, request.address if is_routed else envelope.link)
        # An address that is in no subnet any more must be refused, or the client would keep it.
        link = link or (plan.link(number, b"") if is_routed else None)
        if not (port and link and link.identity.ipv4):
            return _UNKNOWN
        named = request.options.get(packet4.SERVER_ID) if request.kind != packet4.DISCOVER else None
        if named and all(frames.packed_address(each.address) != named for each in link.addresses):
            return "dhcp4", None, None
        # If the client id has identified the port, this is not its MAC. `wrap` puts it back.
        request.hardware = frames.packed_mac(port.mac)
        server = self._server(plan, port, link)
        reply = server.answer(request, sent_to)
        exchange = server.guest, 4, request.kind, frame_handler.result4(reply)
        if not reply:
            return "dhcp4", exchange, None
        message = relay4.wrap(packet4.encode(reply, request), envelope)
        if reply.kind == packet4.NAK and is_routed and link is not plan.links[number]:
            reply.client_address = request.address  # No broadcast reaches another link.
        return "dhcp4", exchange, _addressed(message, reply, envelope, link)

    def answer6(self, served: ServedNetwork, number: int, frame: bytes) -> Outcome:
        plan, index = served.plan, served.index
        sender, packet = frame[6:12], frame[14:]
        protocol, source, payload = frames.ipv6_parts(packet)
        if protocol != frames.UDP:
            raise MalformedPacket("not UDP")
        message, hops = relay6.parse(payload)
        macs = relay6.client_macs(message, hops) if hops else [sender]
        port = next(filter(None, map(index.by_mac, macs)), None)
        port = port or index.by_client_id(message.first(packet6.CLIENT_ID) or b"")
        if not (port and (link := plan.link(number, relay6.link_address(hops)))):
            return _UNKNOWN
        own_mac, is_multicast = frames.packed_mac(link.identity.mac), packet[24] == 0xFF
        if not is_multicast and frame[:6] != own_mac:
            return "dhcp6", None, None  # The switch has flooded another server's request.
        if message.first(packet6.SERVER_ID) not in (None, link.identity.duid):
            return "dhcp6", None, None
        guest = self._server(plan, port, link).guest
        reply = server6.answer(message, guest)
        exchange = guest, 6, message.kind, frame_handler.result6(reply)
        if not reply:
            return "dhcp6", exchange, None
        served.leases6.note(number, port, message.kind, reply)
        ports = (packet6.SERVER_PORT, packet6.SERVER_PORT) if hops else packet6.PORTS
        own = link.identity.packed_ipv6 if is_multicast else packet[24:40]
        if is_multicast and source[:2] != b"\xfe\x80" and link.identity.global_ipv6:
            own = frames.packed_address(link.identity.global_ipv6)
        packet = frames.udp6(own, source, ports, relay6.wrap(reply, hops))
        return "dhcp6", exchange, sender + own_mac + frames.IPV6 + packet


def _port4(index: PortIndex, request: Dhcp4Request, envelope: Envelope) -> Port | None:
    # The MAC comes first, or a tenant could take over a guest by copying its client id.
    if envelope.medium == relay4.ETHERNET and (port := index.by_mac(request.hardware)):
        return port
    client_id = request.options.get(packet4.CLIENT_ID, b"")
    # Some clients put a type of 0 before an id that is text (RFC 2132, section 9.14).
    return index.by_client_id(client_id) or index.by_client_id(client_id.removeprefix(b"\0"))


def _addressed(
    message: bytes, reply: Dhcp4Reply, envelope: Envelope, link: ServedLink
) -> Datagram | bytes:
    """Choose the destination as in RFC 2131, section 4.1."""
    if envelope.relay != NO_ADDRESS:
        return Datagram(
            message, reply.server, (socket.inet_ntoa(envelope.relay), packet4.SERVER_PORT)
        )
    if reply.client_address != NO_ADDRESS:
        client = socket.inet_ntoa(reply.client_address), packet4.CLIENT_PORT
        return Datagram(message, reply.server, client, is_renewal=True)
    mac, address = envelope.hardware[:6], reply.your_address
    if reply.broadcast or envelope.medium != relay4.ETHERNET:
        mac, address = frames.BROADCAST_MAC, frames.BROADCAST
    head = mac + frames.packed_mac(link.identity.mac) + frames.IPV4
    return head + frames.udp4(reply.server, address, packet4.PORTS, message)
