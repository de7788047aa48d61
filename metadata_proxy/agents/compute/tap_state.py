"""Match taps to ports, and decide which instance is behind each tap. No I/O.

A port that moves to another instance comes back under the same tap name. So each tap gets a pin: a
digest of its port, instance and project. The first lookup that starts after the tap
appeared proposes the pin. Unless Open vSwitch names another instance, the pin is then written on
the device, and never changes afterwards.
"""

import enum
import hashlib
import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from metadata_proxy.agents.compute.taps import Tap, name_for
from metadata_proxy.model.inventory import Inventory
from metadata_proxy.model.port import Port

# A tap that has matched no port for this long is "foreign": it is assumed not to be a guest's.
FOREIGN_SECONDS = 60


@dataclass(frozen=True, slots=True)
class TapState:
    """What is known about one tap.

    `looked_up` says that the current inventory was fetched after the tap appeared. `proposed` is
    the instance of a pin that is not final yet. `ovs_instances` are the instances that Open vSwitch
    names for the tap. If the first lookup found endpoints of several instances, the guest is one of
    those `candidates`.
    """

    looked_up: bool = False
    pin: str = ""
    on_device: bool = False
    proposed: str = ""
    ovs_instances: frozenset[str] = frozenset()
    unmatched_since: float | None = None
    foreign: bool = False
    candidates: frozenset[str] = frozenset()

    def contradicts(self, instance_id: str) -> bool:
        return bool(instance_id and self.ovs_instances - {instance_id.lower()})


class PinStatus(enum.Enum):
    """Whether a tap's guest may read the metadata of its port's instance, or else why not."""

    CONFIRMED = "its tap is pinned to its instance"
    PENDING = "no lookup has confirmed its tap yet"
    DISPUTED = "Open vSwitch names another instance on its tap"
    DUPLICATED = "the endpoints of several instances name its tap"
    MOVED = "it was attached to another instance after its tap was created"
    NO_INSTANCE = "it belongs to no instance"


def digest(port_id: str, instance_id: str, project_id: str) -> str:
    """Compute a pin. It is a hash, as a tenant's device_id may not be valid in a device alias."""
    return hashlib.sha256(json.dumps([port_id, instance_id, project_id]).encode()).hexdigest()


def pin_for(port: Port) -> str:
    return digest(port.id, port.device_id, port.project_id)


def match(taps: Collection[Tap], inventory: Inventory) -> dict[Tap, Port]:
    """Find each tap's port.

    A tap's name holds only the start of the port's id. If two ports share it, neither is served.
    """
    by_name: dict[str, list[Port]] = {}
    for port in inventory.ports.values():
        by_name.setdefault(port.interface_name or name_for(port.id), []).append(port)
    shared = {
        replace(tap, port_id=port.id): port
        for tap in taps
        for port in by_name.get(tap.name, ())
        if port.localport_id
    }
    for name in _unusable_names(inventory):
        by_name.pop(name, None)
    found = {tap: ports[0] for tap in taps if len(ports := by_name.get(tap.name, [])) == 1}
    found = {tap: port for tap, port in found.items() if not port.localport_id} | shared
    return {tap: port for tap, port in found.items() if port.network_id in inventory.networks}


def unmatched(taps: Collection[Tap], inventory: Inventory) -> set[Tap]:
    """Return the taps that have no port, except those of ports known not to be guests'."""
    others, matched = _other_names(inventory), match(taps, inventory)
    return {tap for tap in taps if not (tap in matched or tap.name in others or tap.is_shared)}


def _other_names(inventory: Inventory) -> set[str]:
    return {*map(name_for, inventory.other_ports), *inventory.other_taps}


def _unusable_names(inventory: Inventory) -> set[str]:
    return {name_for(each.id) for each in inventory.unusable if each.kind == "port"}


def after_lookup(
    states: Mapping[Tap, TapState], there_before: Collection[Tap], inventory: Inventory, now: float
) -> dict[Tap, TapState]:
    """Update the states after a lookup. `there_before` are the taps that existed when it began."""
    matched = match(states, inventory)
    explained = _other_names(inventory) | _unusable_names(inventory)
    updated = dict(states)
    for tap in states.keys() & there_before:
        state = replace(states[tap], looked_up=True)
        if port := matched.get(tap):
            state = replace(state, unmatched_since=None, foreign=False)
            if port.other_instances and not (state.pin or state.candidates):
                state = replace(
                    state, candidates=frozenset([port.device_id, *port.other_instances])
                )
            may_pin = not state.pin or state.contradicts(state.proposed)
            is_unclear = port.is_disputed() or port.other_instances or has_moved(state, port)
            if may_pin and port.device_id and not is_unclear:
                state = replace(state, pin=pin_for(port), proposed=port.device_id)
        else:
            since = now if state.unmatched_since is None else state.unmatched_since
            foreign = state.foreign or tap.name in explained or now >= since + FOREIGN_SECONDS
            state = replace(state, unmatched_since=since, foreign=foreign)
        updated[tap] = state
    return updated


def after_reading(state: TapState, pin: str, ovs_instances: frozenset[str] | None) -> TapState:
    """Update a state from the device and from Open vSwitch.

    A `pin` found on the device overrides the state's. `ovs_instances` is None if unknown.
    """
    if pin:
        state = replace(state, pin=pin, on_device=True, proposed="")
    return state if ovs_instances is None else replace(state, ovs_instances=ovs_instances)


def has_moved(state: TapState, port: Port) -> bool:
    """Whether the port now belongs to another instance than the one that the tap is pinned to."""
    if state.candidates and port.device_id not in state.candidates:
        return True
    return state.pin not in ("", pin_for(port)) and not state.contradicts(state.proposed)


def may_be_another_instances(state: TapState, port: Port) -> bool:
    """Whether the port's name and options may belong to another instance than the tap's."""
    return has_moved(state, port) or state.contradicts(port.device_id) or port.is_disputed()


def verdict(state: TapState, port: Port) -> PinStatus:
    if not state.looked_up:
        return PinStatus.PENDING
    if port.is_disputed():
        return PinStatus.DISPUTED
    if has_moved(state, port):
        return PinStatus.MOVED
    if port.other_instances and not state.pin:
        return PinStatus.DUPLICATED
    if not port.device_id:
        return PinStatus.NO_INSTANCE
    if state.contradicts(port.device_id):
        return PinStatus.DISPUTED
    # A shared device cannot hold a pin.
    return PinStatus.CONFIRMED if state.on_device or port.localport_id else PinStatus.PENDING
