"""Answer ARP requests and IPv6 neighbour solicitations. No I/O."""

from collections.abc import Mapping

from metadata_proxy.model.errors import MalformedPacket
from metadata_proxy.protocols.link.frames import ICMPV6, IPV4, ipv6_packet

_ARP_REQUEST, _ARP_REPLY = (b"\0\1" + IPV4 + b"\6\4\0" + bytes([op]) for op in (1, 2))
_SOLICITATION, _ADVERTISEMENT = b"\x87\0", b"\x88\0"
_SOLICITED_OVERRIDE = b"\x60\0\0\0"


def arp_reply(packet: bytes, server_macs: Mapping[bytes, bytes]) -> bytes:
    """Answer an ARP request. `server_macs` maps each of the server's addresses to its MAC."""
    if (
        len(packet) < 28
        or packet[:8] != _ARP_REQUEST
        or (target := packet[24:28]) not in server_macs
    ):
        raise MalformedPacket("not an ARP request for a server address")
    return _ARP_REPLY + server_macs[target] + target + packet[8:18]


def advertisement(
    source: bytes, solicitation: bytes, server_macs: Mapping[bytes, bytes]
) -> bytes | None:
    """Answer a neighbour solicitation (RFC 4861, section 7.2.4).

    Return None for duplicate address detection, so that the guest may use the address itself.
    """
    target = solicitation[8:24]
    if solicitation[:2] != _SOLICITATION or len(target) < 16 or target not in server_macs:
        raise MalformedPacket("not a neighbour solicitation for a server address")
    if not any(source):
        return None
    body = _ADVERTISEMENT + bytes(2) + _SOLICITED_OVERRIDE + target + b"\2\1" + server_macs[target]
    return ipv6_packet(target, source, ICMPV6, body, sum_at=2)
