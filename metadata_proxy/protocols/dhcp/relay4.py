"""DHCPv4 through a relay (RFC 1542 and 3046), and on other links than Ethernet. No I/O.

`packet4` knows only direct requests on Ethernet. This module takes off what differs, and puts it
back on the reply.
"""

from typing import NamedTuple

from metadata_proxy.model.errors import MalformedPacket
from metadata_proxy.protocols.dhcp import packet4
from metadata_proxy.protocols.dhcp.packet4 import NO_ADDRESS, Dhcp4Request

ETHERNET = b"\1\6"

_AGENT_INFORMATION, _SUBNET_SELECTION, _LINK_SELECTION = 82, 118, 5
_MEDIUM, _RELAY, _HARDWARE = slice(1, 3), slice(24, 28), slice(28, 44)
_MIN_MESSAGE_BYTES = 300


class Envelope(NamedTuple):
    """`medium` is the hardware's type and length. InfiniBand's length is 0 (RFC 4390).

    `link` is an address on the client's link if the request names one, and `relay` is giaddr.
    """

    medium: bytes
    hardware: bytes
    relay: bytes
    link: bytes
    agent_information: bytes | None


def parse(data: bytes) -> tuple[Dhcp4Request, Envelope]:
    """Raises MalformedPacket."""
    request = packet4.parse(data[:1] + ETHERNET + data[3:24] + NO_ADDRESS + data[28:])
    relay, information = data[_RELAY], request.options.get(_AGENT_INFORMATION)
    if data[2] > len(data[_HARDWARE]):
        raise MalformedPacket("the hardware address is too long")
    selected = _sub_option(information or b"", _LINK_SELECTION) if relay != NO_ADDRESS else b""
    named = (selected, request.options.get(_SUBNET_SELECTION, b"") * (relay != NO_ADDRESS), relay)
    link = next(each for each in named if len(each) == len(NO_ADDRESS))
    return request, Envelope(data[_MEDIUM], data[_HARDWARE], relay, link, information)


def _sub_option(area: bytes, code: int) -> bytes:
    while len(area) >= 2 and area[0] != code:
        area = area[2 + area[1] :]
    return area[2 : 2 + area[1]] if len(area) >= 2 else b""


def wrap(reply: bytes, envelope: Envelope) -> bytes:
    """Address a reply from `packet4.encode` as its request was addressed."""
    head = reply[:1] + envelope.medium + reply[3:24] + envelope.relay + envelope.hardware
    reply = head + reply[len(head) :]
    if envelope.agent_information is None:
        return reply
    # The relay removes this option again, so it must be last and takes none of the client's room.
    echo = packet4.option(_AGENT_INFORMATION, envelope.agent_information)
    return (reply.rstrip(b"\0")[:-1] + echo + b"\xff").ljust(_MIN_MESSAGE_BYTES, b"\0")
