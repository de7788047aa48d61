"""Choose the DHCP server identifier and the default DNS servers for a guest. No I/O.

If the guest's subnet has DHCP ports, the server uses their addresses, so a lease is the same
whether a network node or this host gave it. Otherwise each port gets its own link-local server
address, so a guest with several NICs reaches each network's server through the right NIC.
"""

import functools
import ipaddress
import uuid
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from metadata_proxy.model.network import Network
from metadata_proxy.model.port import DHCP_OWNER, Port

MAX_DHCP_ADDRESSES = 32

# 169.254.1.1 to 169.254.63.254, without the addresses that end in 0 or 255.
_BLOCKS, _HOSTS = 63, 254
# Calico and Kubernetes' node-local DNS commonly use these addresses inside guests.
_IN_COMMON_USE = ("169.254.1.1", "169.254.20.10", "169.254.25.10")


@dataclass(frozen=True)
class SharedServerAddresses:
    """Addresses at which all guests are answered. DHCPv4 usually names another; see `choose`.

    `ipv6` is link-local. Only a server on a DHCP port has the last three fields: its global
    address, the DUID of the dnsmasq that it replaced, and other servers beside it.
    """

    mac: str
    ipv4: str
    ipv6: str
    global_ipv6: str = ""
    adopted_duid: bytes = b""
    has_peers: bool = False

    @functools.cached_property
    def duid(self) -> bytes:
        """The DHCPv6 server identifier: an Ethernet DUID-LL (RFC 8415, section 11.4)."""
        return self.adopted_duid or b"\0\3\0\1" + bytes.fromhex(self.mac.replace(":", ""))

    @functools.cached_property
    def packed_ipv6(self) -> bytes:
        return ipaddress.IPv6Address(self.ipv6).packed


@dataclass(frozen=True, slots=True)
class DhcpAddress:
    """One address of a DHCP port, live or reserved."""

    subnet_id: str
    address: str
    mac: str


@dataclass(frozen=True, slots=True)
class ServerChoice:
    """The server identifier of a DHCPv4 reply, and the resolvers for a subnet that names none."""

    server_id: str
    resolvers: tuple[str, ...]


def dhcp_addresses(port: Port, others: Iterable[Port]) -> tuple[DhcpAddress, ...]:
    """List the DHCP ports' addresses in the port's subnets, in the same order on every host."""
    subnets, port_addresses = (
        {ip.subnet_id for ip in port.fixed_ips},
        {ip.address for ip in port.fixed_ips},
    )
    return tuple(
        DhcpAddress(ip.subnet_id, ip.address, other.mac)
        for other in sorted(others, key=lambda other: other.id)
        if other.owner == DHCP_OWNER
        for ip in other.fixed_ips
        if ip.subnet_id in subnets and ip.address not in port_addresses
    )[:MAX_DHCP_ADDRESSES]


def link_local_address(port: Port, network: Network, fallback: str) -> str:
    """Derive a port's server address from its id, so that it survives a migration.

    Return `fallback` if the network's subnets cover every candidate.
    """
    first = uuid.UUID(port.id).int
    # Each step lands in another /24, in case the network has a link-local subnet of its own.
    for step in range(_BLOCKS):
        address = f"169.254.{1 + (first + step) % _BLOCKS}.{1 + first // _BLOCKS % _HOSTS}"
        parsed = ipaddress.IPv4Address(address)
        if address not in _IN_COMMON_USE and not any(parsed in s.cidr for s in network.subnets):
            return address
    return fallback


def choose(
    dhcp_ports: Sequence[str],
    link_local: str,
    shared: str,
    addressed_to: str,
    *,
    is_configured: bool,
) -> ServerChoice:
    """Choose the addresses that a DHCPv4 reply names.

    `shared` is the server's IPv4 address that is the same for every guest. `addressed_to` is the
    address that the request names or was sent to.

    Some clients set up routes only when they first get an address. So a client that is already
    configured must not be moved to a link-local address to which it may have no route.
    """
    if dhcp_ports:
        return ServerChoice(
            addressed_to if addressed_to in dhcp_ports else dhcp_ports[0], tuple(dhcp_ports)
        )
    if shared in (addressed_to, link_local):
        return ServerChoice(shared, (shared,))
    if is_configured and addressed_to != link_local:
        return ServerChoice(link_local, (shared, link_local))
    return ServerChoice(link_local, (link_local,))
