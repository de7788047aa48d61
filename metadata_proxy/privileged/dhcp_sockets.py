"""The helper's entry points for the built-in mode: a DHCP namespace's sockets and limits."""

import contextlib
import os
import select
import signal
import socket
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from metadata_proxy.model.constants import METADATA_V4, METADATA_V6
from metadata_proxy.privileged import (
    CONTEXT,
    daemons,
    helper_lock,
    helper_usage,
    interface_config,
    interface_drivers,
    network_limits,
    socket_passing,
    system,
)
from metadata_proxy.runtime import disk, kernel, socket_filter, wildcard_socket
from metadata_proxy.runtime.socket_filter import ACCEPT, DROP, JUMP_IF_EQUAL, LOAD_BYTE, LOAD_HALF

_V4, _V6, _UDP, _TCP = socket.AF_INET, socket.AF_INET6, socket.SOCK_DGRAM, socket.SOCK_STREAM
# Each kind of IP socket, with its family, type, address and port.
_IP_SOCKETS = {
    "dhcp4": (_V4, _UDP, "", 67),
    "dhcp6": (_V6, _UDP, "", 547),
    "dns-udp4": (_V4, _UDP, "", 53),
    "dns-udp6": (_V6, _UDP, "", 53),
    "dns-tcp4": (_V4, _TCP, "", 53),
    "dns-tcp6": (_V6, _TCP, "", 53),
    "http4": (_V4, _TCP, METADATA_V4, 80),
    "http6": (_V6, _TCP, METADATA_V6, 80),
}
_ETH_P_IPV6, _IP_FREEBIND, _SO_RCVBUFFORCE = 0x86DD, 15, 33
# Room for the requests of a few seconds, which wait there during a restart. It is only a ceiling.
_BUFFER_BYTES = 2**20
# Frames of UDP, directly after the IPv6 header, to the DHCPv6 server's port.
_ONLY_DHCP6 = (
    (LOAD_BYTE, 0, 0, 20),
    (JUMP_IF_EQUAL, 0, 3, socket.IPPROTO_UDP),
    (LOAD_HALF, 0, 0, 56),
    (JUMP_IF_EQUAL, 0, 1, 547),
    ACCEPT,
    DROP,
)
_DHCP6_GROUPS = ("ff02::1:2", "ff05::1:3")
_STOP_MILLISECONDS = 2000
# Each IP version's file of routes, with its columns for the mask or prefix length, and the gateway.
_ROUTE_TABLES = {4: ("route", 7, 2), 6: ("ipv6_route", 1, 4)}


@CONTEXT.entrypoint
def restrict(driver_fields: Mapping[str, Any]) -> None:
    """Allow only this mode's entry points and driver, since its worker parses guests' packets."""
    interface_drivers.allow_only(interface_drivers.InterfaceDriver(**driver_fields))
    allowed: tuple[object, ...] = (open_sockets, open_upstream, set_limits, end_daemons)
    allowed += (has_addresses, default_routes)
    allowed += (helper_lock.take_over, helper_usage.measure, *interface_config.ENTRY_POINTS)
    CONTEXT.is_entrypoint = lambda func: func in allowed  # type: ignore[method-assign]


def _inside(namespace: str) -> contextlib.AbstractContextManager[None]:
    return system.inside(interface_config.dhcp_namespace(namespace))


@CONTEXT.entrypoint
def has_addresses(namespace: str, addresses: Sequence[str]) -> bool:
    """Whether the namespace holds all these addresses, which may have prefix lengths.

    Linux chooses an address as the source for itself only if it is local. Nothing is sent.
    """
    with contextlib.suppress(OSError), _inside(namespace):
        for address in (each.partition("/")[0] for each in addresses):
            with socket.socket(family := _V6 if ":" in address else _V4, _UDP) as sock:
                sock.connect((address, 53))
                source = sock.getsockname()[0]
            if socket.inet_pton(family, source) != socket.inet_pton(family, address):
                return False
        return True
    return False


