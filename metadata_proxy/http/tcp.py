"""Socket controls that the standard library has no names for."""

import contextlib
import fcntl
import socket
import struct
import termios

_TCP_CLOSE = 7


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
