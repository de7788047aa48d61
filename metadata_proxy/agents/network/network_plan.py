"""What a network needs on this host, and which DHCP ports it needs from Neutron. No I/O."""

import uuid
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from metadata_proxy.model.constants import METADATA_V4
from metadata_proxy.model.ids import is_id
from metadata_proxy.model.network import Network, Subnet
from metadata_proxy.model.port import DHCP_OWNER, Port
from metadata_proxy.privileged.interface_config import InterfaceConfig
from metadata_proxy.privileged.interface_drivers import InterfaceDriver
from metadata_proxy.protocols.dhcp import policy
from metadata_proxy.protocols.dhcp.policy import DhcpSettings, ServicePorts

RESERVED = "reserved_dhcp_port"
# The segment number used for a routed network's segment that has no VLAN or tunnel ID.
FLAT = -1
_FLAT_NAME = "None"


@dataclass(frozen=True)
class Segment:
    """Subnets that share a DHCP port and server. `number` is 0 unless the network is routed."""

    number: int
    device_id: str
    subnets: tuple[Subnet, ...]
    port: Port | None

    @property
    def served(self) -> tuple[Subnet, ...]:
        """The subnets in which the port has an address."""
        return tuple(subnet for subnet in self.subnets if self.address_in(subnet))

    @property
    def is_enabled(self) -> bool:
        return bool(self.port and self.port.admin_state_up)

    def address_in(self, subnet: Subnet) -> str | None:
        held = self.port.fixed_ips if self.port else ()
        return next((ip.address for ip in held if ip.subnet_id == subnet.id), None)


def namespace(network_id: str) -> str:
    return f"qdhcp-{network_id}"


def folder(base: Path, network_id: str, number: int) -> Path:
    return base / process_tag(network_id, number)


def process_tag(network_id: str, number: int) -> str:
    """The stock agent's name for a segment's dnsmasq, which is also the path of its folder."""
    return f"{_FLAT_NAME if number == FLAT else number}/{network_id}" if number else network_id


def segment_number(folder_name: str) -> int | None:
    """Parse the name of a segment's folder, or return None if it is not one."""
    if folder_name == _FLAT_NAME:
        return FLAT
    return int(folder_name) if folder_name.isdecimal() else None


def same_port_as(number: int) -> int | None:
    """Return the number that has the same device ID: flat segments share the unrouted one."""
    return {FLAT: 0, 0: FLAT}.get(number)


def device_id(host: str, network_id: str, number: int = 0) -> str:
    agent = uuid.uuid5(uuid.NAMESPACE_DNS, host.partition(".")[0])
    return f"dhcp{agent}-{network_id}" + (f"-{number}" if number > 0 else "")


def segments(network: Network, ports: Iterable[Port], host: str) -> list[Segment]:
    numbers = {key: number or FLAT for key, number in network.segments}
    grouped: dict[int, list[Subnet]] = {}
    for subnet in network.subnets if network.up else ():
        if subnet.dhcp and subnet.local:
            grouped.setdefault(numbers.get(subnet.segment_id or "", 0), []).append(subnet)
    if 0 in grouped and FLAT in grouped:  # Both would use the same DHCP port.
        grouped[FLAT] += grouped.pop(0)
    # If two ports have the same device ID, always choose the one with the lower port ID.
    ours = {port.device_id: port for port in reversed(own_ports(network.id, ports, host))}
    return [
        Segment(number, name := device_id(host, network.id, number), tuple(some), ours.get(name))
        for number, some in sorted(grouped.items())
    ]


def own_ports(network_id: str, ports: Iterable[Port], host: str) -> list[Port]:
    """Return this host's DHCP ports. Any tenant can set a device ID, but not this device owner."""
    prefix = device_id(host, network_id)
    ours = (p for p in ports if p.owner == DHCP_OWNER and p.device_id.startswith(prefix))
    return sorted(ours, key=lambda port: port.id)


def spare_ports(
    network_id: str, ports: Iterable[Port], host: str, needed: Sequence[Segment]
) -> list[Port]:
    used = {segment.port.id for segment in needed if segment.port}
    return [port for port in own_ports(network_id, ports, host) if port.id not in used]


