"""From a guest's frame to the frame that answers it. No I/O."""

import logging

from metadata_proxy.dhcp import wire4, wire6
from metadata_proxy.dhcp.host import answer4, answer6, frames
from metadata_proxy.dhcp.host.frames import DHCP4_START
from metadata_proxy.dhcp.host.guests import Guest
from metadata_proxy.dhcp.wire4 import NO_ADDRESS, Malformed

LOG = logging.getLogger(__name__)

_REMEMBERED = 4


class Desk:
    """Answers one guest, until anything about it changes. `mark` routes a reply to its tap."""

    __slots__ = ("_declined", "_mac", "_mark", "_replies", "guest")

    def __init__(self, guest: Guest, mark: bytes) -> None:
        self.guest, self._mark = guest, mark
        self._mac = bytes.fromhex(guest.port.mac.replace(":", ""))
        self._replies: dict[bytes, tuple[bytes, bytes]] = {}
        self._declined = False

    def respond(self, frame: bytes) -> tuple[str, bytes | None]:
        """The kind of frame, for counting, and its reply if it has one. Raises Malformed."""
        kind, packet = frame[12:14], frame[14:]
        if kind == frames.IPV4:
            return "dhcp4", self._dhcp4(frames.udp4_payload(packet))
        if kind == frames.ARP:
            return "neighbour", self._frame(kind, frames.arp_reply(packet))
        if kind != frames.IPV6:
            raise Malformed("neither IP nor ARP")
        protocol, source, payload = frames.ipv6_parts(packet)
        if protocol == frames.ICMPV6:
            return "neighbour", self._frame(kind, frames.advertisement(source, payload))
        if protocol != frames.UDP:
            raise Malformed("neither UDP nor ICMPv6")
        reply = answer6.answer(wire6.parse(payload), self.guest)
        return "dhcp6", self._frame(kind, reply and frames.udp6(source, reply))

    def _frame(self, kind: bytes, packet: bytes | None) -> bytes | None:
        return packet and self._mac + self._mark + kind + packet

    def _dhcp4(self, message: bytes) -> bytes | None:
        """A guest's requests differ only in xid and secs, so a reply is rendered once."""
        key = message[:4] + message[10:]
        if parts := self._replies.get(key):
            return parts[0] + message[4:8] + parts[1]
        request = wire4.parse(message)
        if request.kind == wire4.DECLINE and not self._declined:
            self._declined = True
            LOG.warning("Port %s declines its address: another machine has it", self.guest.port.id)
        if not (reply := answer4.answer(request, self.guest)):
            return None
        # RFC 2131, section 4.1.
        if reply.client_address != NO_ADDRESS:
            mac, address = self._mac, reply.client_address
        elif reply.broadcast:
            mac, address = frames.EVERYONE, frames.BROADCAST
        else:
            mac, address = self._mac, reply.your_address
        encoded = wire4.encode(reply, request, answer4.room(request, self.guest))
        frame = mac + self._mark + frames.IPV4 + frames.udp4(address, encoded)
        if len(self._replies) >= _REMEMBERED:
            self._replies.clear()
        self._replies[key] = frame[: DHCP4_START + 4], frame[DHCP4_START + 8 :]
        return frame


def is_renewal(reply: bytes) -> bool:
    client_address = reply[DHCP4_START + 12 : DHCP4_START + 16]
    return reply[12:14] == frames.IPV4 and client_address != NO_ADDRESS
