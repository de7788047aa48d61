"""The RPC calls for one network: fetch it, and create, update or release this host's DHCP ports."""

from dataclasses import replace

from metadata_proxy.agents.network import network_plan
from metadata_proxy.agents.network.desired_state import DesiredState, NetworkView
from metadata_proxy.agents.network.network_plan import Segment
from metadata_proxy.model.network import Network
from metadata_proxy.model.port import Port
from metadata_proxy.sources.neutron.client import Rejected
from metadata_proxy.sources.neutron.dhcp_plugin_api import DhcpPluginApi


def needs_neutron(view: NetworkView, host: str) -> bool:
    """Return whether the network must be fetched, or its DHCP ports must change."""
    if view.needs_fetch or not view.network:
        return True
    ports = view.dhcp_ports
    needed = network_plan.segments(view.network, ports, host)
    return bool(network_plan.spare_ports(view.network.id, ports, host, needed)) or any(
        network_plan.new_addresses(segment, view.network) is not None for segment in needed
    )


class DhcpPortManager:
    def __init__(self, state: DesiredState, plugin_api: DhcpPluginApi, host: str) -> None:
        self._state, self._plugin_api, self._host = state, plugin_api, host

    def reconcile(self, network_id: str) -> None:
        state = self._state
        if (numbers := state.unreleased(network_id)) is not None:
            for device_id in {
                network_plan.device_id(self._host, network_id, n) for n in numbers | {0}
            }:
                self._plugin_api.release_port(network_id, device_id)
            state.released(network_id)
        if (view := state.view(network_id)) and view.needs_fetch:
            began = state.next_tick()
            state.fetched(network_id, self._plugin_api.network(network_id), began)
            view = state.view(network_id)
        if not view or not view.network:
            return
        try:
            self._reconcile_ports(view.network, list(view.ports.values()))
        except BaseException:
            # Neutron may have carried out the failed call, and a port must not be created twice.
            state.request_refetch(network_id)
            raise

    def _reconcile_ports(self, network: Network, ports: list[Port]) -> None:
        needed = network_plan.segments(network, ports, self._host)
        kept = {segment.device_id for segment in needed}
        for spare in network_plan.spare_ports(network.id, ports, self._host, needed):
            if spare.device_id in kept:  # Neutron releases by device ID, which would take both.
                renamed = self._plugin_api.update_port(spare, device_id=f"{spare.device_id}-spare")
                spare = renamed or spare
            self._release(spare, [p for p in ports if p.device_id == spare.device_id] or [spare])
        for segment in needed:
            if (wanted := network_plan.new_addresses(segment, network)) is not None:
                port = self._acquire(network, segment, wanted, ports)
                if port is None:
                    raise Rejected("Neutron gave no DHCP port; a subnet may have changed")
                self._state.port_changed(port, cast=False)
                if network_plan.new_addresses(replace(segment, port=port), network) is not None:
                    raise Rejected("the DHCP port did not get the addresses asked for")

    def _release(self, port: Port, same_device_id: list[Port]) -> None:
        self._plugin_api.release_port(port.network_id, port.device_id)
        for gone in same_device_id:
            self._state.port_deleted(gone.network_id, gone.id)

    def _acquire(
        self, network: Network, segment: Segment, wanted: list[dict[str, str]], ports: list[Port]
    ) -> Port | None:
        if segment.port:
            port = self._plugin_api.update_port(segment.port, fixed_ips=wanted)
            if port or segment.number in (0, network_plan.FLAT):
                return port
            # Neutron refuses to update a segment's port, so it is replaced, with its addresses.
            self._release(segment.port, [segment.port])
            return self._plugin_api.create_port(network, segment.device_id, wanted)
        for reserved in network_plan.reserved_ports(ports, segment, network):
            addresses = network_plan.new_addresses(replace(segment, port=reserved), network)
            changes = {"fixed_ips": addresses} if addresses else {}
            if port := self._plugin_api.update_port(
                reserved, device_id=segment.device_id, **changes
            ):
                return port
        return self._plugin_api.create_port(network, segment.device_id, wanted)
