"""Act as a client of dnsmasq, to check which files it has loaded and to release leases."""

import contextlib
import os
import socket
import struct
from dataclasses import dataclass

from metadata_proxy.agents.network.dnsmasq import render
from metadata_proxy.agents.network.dnsmasq.leases import Lease
from metadata_proxy.privileged import daemons
from metadata_proxy.protocols.dhcp import packet4, packet6, values

_DNS_PORT, _AAAA, _INTERNET = 53, 28, 1
_PROBE_MAC = bytes([2, 0, 0, 0, 0, 0])


@dataclass(frozen=True)
class ProbeTarget:
    """Where to reach a dnsmasq. It has all `addresses`, and answers DHCP on those in `ranges`."""

    namespace: str
    device: str
    addresses: tuple[str, ...]
    ranges: tuple[str, ...]


def has_loaded(probe_target: ProbeTarget, generation: bytes, seconds: float) -> bool | None:
    """The reload check: return whether dnsmasq has loaded this generation, or None if it is silent.

    The check uses DNS, or DHCP if nothing listens for DNS. dnsmasq rereads all its files in one
    step of its only thread, so one answer covers them all.
    """
    question = values.domain_bytes(render.RELOAD_CHECK_NAME) + struct.pack("!HH", _AAAA, _INTERNET)
    query = os.urandom(2) + struct.pack("!5H", 0, 1, 0, 0, 0) + question
    with contextlib.suppress(ConnectionRefusedError):
        return _reply_has_generation(
            probe_target, probe_target.addresses[0], _DNS_PORT, 0, query, generation, seconds
        )
    if not probe_target.ranges:
        return True  # With neither DNS nor a range, it serves nothing that could be out of date.
    address = min(probe_target.ranges, key=lambda each: ":" in each)
    try:
        if ":" in address:
            # dnsmasq first spends half a second looking for our MAC.
            ports, request, seconds = packet6.PORTS, _information_request(), seconds + 1
        else:
            ports, request = (packet4.SERVER_PORT, 0), _inform(address)
        return _reply_has_generation(probe_target, address, *ports, request, generation, seconds)
    except ConnectionRefusedError:
        return None


def _reply_has_generation(
    probe_target: ProbeTarget,
    address: str,
    port: int,
    from_port: int,
    request: bytes,
    generation: bytes,
    seconds: float,
) -> bool | None:
    reply = daemons.exchange(probe_target.namespace, address, port, from_port, request, seconds)
    return None if reply is None else generation in reply


def _inform(address: str) -> bytes:
    options = {
        packet4.TYPE: bytes([packet4.INFORM]),
        packet4.WANTED: bytes([render.RELOAD_CHECK_OPTION[4]]),
    }
    return packet4.request(_PROBE_MAC, socket.inet_aton(address), options)


def _information_request() -> bytes:
    wanted = packet6.option(packet6.WANTED, render.RELOAD_CHECK_OPTION[6].to_bytes(2))
    return bytes([packet6.INFORMATION_REQUEST]) + os.urandom(3) + wanted


def release(probe_target: ProbeTarget, lease: Lease, server_id: str) -> None:
    """Send a DHCP release. There is no reliable reply; the lease file shows whether it worked."""
    with contextlib.suppress(ConnectionRefusedError, ValueError):
        if lease.is_v6:
            target = f"{packet6.ALL_SERVERS}%{probe_target.device}"
            request = _release6(lease, server_id)
            daemons.exchange(probe_target.namespace, target, packet6.SERVER_PORT, 0, request, 0)
            return
        # dnsmasq accepts only a release whose server ID is its address in the lease's subnet.
        for server in (each for each in probe_target.ranges if ":" not in each):
            request = _release4(lease, server)
            daemons.exchange(probe_target.namespace, server, packet4.SERVER_PORT, 0, request, 0)


def _bytes(text: str) -> bytes:
    return bytes.fromhex(text.replace(":", ""))


def _release4(lease: Lease, server: str) -> bytes:
    options = {packet4.TYPE: bytes([packet4.RELEASE]), packet4.SERVER_ID: socket.inet_aton(server)}
    if lease.client_id != "*":
        options[packet4.CLIENT_ID] = _bytes(lease.client_id)
    return packet4.request(_bytes(lease.holder), socket.inet_aton(lease.address), options)


def _release6(lease: Lease, server_id: str) -> bytes:
    address = socket.inet_pton(socket.AF_INET6, lease.address) + bytes(8)
    association = (
        int(lease.holder).to_bytes(4) + bytes(8) + packet6.option(packet6.ADDRESS, address)
    )
    options = {
        packet6.CLIENT_ID: _bytes(lease.client_id),
        packet6.SERVER_ID: _bytes(server_id),
        packet6.ASSOCIATION: association,
    }
    return bytes([packet6.RELEASE]) + os.urandom(3) + packet6.options(options.items())
