"""List a network's guests, each with its state and its last lease."""

import time

from metadata_proxy.agents.network.desired_state import DesiredState
from metadata_proxy.model.guest_status import GuestState, GuestStatus, ServiceUse
from metadata_proxy.model.network import Network
from metadata_proxy.model.network_backend import NetworkBackend
from metadata_proxy.model.port import Port
from metadata_proxy.monitoring.activity import ActivitySnapshot


def is_guest(port: Port) -> bool:
    """Neutron's own ports, such as those of routers and DHCP servers, are not guests."""
    return not port.owner.startswith("network:")


def of_network(
    state: DesiredState,
    network_id: str,
    backend: NetworkBackend | None,
    error: str,
    activity: ActivitySnapshot,
) -> list[GuestStatus]:
    """Leave out the guests on a routed network's other segments, which other agents serve."""
    if not (view := state.view(network_id)) or not (network := view.network):
        return []
    local = {subnet.id for subnet in network.subnets if subnet.local}
    ports = [
        port
        for port in filter(is_guest, view.ports.values())
        if not port.fixed_ips or any(ip.subnet_id in local for ip in port.fixed_ips)
    ]
    waiting = {port.id for port in state.unreported(network_id, ports)}
    leases = backend.last_leases(network, view.ports) if backend else {}
    found = []
    for port in ports:
        guest_state, problem = _state(port, network, error, is_waiting=port.id in waiting)
        guest = activity.fill(GuestStatus.of(port, guest_state, problem=problem))
        if not guest.dhcp.requests:  # Only the built-in mode records them.
            guest.dhcp = leases.get(port.id) or ServiceUse(complete_since=time.time())
        found.append(guest)
    return found


def _state(port: Port, network: Network, error: str, *, is_waiting: bool) -> tuple[GuestState, str]:
    if not port.admin_state_up:
        return "disabled", "the port is disabled"
    if not network.up:
        return "disabled", "the network is disabled"
    if error:
        return "failing", error
    if is_waiting:
        return "pending", "DHCP does not serve the port's latest data yet"
    return "served", ""
