"""The state that a compute worker hands to its successor, as JSON. No I/O.

A request that waits in the service namespace's sockets carries only a redirect ID. So the state
says which tap and port each ID stands for, and which IDs have ever been given out. It also holds
the guest table and the DNS zones, so that the successor depends on neither the disk nor Neutron.
"""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from metadata_proxy.agents.compute import state_file
from metadata_proxy.agents.compute.guest_table import TableExport
from metadata_proxy.agents.compute.tap_state import TapState
from metadata_proxy.agents.compute.taps import Tap
from metadata_proxy.privileged import nft_rules
from metadata_proxy.privileged.nft_rules import TapRedirect
from metadata_proxy.protocols.dns.zone_cache import ZoneExport
from metadata_proxy.protocols.dns.zones import AddressRecord, Zone

# Raise this when the JSON changes incompatibly, when the service namespace's devices, addresses or
# sockets change, or when a redirect ID is written into packets in another way. An upgrade or a roll
# back across such a change starts with a new namespace. Other changes to the rules do not count.
LAYOUT = 1

_SETS = "ovs_instances", "candidates"  # The fields of TapState that JSON holds as lists.


@dataclass(frozen=True)
class HandoverState:
    """`sockets` has inodes and `devices` has interface indexes, both by name.

    `rules` is the helper's record of the nftables table, or None if the table must be rewritten.
    `zones` are the cached DNS names, which were made with `dns_domain`.
    """

    epoch: str
    host: str
    sockets: Mapping[str, int]
    devices: Mapping[str, int]
    rules: Mapping[str, Any] | None
    table: TableExport
    has_inventory: bool
    dns_domain: str
    zones: Sequence[ZoneExport]


def is_running_out(last_redirect_id: int) -> bool:
    return last_redirect_id > nft_rules.MAX_REDIRECT_ID // 8 * 7


def encode(state: HandoverState) -> bytes:
    table = state.table
    shared: dict[Tap, list[Any]] = {}
    for tap, (port_id, redirect) in table.redirects.items():
        if tap.port_id:
            shared.setdefault(tap.device, []).append([port_id, redirect.fields()])
    taps = [
        {
            "device": [tap.name, tap.index, tap.carrier_up_count],
            "state": dataclasses.asdict(each)
            | {name: sorted(getattr(each, name)) for name in _SETS},
            "redirect": (found := table.redirects.get(tap)) and [found[0], found[1].fields()],
            "shared": shared.get(tap, []),
        }
        for tap, each in table.states.items()
    ]
    content = vars(state) | {
        "layout": LAYOUT,
        "zones": [(each[0], _zone_fields(each.zone), *each[2:]) for each in state.zones],
        "table": {
            "inventory": state_file.inventory_fields(table.inventory),
            "taps": taps,
            "last_redirect_id": table.last_redirect_id,
        },
    }
    return json.dumps(content).encode()


def decode(data: bytes, pins: Mapping[Tap, str]) -> HandoverState:
    """Read a state, keeping only the taps that the same guest still holds.

    `pins` maps each present tap to the pin on its device. Raises if the state is unusable.
    """
    raw = json.loads(data)
    if raw["layout"] != LAYOUT:
        raise ValueError(f"its layout is {raw['layout']}, and this release has {LAYOUT}")
    present = {(tap.name, tap.index, tap.carrier_up_count): tap for tap in pins}
    states, redirects = {}, {}
    for each in raw["table"]["taps"]:
        if not (tap := present.get(tuple(each["device"]))):
            continue
        state = TapState(**each["state"] | {name: frozenset(each["state"][name]) for name in _SETS})
        if state.on_device and pins[tap] != state.pin:
            continue  # Another device has taken the tap's name and index.
        # Only a pin shows for certain that the tap is older than the inventory.
        states[tap] = dataclasses.replace(
            state, looked_up=state.looked_up and bool(state.pin) and pins[tap] == state.pin
        )
        if each["redirect"]:
            redirects[tap] = each["redirect"][0], TapRedirect.of(each["redirect"][1])
        for port_id, redirect in each.get("shared", ()):
            redirects[dataclasses.replace(tap, port_id=port_id)] = port_id, TapRedirect.of(redirect)
    inventory = state_file.parse_inventory(raw["table"]["inventory"])
    table = TableExport(inventory, states, redirects, raw["table"]["last_redirect_id"])
    zones = [ZoneExport(key, _parse_zone(zone), *rest) for key, zone, *rest in raw["zones"]]
    fields: dict[str, Any] = raw | {"table": table, "zones": zones}
    return HandoverState(*(fields[each.name] for each in dataclasses.fields(HandoverState)))


def _zone_fields(zone: Zone) -> dict[str, Any]:
    def record(each: AddressRecord) -> list[str]:
        return [each.address.hex(), each.fqdn.hex(), each.port_id]

    return {
        "by_name": {name.hex(): [*map(record, found)] for name, found in zone.by_name.items()},
        "by_address": [*map(record, zone.by_address.values())],
        "domains": [each.hex() for each in zone.domains],
        "non_terminals": [each.hex() for each in zone.non_terminals],
        "port_ids": [*zone.port_ids],
    }


def _parse_zone(raw: Mapping[str, Any]) -> Zone:
    def record(each: list[str]) -> AddressRecord:
        return AddressRecord(bytes.fromhex(each[0]), bytes.fromhex(each[1]), each[2])

    return Zone(
        {bytes.fromhex(name): (*map(record, found),) for name, found in raw["by_name"].items()},
        {each.address: each for each in map(record, raw["by_address"])},
        frozenset(map(bytes.fromhex, raw["domains"])),
        frozenset(map(bytes.fromhex, raw["non_terminals"])),
        frozenset(raw["port_ids"]),
    )
