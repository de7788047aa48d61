"""Describe each tap of the guest table for `guests` and `explain`. No I/O."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from metadata_proxy.agents.compute import readiness, tap_state
from metadata_proxy.agents.compute.guest_entry import GuestEntry
from metadata_proxy.agents.compute.tap_state import PinStatus, TapState
from metadata_proxy.agents.compute.taps import Tap, name_for
from metadata_proxy.model.guest_status import GuestState, GuestStatus
from metadata_proxy.model.inventory import Inventory
from metadata_proxy.model.port import Port
from metadata_proxy.privileged.nft_rules import TapRedirect


@dataclass(frozen=True)
class HostFacts:
    """What decides the taps' states. The fields are those of GuestTable, RuleSync and TapPinner."""

    inventory: Inventory
    states: Mapping[Tap, TapState]
    entries: Mapping[Tap, GuestEntry]
    unserved: Mapping[Tap, str]
    applied: Mapping[int, TapRedirect]
    refused: Mapping[int, str]
    rule_error: str
    pin_error: str
    local_metadata: bool


def describe(facts: HostFacts) -> list[GuestStatus]:
    """List the taps by name, except those of ports that are known not to be guests'."""
    found = []
    for tap, port in tap_state.match(facts.states, facts.inventory).items():
        state, problem = _state(tap, port, facts)
        is_withheld = tap_state.may_be_another_instances(facts.states[tap.device], port)
        shown = replace(port, device_id="") if is_withheld else port
        found.append(GuestStatus.of(shown, state, tap.name, problem))
    unusable = {name_for(r.id): str(r) for r in facts.inventory.unusable if r.kind == "port"}
    for tap in tap_state.unmatched(facts.states, facts.inventory):
        problem = unusable.get(tap.name) or (
            "no usable port is known for this tap on this host"
            if facts.states[tap].looked_up or facts.states[tap].foreign
            else "no sync has ended since this tap appeared"
        )
        found.append(GuestStatus("unmatched", tap=tap.name, problem=problem))
    return sorted(found, key=lambda each: each.tap)


def _state(tap: Tap, port: Port, facts: HostFacts) -> tuple[GuestState, str]:
    if not port.admin_state_up:
        return "disabled", "the port is disabled"
    if not facts.inventory.networks[port.network_id].up:
        return "disabled", "the port's network is disabled"
    if reason := facts.unserved.get(tap):
        return "failing", reason
    pin_status = tap_state.verdict(facts.states[tap.device], port)
    if pin_status is PinStatus.MOVED:
        return "failing", "the port was attached to another instance after its tap was created"
    if port.interface_instances == frozenset():
        return "failing", "the port's interface in Open vSwitch has neither vm-uuid nor vm-id"
    if pin_status is PinStatus.DISPUTED:
        return "failing", "Open vSwitch names another instance on the tap than its port does"
    redirect = facts.entries[tap].redirect if tap in facts.entries else None
    if not redirect or facts.applied.get(redirect.redirect_id) != redirect:
        if error := (redirect and facts.refused.get(redirect.redirect_id)) or facts.rule_error:
            return "failing", f"cannot set up the tap's nftables rules: {error}"
        return "pending", "the tap's nftables rules are not in place yet"
    if pin_status is PinStatus.DUPLICATED and facts.local_metadata:
        return "failing", f"the port gets no metadata while {pin_status.value}"
    if pin_status is PinStatus.PENDING and facts.local_metadata:
        if facts.pin_error:
            return "failing", facts.pin_error
        return "pending", "metadata waits until a sync confirms the tap's instance"
    if (problem := readiness.without_subnet(port)) and not facts.local_metadata:
        return "failing", problem
    return "served", ""
