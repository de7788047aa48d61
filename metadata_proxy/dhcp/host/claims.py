"""Which port each tap is, and which instance is behind it. No I/O."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from metadata_proxy.dhcp.host.inventory import Inventory
from metadata_proxy.dhcp.host.taps import Tap, name_for
from metadata_proxy.dhcp.model import Port


@dataclass(frozen=True, slots=True)
class Claim:
    """Whose the port was, by the first lookup that began after its tap appeared."""

    port_id: str
    instance_id: str
    project_id: str


def match(taps: Collection[Tap], inventory: Inventory) -> dict[Tap, Port]:
    """A name holds only part of a port's id. If two ports share that, neither is served."""
    by_name: dict[str, list[Port]] = {}
    for port in inventory.ports.values():
        by_name.setdefault(name_for(port.id), []).append(port)
    found = {tap: ports[0] for tap in taps if len(ports := by_name.get(tap.name, [])) == 1}
    return {tap: port for tap, port in found.items() if port.network_id in inventory.networks}


def claim_of(port: Port) -> Claim:
    return Claim(port.id, port.device_id, port.project_id)


def confirm(
    claims: Mapping[Tap, Claim], there_before: Collection[Tap], inventory: Inventory
) -> dict[Tap, Claim]:
    """A claim is never changed: a port given to another instance leaves the old one on its tap."""
    matched = match(there_before, inventory)
    return {tap: claim_of(port) for tap, port in matched.items() if port.device_id} | dict(claims)
