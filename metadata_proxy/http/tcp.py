"""Socket controls that the standard library has no names for."""

import contextlib
import fcntl
import socket
import struct
import termios

_IP_MINTTL, _IPV6_MINHOPCOUNT = 21, 73
_TCP_CLOSE = 7


def drop_incoming(end: socket.socket, dropping: bool) -> None:
    """On a listener this drops SYNs without a reset, so clients send them again later.

    Handshakes that have begun still complete, and their sockets inherit the setting. It works by
    demanding a TTL that ordinary clients do not use. Newer kernels allow a socket filter on TCP
    only with CAP_NET_ADMIN, which a worker has given up.
    """
    least = 255 if dropping else 0
    end.setsockopt(socket.IPPROTO_IP, _IP_MINTTL, least)
    if end.family == socket.AF_INET6:
        end.setsockopt(socket.IPPROTO_IPV6, _IPV6_MINHOPCOUNT, least)


def unacknowledged(connection: socket.socket) -> int:
    """The bytes that the kernel still holds for the peer. A FIN counts as one."""
    count = int(struct.unpack("i", fcntl.ioctl(connection, termios.TIOCOUTQ, bytes(4)))[0])
    # After a reset the kernel drops the bytes, but goes on counting them.
    if count and connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1)[0] == _TCP_CLOSE:
        return 0
    return count


def reset_on_close(connection: socket.socket) -> None:
    """Otherwise the kernel keeps the port and unsent bytes for minutes, outside our limits."""
    with contextlib.suppress(OSError):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
