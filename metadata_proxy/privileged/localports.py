"""The veths through which OVN's ports without a tap reach the agent.

One end is on the integration bridge, as a network's metadata localport. The other end has the
rules of `nft_rules`. It is in the host's own namespace, and a whole tenant network can send to it,
so a table of its own drops every frame that those rules have not taken.
"""

import contextlib
import socket
import threading
from collections.abc import Callable, Sequence

from metadata_proxy.model.constants import LOCALPORT_DEVICE
from metadata_proxy.privileged import CONTEXT, interface_drivers, links, system

GUARD_TABLE = "netdev metadata_proxy_localports"

_lock = threading.Lock()
_guarded: dict[str, int] | None = None  # The devices that the table covers, with their indexes.


def switch_end(device: str) -> str:
    return device.replace("mp-i", "mp-o", 1)


@CONTEXT.entrypoint
def sync_devices(wanted: Sequence[str]) -> None:
    """Make exactly these devices exist, guarded and up."""
    if not all(map(LOCALPORT_DEVICE.fullmatch, wanted)):
        raise OSError("not a localport's device")
    with _lock:
        present = _indexes()
        for device in present.keys() - {*wanted}:
            interface_drivers.delete_device(device)
        new = sorted({*wanted} - present.keys())
        system.ip([f"link add {each} type veth peer name {switch_end(each)}" for each in new])
        _guard(indexes := _indexes())
        down = [each for each, index in indexes.items() if not links.has_carrier(index)]
        ends = [end for each in down for end in (each, switch_end(each))]
        for end in ends:
            # If a firewall flushes the table, these keep IP packets out until it is restored.
            system.sysctl({f"ipv6/conf/{end}/disable_ipv6": 1, f"ipv4/conf/{end}/rp_filter": 1})
            system.fill_checksums(end)
        system.ip([f"link set {end} arp off up" for end in ends])


def _indexes() -> dict[str, int]:
    return {name: i for i, name in socket.if_nameindex() if LOCALPORT_DEVICE.fullmatch(name)}


def _guard(indexes: dict[str, int]) -> None:
    global _guarded
    if indexes == _guarded and (not indexes or _has_chains(len(indexes))):
        return
    lines = [f"add table {GUARD_TABLE}", f"delete table {GUARD_TABLE}"]
    lines += [f"add table {GUARD_TABLE}"] * bool(indexes)
    for device, index in indexes.items():
        hook = f'type filter hook ingress device "{device}" priority 0; policy drop;'
        lines.append(f"add chain {GUARD_TABLE} guard_{index} {{ {hook} }}")
    system.run("nft", "-f", "-", text="\n".join([*lines, ""]))
    _guarded = indexes


def _has_chains(count: int) -> bool:
    with contextlib.suppress(OSError):
        listing = system.run("nft", f"list table {GUARD_TABLE}")
        return listing.count("policy drop") == count and "dormant" not in listing
    return False


ENTRY_POINTS: tuple[Callable[..., object], ...] = (sync_devices,)
