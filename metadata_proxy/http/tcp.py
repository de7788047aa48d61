"""Socket controls that the standard library has no names for."""

import contextlib
import fcntl
import socket
import struct
import termios

_IP_MINTTL, _IPV6_MINHOPCOUNT = 21, 73
_TCP_CLOSE = 7


def drop_incoming(sock: socket.SocketType, dropping: bool) -> None:
    """Turn on or off the silent dropping of incoming packets. Clients resend dropped SYNs.

    Handshakes that have begun still complete, and their sockets inherit the setting. It works by
    requiring a TTL of 255, which ordinary clients do not use. A socket filter would do too, but on
    newer kernels that needs CAP_NET_ADMIN, which a worker has dropped.
    """
    min_ttl = 255 if dropping else 0
    sock.setsockopt(socket.IPPROTO_IP, _IP_MINTTL, min_ttl)
    if sock.family == socket.AF_INET6:
        sock.setsockopt(socket.IPPROTO_IPV6, _IPV6_MINHOPCOUNT, min_ttl)


def unacknowledged(connection: socket.SocketType) -> int:
    """The bytes that the kernel still holds for the peer. A FIN counts as one."""
    count = int(struct.unpack("i", fcntl.ioctl(connection, termios.TIOCOUTQ, bytes(4)))[0])
    # After a reset the kernel drops the bytes, but goes on counting them.
    if count and connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1)[0] == _TCP_CLOSE:
        return 0
    return count


def reset_on_close(connection: socket.SocketType) -> None:
    """Make close() send a reset, or the kernel would keep the port and unsent data for minutes."""
    with contextlib.suppress(OSError):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
