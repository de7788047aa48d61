"""Pass sockets from the helper to the worker, which oslo.privsep's own channel cannot do."""

import secrets
import socket
import struct
from collections.abc import Callable, Sequence

from metadata_proxy.runtime import handover


def receive(call: Callable[[str], object]) -> list[socket.socket]:
    """In the worker: call an entry point, which must `send` to the address that it is given."""
    name = f"metadata-proxy-{secrets.token_hex()}"
    with socket.create_server(f"\0{name}", family=socket.AF_UNIX) as listener:
        call(name)
        listener.setblocking(False)
        while True:
            with listener.accept()[0] as connection:
                # Any user on the host can connect to an abstract address.
                credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
                if struct.unpack("3i", credentials)[1] == 0:
                    return [socket.socket(fileno=each) for each in handover.receive(connection)[1]]


def send(address: str, sockets: Sequence[socket.socket]) -> None:
    """In the helper, from the worker's network namespace."""
    with socket.socket(socket.AF_UNIX) as worker:
        worker.connect(f"\0{address}")
        handover.send(worker, b".", [each.fileno() for each in sockets])
