"""Explain to an operator, from the guest table, why taps or networks are not served. No I/O."""

from collections.abc import Collection, Mapping

from metadata_proxy.agents.compute import tap_state
from metadata_proxy.agents.compute.tap_state import TapState
from metadata_proxy.agents.compute.taps import Tap
from metadata_proxy.model.inventory import Inventory
from metadata_proxy.model.port import Port

_NAMED_TAPS = 3
_NOT_IN_NEUTRON = (
    "Neutron lists no guest's port for host = {host}, but there are taps ({taps}); "
    "set `host` to their ports' binding:host_id, or delete them if they are left over"
)


def unmatched(inventory: Inventory, states: Mapping[Tap, TapState]) -> list[Tap]:
    """List the taps for which a sync has found no port."""
    asked = [tap for tap, state in states.items() if state.looked_up or state.foreign]
    return sorted(tap_state.unmatched(asked, inventory), key=lambda tap: tap.name)


def serves_nobody(
    host: str,
    inventory: Inventory,
    states: Mapping[Tap, TapState],
    unserved: Mapping[Tap, str],
    not_listed: str = _NOT_IN_NEUTRON,
) -> str | None:
    """Say why a host with guests' taps serves none of them. A disabled port is not a fault.

    `not_listed` is the message for a source that has no port for the host.
    """
    if tap_state.match(states, inventory).keys() - unserved.keys():
        return None
    if unserved:
        return f"no guest is served: {min(unserved.values())}"
    if not (taps := unmatched(inventory, states)):
        return None
    if inventory.unusable:
        return f"no guest is served: {inventory.unusable[0]}"
    if inventory.ports:
        return None  # The source lists ports, so `host` is right and these taps are leftovers.
    return not_listed.format(host=host, taps=names(taps))


def without_subnet(port: Port) -> str:
    """Say so if none of a port's addresses has a subnet. Only Calico's source has such ports."""
    if not port.fixed_ips or any(ip.subnet_id for ip in port.fixed_ips):
        return ""
    return f"etcd has no usable subnet for {port.fixed_ips[0].address}; is DHCP on for that subnet?"


def network_errors(
    inventory: Inventory, states: Mapping[Tap, TapState], unserved: Mapping[Tap, str]
) -> dict[str, str]:
    """Return one error for each network that has an unusable record, by network id."""
    ports = tap_state.match(states, inventory)
    found = {ports[tap].network_id: reason for tap, reason in unserved.items() if tap in ports}
    return found | {each.network_id: str(each) for each in inventory.unusable if each.network_id}


def names(taps: Collection[Tap]) -> str:
    more = f" and {len(taps) - _NAMED_TAPS} more" * (len(taps) > _NAMED_TAPS)
    return ", ".join(sorted(tap.name for tap in taps)[:_NAMED_TAPS]) + more
