"""The stand-in Neutron, with the calls of a DHCP agent.

It sends no notifications, so an agent learns only of what exists at its first sync.
"""

import uuid
from collections.abc import Mapping
from ipaddress import IPv4Network
from typing import Any

import oslo_messaging

from metadata_proxy.demo.neutron import DemoNeutron, PortDict
from metadata_proxy.model.port import DHCP_OWNER

_NetworkDict = dict[str, Any]


class DemoDhcpNeutron(DemoNeutron):
    """Every network is scheduled to whoever asks. `ready` has the ports reported as served."""

    def __init__(self, transport_url: str) -> None:
        super().__init__(transport_url)
        self.networks: dict[str, IPv4Network] = {}
        self.ready: set[str] = set()

    def _endpoints(self) -> list[object]:
        return [*super()._endpoints(), _DhcpEndpoint(self)]

    def add_network(self, cidr: IPv4Network) -> str:
        """Add a network with one subnet. Both get the returned id, as `add_port` expects."""
        self.networks[network_id := str(uuid.uuid4())] = cidr
        return network_id

    def network_info(self, network_id: str) -> _NetworkDict:
        subnet = {
            "id": network_id,
            "cidr": str(self.networks[network_id]),
            "enable_dhcp": True,
            "gateway_ip": str(self.networks[network_id][1]),
            "dns_nameservers": [],
            "host_routes": [],
        }
        return {
            "id": network_id,
            "admin_state_up": True,
            "mtu": 1500,
            "subnets": [subnet],
            "ports": self.get_ports({"network_id": [network_id]}),
        }


class _DhcpEndpoint:
    """The further methods that a DHCP agent calls, with Neutron's argument names."""

    target = oslo_messaging.Target(version="1.5")

    def __init__(self, neutron: DemoDhcpNeutron) -> None:
        self._neutron = neutron

    def get_active_networks_info(self, context: object, **_: object) -> list[_NetworkDict]:
        return [self._neutron.network_info(each) for each in self._neutron.networks]

    def get_network_info(self, context: object, network_id: str, **_: object) -> _NetworkDict:
        return self._neutron.network_info(network_id)

    def create_dhcp_port(self, context: object, host: str, port: Mapping[str, Any]) -> PortDict:
        network_id = port["port"]["network_id"]
        return self._neutron.add_port(
            network_id,
            str(self._neutron.networks[network_id][2]),
            device_id=port["port"]["device_id"],
            device_owner=DHCP_OWNER,
            **{"binding:host_id": host},
        )

    def dhcp_ready_on_ports(self, context: object, port_ids: list[str]) -> None:
        self._neutron.ready.update(port_ids)