def reserved_ports(ports: Iterable[Port], segment: Segment, network: Network) -> list[Port]:
    """Return the reserved DHCP ports that earlier agents left and this segment can use."""
    here = {subnet.segment_id for subnet in segment.subnets}
    usable = {subnet.id for subnet in network.subnets if subnet.segment_id in here}
    return [
        port
        for port in ports
        if port.device_id == RESERVED and port.owner == DHCP_OWNER
        if all(ip.subnet_id in usable for ip in port.fixed_ips)
    ]


def new_addresses(segment: Segment, network: Network) -> list[dict[str, str]] | None:
    """Return the `fixed_ips` to request for the DHCP port, or None if it already has them."""
    wanted = {subnet.id for subnet in segment.subnets}
    # Neutron gives every port an address in SLAAC and stateless subnets, even unasked.
    forced = {subnet.id for subnet in network.subnets if policy.is_automatic(subnet)}
    held = {ip.subnet_id: ip.address for ip in (segment.port.fixed_ips if segment.port else ())}
    if wanted <= held.keys() <= wanted | forced:
        return None
    return [
        {"subnet_id": subnet.id}
        | ({"ip_address": held[subnet.id]} if subnet.id in held.keys() - forced else {})
        for subnet in segment.subnets
    ]


def interface_configs(
    network: Network,
    plugged: Sequence[Segment],
    driver: InterfaceDriver,
    dhcp_settings: DhcpSettings,
) -> dict[int, InterfaceConfig]:
    """Plan each segment's device. The first gets the default routes and the metadata address."""
    ports = {segment.number: segment.port for segment in plugged if segment.port}
    devices = tuple(driver.device(port.id) for port in ports.values())
    found = {}
    for segment, device in zip(plugged, devices, strict=True):
        first, port = segment is plugged[0], ports[segment.number]
        addresses = [f"{segment.address_in(s)}/{s.cidr.prefixlen}" for s in segment.served]
        if first and (dhcp_settings.force_metadata or dhcp_settings.isolated_metadata):
            addresses.append(f"{METADATA_V4}/32")
        found[segment.number] = InterfaceConfig(
            namespace=namespace(network.id),
            device=device,
            port_id=port.id,
            mac=port.mac,
            mtu=network.mtu,
            addresses=tuple(addresses),
            gateways=_gateways(segment.served) if first else None,
            siblings=devices,
        )
    return found


def _gateways(subnets: Iterable[Subnet]) -> tuple[str, ...]:
    found: dict[int, str] = {}
    for subnet in subnets:
        if subnet.gateway and not subnet.delegated:
            found.setdefault(subnet.version, subnet.gateway)
    return tuple(found.values())


def proxy_identity(
    network: Network, service_ports: ServicePorts, dhcp_settings: DhcpSettings
) -> tuple[str, str] | None:
    """Return ("Network", ID) or ("Router", ID) for haproxy's header, or None for no haproxy."""
    subnets = [subnet for subnet in network.subnets if subnet.dhcp]
    if service_ports.ovn_metadata or not subnets:
        return None
    if dhcp_settings.metadata_network and (
        dhcp_settings.force_metadata or dhcp_settings.isolated_metadata
    ):
        for subnet in filter(policy.is_metadata_subnet, network.subnets):
            router = service_ports.routers.get(subnet.id, "")
            return ("Router", router) if is_id(router) else ("Network", network.id)
    wanted = any(
        policy.proxies_metadata(subnet, service_ports, dhcp_settings) for subnet in subnets
    )
    return ("Network", network.id) if wanted else None


def is_served(port: Port, network: Network, served: Collection[str]) -> bool:
    """Return whether all of the port's DHCP subnets are `served`. Other agents report the rest."""
    by_id = {subnet.id: subnet for subnet in network.subnets}
    return network.up and all(
        (subnet := by_id.get(ip.subnet_id)) and (subnet.id in served or not subnet.dhcp)
        for ip in port.fixed_ips
    )
