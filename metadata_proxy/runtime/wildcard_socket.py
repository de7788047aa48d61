"""A UDP socket that is bound to no address, and replies from the address that was asked."""

import socket
import struct
from typing import Any

IP_PKTINFO = 8
# struct in_pktinfo: the interface, the local address for a reply, and the packet's destination.
PKTINFO4 = struct.Struct("i4s4s")
ANCILLARY_BYTES = socket.CMSG_SPACE(20)


def record_destinations(sock: socket.socket) -> None:
    """Call this before binding, since the kernel notes the destination when a packet arrives."""
    if sock.family == socket.AF_INET:
        sock.setsockopt(socket.IPPROTO_IP, IP_PKTINFO, 1)
    else:
        sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_RECVPKTINFO, 1)


class WildcardSocket:
    """A peer is ("TAG ADDRESS", its socket address, the ancillary data that names our address)."""

    def __init__(self, sock: socket.socket, tag: str) -> None:
        self._socket, self._prefix = sock, f"{tag} "

    def recvfrom(self, size: int) -> tuple[bytes, Any]:
        data, ancillary, _, peer = self._socket.recvmsg(size, ANCILLARY_BYTES)
        return data, (self._prefix + peer[0], peer, ancillary)

    def sendto(self, data: bytes, peer: Any) -> int:
        return self._socket.sendmsg([data], peer[2], 0, peer[1])
