"""`systemd.journal.send` for oslo.log, so that use_journal needs no compiled binding.

The format is journald's native protocol: a name, a 64-bit length and the bytes, per field.
"""

import socket
import struct

SOCKET = "/run/systemd/journal/socket"


def send(message: str, **fields: object) -> None:
    datagram = bytearray()
    for name, value in {"MESSAGE": message, **fields}.items():
        data = str(value).encode()
        datagram += b"%s\n%s%s\n" % (name.encode(), struct.pack("<Q", len(data)), data)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as connection:
        connection.sendto(datagram, SOCKET)
