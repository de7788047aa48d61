"""Neutron's RPC API for DHCP agents. Each call may raise Unavailable, or its subclass Rejected."""

from collections.abc import Mapping, Sequence

from metadata_proxy.model.ids import checked_id
from metadata_proxy.model.network import Network, NetworkSnapshot
from metadata_proxy.model.port import DHCP_OWNER, Port
from metadata_proxy.sources.neutron.client import Rejected, RpcClient, RpcMethod, parsing
from metadata_proxy.sources.neutron.parsing import Raw, parse_port, parse_port_owner, parse_snapshot

_ABOUT_A_NETWORK = ("IpAddressGenerationFailure", "NetworkNotFound", "PortNotFound", "InvalidInput")

_ACTIVE_NETWORKS = RpcMethod("get_active_networks_info", version="1.1")
_NETWORK = RpcMethod("get_network_info")
_CREATE_PORT = RpcMethod("create_dhcp_port", version="1.1", refusals=_ABOUT_A_NETWORK)
_UPDATE_PORT = RpcMethod("update_dhcp_port", version="1.1", refusals=_ABOUT_A_NETWORK)
_RELEASE_PORT = RpcMethod("release_dhcp_port", refusals=_ABOUT_A_NETWORK)
_READY = RpcMethod("dhcp_ready_on_ports", version="1.5")


class DhcpPluginApi:
    def __init__(self, client: RpcClient, host: str, seconds: float) -> None:
        self._client, self._host, self._seconds = client, host, seconds

    def active_networks(self, seconds: float) -> tuple[list[NetworkSnapshot], list[str]]:
        """Return this agent's networks, and the ids of those whose records are unusable."""
        arguments = {"host": self._host, "enable_dhcp_filter": False}
        reply = self._client.call(_ACTIVE_NETWORKS, arguments, seconds)
        with parsing("the list of networks"):
            by_id = {checked_id(each["id"]): each for each in reply}
        snapshots, unusable = [], []
        for network_id, raw in by_id.items():
            try:
                snapshots.append(_snapshot(raw))
            except Rejected:
                unusable.append(network_id)
        return snapshots, unusable

    def network(self, network_id: str) -> NetworkSnapshot | None:
        """Return a network with its ports. Subnets without DHCP are included, as in a sync."""
        reply = self._call(_NETWORK, network_id=network_id, enable_dhcp=None)
        return _snapshot(reply) if reply else None

    def dhcp_ports(self, network_id: str) -> list[Port]:
        """Return the DHCP ports of all agents. A network that does not exist has none."""
        reply = self._call(_NETWORK, network_id=network_id, enable_dhcp=None)
        with parsing("the network"):
            ports = reply["ports"] if reply else ()
            return [parse_port_owner(raw) for raw in ports if raw["device_owner"] == DHCP_OWNER]

    def create_port(
        self, network: Network, device_id: str, fixed_ips: Sequence[Mapping[str, str]]
    ) -> Port | None:
        fields = {
            "name": "",
            "admin_state_up": True,
            "device_id": device_id,
            "network_id": network.id,
            "project_id": network.project_id,
            "tenant_id": network.project_id,
            "fixed_ips": fixed_ips,
        }
        return _port(self._call(_CREATE_PORT, port={"port": fields}))

    def update_port(self, port: Port, **fields: object) -> Port | None:
        changes = {"port": {"network_id": port.network_id, **fields}}
        return _port(self._call(_UPDATE_PORT, port_id=port.id, port=changes))

    def release_port(self, network_id: str, device_id: str) -> None:
        self._call(_RELEASE_PORT, network_id=network_id, device_id=device_id)

    def ready(self, port_ids: Sequence[str]) -> None:
        self._client.call(_READY, {"port_ids": port_ids}, self._seconds)

    def _call(self, method: RpcMethod, **arguments: object) -> Raw | None:
        reply = self._client.call(method, {"host": self._host, **arguments}, self._seconds)
        return reply or None


def _snapshot(raw: Raw) -> NetworkSnapshot:
    with parsing("the network"):
        return parse_snapshot(raw)


def _port(reply: Raw | None) -> Port | None:
    with parsing("the DHCP port"):
        return parse_port(reply) if reply else None