@CONTEXT.entrypoint
def default_routes(namespace: str) -> list[int]:
    """The IP versions for which the namespace has a default route through a gateway."""
    found = []
    with contextlib.suppress(OSError), _inside(namespace):
        for version, (name, length, gateway) in _ROUTE_TABLES.items():
            rows = map(str.split, disk.read(Path("/proc/thread-self/net", name)).splitlines())
            if any(not row[length].strip("0") and row[gateway].strip("0") for row in rows):
                found.append(version)
    return found


@CONTEXT.entrypoint
def open_sockets(
    namespace: str, device: str, kinds: Sequence[str], address: str
) -> tuple[int, int]:
    """Open sockets on the device, and send them to the worker, in order.

    Returns the namespace's inode and the device's index. An open socket keeps its namespace alive,
    so a new namespace never has the same inode.
    """
    with contextlib.ExitStack() as stack:
        with _inside(namespace):
            try:
                index = socket.if_nametoindex(device)
            except OSError:
                raise OSError("the DHCP port's device is gone") from None
            inode, opened = os.stat("/proc/thread-self/ns/net").st_ino, []
            for kind in kinds:
                family, style = _IP_SOCKETS.get(kind, (socket.AF_PACKET, socket.SOCK_RAW))[:2]
                opened.append(sock := stack.enter_context(socket.socket(family, style)))
                try:
                    _bind(sock, kind, device, index)
                except OSError as error:
                    raise OSError(f"cannot open {kind} in {namespace}: {error.strerror}") from None
        socket_passing.send(address, opened)
    return inode, index


def _bind(sock: socket.socket, kind: str, device: str, index: int) -> None:
    if sock.type != _TCP:
        try:
            sock.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, _BUFFER_BYTES)
        except PermissionError:  # The root of a user namespace may not exceed net.core.rmem_max.
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _BUFFER_BYTES)
    if kind == "frames":  # It sends to clients without an address, and shows DHCPv6 clients' MACs.
        socket_filter.attach(sock, _ONLY_DHCP6)
        sock.bind((device, _ETH_P_IPV6))
        return
    family, style, address, port = _IP_SOCKETS[kind]
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, device.encode())
    sock.setsockopt(socket.IPPROTO_IP, _IP_FREEBIND, 1)
    if family == _V6:
        sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
    if style == _UDP:  # A reply must come from the address that was asked.
        wildcard_socket.record_destinations(sock)
    if kind == "dhcp6":  # It only holds the port and the groups, since `frames` gets the requests.
        socket_filter.attach(sock, [DROP])
        for group in _DHCP6_GROUPS:
            request = socket.inet_pton(_V6, group) + index.to_bytes(4, sys.byteorder)
            sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_JOIN_GROUP, request)
    sock.bind((address, port, 0, index) if family == _V6 else (address, port))
    if style == _TCP:
        sock.listen(1024)


@CONTEXT.entrypoint
def open_upstream(namespace: str, families: Sequence[int], is_tcp: bool, address: str) -> None:
    """Send the worker unbound sockets, with which it forwards DNS from inside the namespace."""
    if not {*families} <= {_V4, _V6}:
        raise OSError("not an IP socket")
    with contextlib.ExitStack() as stack:
        with _inside(namespace):
            style = _TCP if is_tcp else _UDP
            opened = [stack.enter_context(socket.socket(each, style)) for each in families]
        socket_passing.send(address, opened)


@CONTEXT.entrypoint
def set_limits(namespace: str, devices: Sequence[str], dhcp_rate: int, dns_rate: int) -> None:
    with _inside(namespace):
        system.run("nft", "-f", "-", text=network_limits.table(devices, dhcp_rate, dns_rate))


@CONTEXT.entrypoint
def end_daemons(namespace: str) -> list[str]:
    """End each dnsmasq and haproxy in the namespace, and return their names."""
    with _inside(namespace):
        pass
    ended = []
    for pid, program, marker in daemons.orphans(namespace, []):
        with contextlib.suppress(ProcessLookupError), contextlib.ExitStack() as stack:
            stack.callback(os.close, pidfd := kernel.open_process(pid))
            (exits := select.poll()).register(pidfd, select.POLLIN)
            for number in signal.SIGTERM, signal.SIGKILL:
                daemons.send(pid, program, marker, number, "")
                if exits.poll(_STOP_MILLISECONDS):
                    break
            else:
                raise OSError(f"{program} {pid} does not exit")
            ended.append(program)
    return ended
