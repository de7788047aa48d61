"""DHCPv4 through a relay (RFC 1542, 3046), and on other links than Ethernet. No I/O.

`packet4` knows only direct requests on Ethernet. This module takes off what differs, and puts it
back on the reply.
"""

from typing import NamedTuple

from metadata_proxy.model.errors import MalformedPacket
from metadata_proxy.protocols.dhcp import packet4
from metadata_proxy.protocols.dhcp.packet4 import NO_ADDRESS, Dhcp4Request

ETHERNET = b"\1\6"

_AGENT_INFORMATION, _SUBNET_SELECTION = 82, 118
_LINK_SELECTION, _SERVER_OVERRIDE = 5, 11
_MEDIUM, _RELAY, _HARDWARE = slice(1, 3), slice(24, 28), slice(28, 44)
_MIN_MESSAGE_BYTES = 300
# A reply's options begin with its type and then the server identifier, unless it is BOOTP.
_FIRST_OPTION, _SERVER_ID_AT = 240, 245


class Envelope(NamedTuple):
    """`medium` is the hardware's type and length. InfiniBand's length is 0 (RFC 4390).

    `link` is an address on the client's link if the request names one, and `relay` is giaddr.
    `server` is the address that the relay wants named as the server's (RFC 5107), and
    `subnet` the subnet selection, which a reply must repeat (RFC 3011). Both may be empty.
    """

    medium: bytes
    hardware: bytes
    relay: bytes
    link: bytes
    agent_information: bytes | None
    server: bytes = b""
    subnet: bytes = b""


def parse(data: bytes) -> tuple[Dhcp4Request, Envelope]:
    """Raises MalformedPacket."""
    request = packet4.parse(data[:1] + ETHERNET + data[3:24] + NO_ADDRESS + data[28:])
    relay, information = data[_RELAY], request.options.get(_AGENT_INFORMATION)
    if data[2] > len(data[_HARDWARE]):
        raise MalformedPacket("the hardware address is too long")
    if relay == NO_ADDRESS:
        return request, Envelope(data[_MEDIUM], data[_HARDWARE], relay, relay, information)
    subnet = _address(request.options.get(_SUBNET_SELECTION, b""))
    link = _address(_sub_option(information or b"", _LINK_SELECTION)) or subnet or relay
    server = _address(_sub_option(information or b"", _SERVER_OVERRIDE))
    if server and request.options.get(packet4.SERVER_ID) == server:  # It stands for any server.
        request.options = {k: v for k, v in request.options.items() if k != packet4.SERVER_ID}
    return request, Envelope(
        data[_MEDIUM], data[_HARDWARE], relay, link, information, server, subnet
    )


def _address(value: bytes) -> bytes:
    return value if len(value) == len(NO_ADDRESS) and value != NO_ADDRESS else b""


def _sub_option(area: bytes, code: int) -> bytes:
    at = 0
    while at + 2 <= len(area):
        start, end = at + 2, at + 2 + area[at + 1]
        if area[at] == code:
            return area[start:end]
        at = end
    return b""


def wrap(reply: bytes, envelope: Envelope) -> bytes:
    """Address a reply from `packet4.encode` as its request was addressed."""
    head = reply[:1] + envelope.medium + reply[3:24] + envelope.relay + envelope.hardware
    reply = head + reply[len(head) :]
    if envelope.server and reply[_FIRST_OPTION] == packet4.TYPE:
        reply = reply[:_SERVER_ID_AT] + envelope.server + reply[_SERVER_ID_AT + len(NO_ADDRESS) :]
    echo = envelope.subnet and packet4.option(_SUBNET_SELECTION, envelope.subnet)
    if envelope.agent_information is not None:
        # The relay removes this option again, so it is last and takes none of the client's room.
        echo += packet4.option(_AGENT_INFORMATION, envelope.agent_information)
    if not echo:
        return reply
    return (reply.rstrip(b"\0")[:-1] + echo + b"\xff").ljust(_MIN_MESSAGE_BYTES, b"\0")
