"""One network's DHCPv6 leases, as lines of dnsmasq's lease file. No I/O.

This mode needs no leases. But after a switch back, dnsmasq renews only those that it finds in its
file, and nobody else knows the DUID and IAID that a client has chosen.
"""

import socket
import threading
import time
from collections.abc import Callable

from metadata_proxy.agents.network.dnsmasq import leases
from metadata_proxy.model.port import Port
from metadata_proxy.protocols.dhcp import packet6
from metadata_proxy.protocols.dhcp.lease_times import FOREVER

_ASSOCIATION_HEAD_BYTES = 12


class Dhcp6Leases:
    """It holds one lease at most for each address of a port. `number` is a segment's."""

    def __init__(self) -> None:
        self.on_change: Callable[[], None] = lambda: None
        # By segment and address: the MAC of the address's port, and the line.
        self._lines: dict[int, dict[str, tuple[str, str]]] = {}
        self._loaded: set[int] = set()
        self._lock = threading.Lock()

    def note(self, number: int, port: Port, asked: int, reply: bytes) -> None:
        """Record what a reply gives or takes back. `asked` is the kind of the client's message."""
        message = packet6.parse(reply)
        if message.kind != packet6.REPLY or not (duid := message.first(packet6.CLIENT_ID)):
            return
        client, changed = duid.hex(":"), {}
        for body in (body for code, body in message.options if code == packet6.ASSOCIATION):
            for code, value in packet6.parse_options(body[_ASSOCIATION_HEAD_BYTES:]):
                if code == packet6.ADDRESS and (seconds := int.from_bytes(value[20:24])):
                    address = socket.inet_ntop(socket.AF_INET6, value[:16])
                    expiry = 0 if seconds == FOREVER else int(time.time()) + seconds
                    line = f"{expiry} {int.from_bytes(body[:4])} {address} * {client}\n"
                    changed[address] = port.mac, line
        with self._lock:
            held = self._lines.setdefault(number, {})
            for ip in port.fixed_ips if asked == packet6.RELEASE else ():
                if ip.address in held and held[ip.address][1].endswith(f" {client}\n"):
                    changed[ip.address] = port.mac, ""
            held |= changed
        if changed:
            self.on_change()

    def text(
        self, number: int, duid: bytes, read: Callable[[], str], owner: Callable[[str], Port | None]
    ) -> str:
        """Render a segment's file, and forget the leases whose addresses have left their ports.

        `read` returns the file as it is, whose leases are taken over at the first call.
        """
        earlier = [] if number in self._loaded else leases.parse(read()).leases
        self._loaded.add(number)
        with self._lock:
            held = self._lines.setdefault(number, {})
            for lease in earlier:
                if lease.is_v6 and (port := owner(lease.address)):
                    held.setdefault(lease.address, (port.mac, f"{lease.line}\n"))
            entries = held.copy()
        lines = [f"duid {duid.hex(':')}\n"]
        for address, entry in entries.items():
            if (port := owner(address)) and port.mac == entry[0]:
                lines.append(entry[1])
                continue
            with self._lock:
                if held.get(address) is entry:
                    del held[address]
        return "".join(lines)
