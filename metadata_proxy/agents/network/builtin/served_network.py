"""What the event loops know of one network. No I/O."""

import ipaddress
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from metadata_proxy.agents.network import network_plan
from metadata_proxy.agents.network.builtin.dhcp6_leases import Dhcp6Leases
from metadata_proxy.agents.network.builtin.port_index import PortIndex
from metadata_proxy.agents.network.network_plan import Segment
from metadata_proxy.model.constants import METADATA_V4
from metadata_proxy.model.guest import Guest
from metadata_proxy.model.network import Network, Subnet
from metadata_proxy.model.port import Port
from metadata_proxy.protocols.dhcp import policy
from metadata_proxy.protocols.dhcp.network_guest import NetworkGuest
from metadata_proxy.protocols.dhcp.policy import DhcpSettings, ServicePorts
from metadata_proxy.protocols.dhcp.server_addresses import DhcpAddress, SharedServerAddresses
from metadata_proxy.protocols.link import frames

# Senders are remembered up to twice the number of ports, and at least this many.
_REMEMBERED_SENDERS = 64


@dataclass(frozen=True, eq=False)
class ServedLink:
    """The subnets that one segment's server offers on a link: its own, or one behind a relay."""

    subnets: Mapping[str, Subnet]
    addresses: tuple[DhcpAddress, ...]
    identity: SharedServerAddresses


class Plan:
    """All that follows from a network and Neutron's own ports on it. It never changes.

    `segments` are those that have a DHCP port with an address, by number. `identity_header` is None
    if this node does not pass on the network's metadata requests.
    """

    def __init__(
        self,
        network: Network,
        service_ports: Collection[Port],
        host: str,
        settings: DhcpSettings,
        duids: Mapping[int, bytes],
    ) -> None:
        self.network, self._settings, self.duids = network, settings, duids
        self.needed = network_plan.segments(network, service_ports, host)
        self.segments = {each.number: each for each in self.needed if each.served}
        self._service_ports: ServicePorts = policy.find_service_ports(network, service_ports)
        self.identity_header = network_plan.proxy_identity(network, self._service_ports, settings)
        self._by_id = {subnet.id: subnet for subnet in network.subnets}
        self.links = {number: self._own_link(each) for number, each in self.segments.items()}
        self._relayed: dict[tuple[int, str | None], ServedLink] = {}
        # Stands for all senders of DNS queries that are on the network but are no port.
        self.stranger = Guest(Port(network.id, network.id, "", ()), network)

    def _own_link(self, segment: Segment) -> ServedLink:
        assert segment.port
        mac = segment.port.mac
        held = [DhcpAddress(s.id, str(segment.address_in(s)), mac) for s in segment.served]
        first = {":" in each.address: each.address for each in reversed(held)}
        identity = SharedServerAddresses(
            mac,
            first.get(False, ""),
            _link_local(mac),
            global_ipv6=first.get(True, ""),
            adopted_duid=self.duids.get(segment.number, b""),
            has_peers=True,
        )
        subnets = {subnet.id: subnet for subnet in segment.served if policy.has_range(subnet)}
        return ServedLink(subnets, tuple(held), identity)

    def link(self, number: int, address: bytes) -> ServedLink | None:
        """Find a client's link, from an address on it. With no address it is the segment's own."""
        if not (own := self.links.get(number)) or not any(address):
            return own
        parsed = ipaddress.ip_address(address)
        subnet = next((each for each in self.network.subnets if parsed in each.cidr), None)
        if not subnet:
            return None
        if subnet.segment_id == self.segments[number].served[0].segment_id:
            return own
        if (key := (number, subnet.segment_id)) not in self._relayed:
            there = (each for each in self.network.subnets if each.segment_id == subnet.segment_id)
            subnets = {each.id: each for each in there if policy.has_range(each)}
            self._relayed[key] = ServedLink(subnets, own.addresses, own.identity)
        return self._relayed[key]

    def dhcp_guest(self, port: Port, link: ServedLink) -> NetworkGuest:
        held = (ip.subnet_id for ip in port.fixed_ips)
        return NetworkGuest(
            port=port,
            network=self.network,
            identity=link.identity,
            offer=policy.port_offer(port, self._by_id, self._settings.domain),
            subnets={key: link.subnets[key] for key in held if key in link.subnets},
            dhcp_settings=self._settings,
            dhcp_addresses=link.addresses,
            link_local="",
            service_ports=self._service_ports,
            local_metadata=False,
            routes_via_own_address=False,
        )


def _link_local(mac: str) -> str:
    """The address that Linux derives from a MAC (RFC 4291, appendix A)."""
    first, *rest = frames.packed_mac(mac)
    interface = bytes([first ^ 2, *rest[:2], 0xFF, 0xFE, *rest[2:]])
    return str(ipaddress.IPv6Address(b"\xfe\x80" + bytes(6) + interface))


class ServedNetwork:
    """A change of the network replaces `plan`, and a change of a port updates `index`.

    `place` is the inode of the network's namespace.
    """

    def __init__(self, plan: Plan, index: PortIndex) -> None:
        self.plan, self.index, self.place = plan, index, 0
        self.leases6 = Dhcp6Leases()
        self._guests: dict[str, Guest] = {}

    def guest_at(self, address: str) -> Guest | None:
        """Find the sender of a DNS query. Like dnsmasq, answer only the network's own subnets."""
        plan, port = self.plan, self.index.by_address(address)
        known = self._guests.get(address)
        if known and known.network is plan.network and known.port is (port or plan.stranger.port):
            return known
        if address == METADATA_V4:
            return None  # That is a forwarder's address too, and we have sent ourselves a query.
        parsed = ipaddress.ip_address(address)
        if not (parsed.is_link_local or any(parsed in each.cidr for each in plan.network.subnets)):
            return None
        if len(self._guests) >= max(_REMEMBERED_SENDERS, 2 * len(self.index.ports)):
            self._guests.clear()
        known = self._guests[address] = Guest(port, plan.network) if port else plan.stranger
        return known
