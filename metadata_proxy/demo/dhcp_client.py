"""Take a DHCPv4 lease with BusyBox's udhcpc or, without BusyBox, with a minimal client of our own.

dhclient and dhcpcd are not used: they read the machine's config, and AppArmor may confine them.
"""

import contextlib
import shutil
import socket
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from ipaddress import IPv4Interface
from pathlib import Path

from metadata_proxy.demo.steps import STEP_SECONDS, StepFailed
from metadata_proxy.model.errors import MalformedPacket
from metadata_proxy.privileged import system
from metadata_proxy.protocols.dhcp import packet4
from metadata_proxy.protocols.link import frames

_NETMASK, _CLASSLESS_ROUTES = 1, 121
_YOUR_ADDRESS, _TRANSACTION = slice(16, 20), slice(4, 8)
_ETH_P_IP = 0x0800
_TRIES = STEP_SECONDS // 2


@dataclass(frozen=True)
class DemoLease:
    """`routes` has pairs of destination and next hop."""

    client: str
    address: IPv4Interface
    server: str
    routes: tuple[tuple[str, str], ...]


def take_lease(device: str, mac: str, folder: Path) -> DemoLease:
    """Take a lease in this thread's network namespace, without configuring the device."""
    if shutil.which("busybox") and "udhcpc" in system.run("busybox", "--list").split():
        return _with_udhcpc(device, folder)
    return _with_own_client(device, frames.packed_mac(mac))


def _with_udhcpc(device: str, folder: Path) -> DemoLease:
    # udhcpc runs `SCRIPT EVENT`. With sh as the script, the folder may be mounted noexec.
    (folder / "deconfig").touch()
    (folder / "bound").write_text('echo "$ip/$mask $serverid $staticroutes"\n')
    command = ["busybox", "udhcpc", "-fnq", "-i", device, "-s", "/bin/sh", "-O", "staticroutes"]
    command += ["-T", "1", "-t", str(_TRIES)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=STEP_SECONDS)
    if done.returncode or not done.stdout:
        raise StepFailed(f"udhcpc got no lease: {' '.join(done.stderr.split())[-200:]}")
    address, server, *words = done.stdout.split()
    routes = tuple(zip(words[::2], words[1::2], strict=True))
    return DemoLease("BusyBox's udhcpc", IPv4Interface(address), server, routes)


def _with_own_client(device: str, mac: bytes) -> DemoLease:
    with socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM) as link:
        link.bind((device, _ETH_P_IP))
        offered, options = _exchange(link, mac, packet4.DISCOVER, {}, packet4.OFFER)
        server = options[packet4.SERVER_ID]
        choice = {packet4.REQUESTED_ADDRESS: offered, packet4.SERVER_ID: server}
        leased, options = _exchange(link, mac, packet4.REQUEST, choice, packet4.ACK)
    address = IPv4Interface((leased, socket.inet_ntoa(options[_NETMASK])))
    routes = parse_routes(options.get(_CLASSLESS_ROUTES, b""))
    return DemoLease("the demo's own DHCP client", address, socket.inet_ntoa(server), routes)


def _exchange(
    link: socket.socket, mac: bytes, kind: int, options: Mapping[int, bytes], expected: int
) -> tuple[bytes, Mapping[int, bytes]]:
    """Broadcast a request until it is answered. Returns the reply's address and options."""
    usual = {packet4.TYPE: bytes([kind]), packet4.WANTED: bytes([_NETMASK, _CLASSLESS_ROUTES])}
    request = packet4.request(mac, packet4.NO_ADDRESS, {**usual, **options})
    ports = packet4.CLIENT_PORT, packet4.SERVER_PORT
    packet = frames.udp4(packet4.NO_ADDRESS, frames.BROADCAST, ports, request)
    link.settimeout(1)
    for _ in range(_TRIES):
        link.sendto(packet, (link.getsockname()[0], _ETH_P_IP, 0, 0, frames.BROADCAST_MAC))
        # The socket also gets other packets, such as the bridge's IGMP reports.
        with contextlib.suppress(TimeoutError, MalformedPacket):
            reply = frames.udp4_payload(link.recv(2**16))
            # A reply has a request's layout, and differs in its first byte.
            parsed = packet4.parse(request[:1] + reply[1:])
            if (parsed.kind, parsed.transaction) == (expected, request[_TRANSACTION]):
                return reply[_YOUR_ADDRESS], parsed.options
    raise StepFailed(f"the guest got no lease in {_TRIES} tries")


def parse_routes(value: bytes) -> tuple[tuple[str, str], ...]:
    """Parse option 121, in which a destination has only its significant bytes (RFC 3442)."""
    routes = []
    while value:
        hop_at = 1 + (value[0] + 7) // 8
        destination = socket.inet_ntoa(value[1:hop_at].ljust(4, b"\0"))
        routes.append((f"{destination}/{value[0]}", socket.inet_ntoa(value[hop_at : hop_at + 4])))
        value = value[hop_at + 4 :]
    return tuple(routes)
