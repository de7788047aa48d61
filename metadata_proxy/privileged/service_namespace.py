"""Host mode's service namespace: an unnamed network namespace that holds the worker's sockets.

Two veth pairs join it to the host, and only the rules in `nft_rules` send frames to them. It exists
as long as a process holds one of its sockets. Each worker has its own helper, which either creates
the namespace or adopts the previous helper's.
"""

import contextlib
import os
import socket
from collections.abc import Mapping, Sequence
from typing import Any

from metadata_proxy.model.constants import METADATA_V6, SERVER_MAC, SERVER_V4, SERVER_V6
from metadata_proxy.privileged import (
    CONTEXT,
    drop_flows,
    helper_lock,
    helper_usage,
    interface_drivers,
    localports,
    pins,
    socket_passing,
    stock_connections,
    system,
)
from metadata_proxy.privileged.drop_flows import DropFlows
from metadata_proxy.privileged.nft_rules import FRAMES, STACK, TapRedirect
from metadata_proxy.privileged.rule_loader import RuleLoader

# The sockets that `create` sends to the worker, in order.
SOCKETS = ("frames", "dns-udp4", "dns-tcp4", "http4", "dns-udp6", "dns-tcp6", "http6")

_ETH_P_ALL = 3
_SOL_PACKET, _PACKET_IGNORE_OUTGOING, _SO_RCVBUFFORCE = 263, 23, 33
_BUFFER_BYTES = 8 * 2**20
# Dummy next hops. Without them, every address that a guest uses would take an entry in the
# neighbour table, which all namespaces share.
_HOP_V4, _HOP_V6 = "169.254.0.1", "fe80::1"

_rules = RuleLoader()
_flows: DropFlows | None = None


def _restrict() -> None:
    """Allow only the compute agent's entry points, since its worker parses guests' packets."""
    allowed: tuple[object, ...]
    allowed = (apply_redirects, is_intact, inspect, raise_devices, sync_drop_flows, remove)
    allowed += (update_drop_flows, export_rules, release, helper_lock.take_over)
    allowed += (take_drops, helper_usage.measure, *pins.ENTRY_POINTS)
    allowed += (*localports.ENTRY_POINTS, *stock_connections.ENTRY_POINTS)
    CONTEXT.is_entrypoint = lambda func: func in allowed  # type: ignore[method-assign]


@CONTEXT.entrypoint
def adopt(rules: Mapping[str, Any] | None) -> bool:
    """Use the existing namespace. Returns whether the exported `rules` can stay as they are."""
    _restrict()
    try:
        return bool(rules and _rules.adopt(rules))
    except (KeyError, TypeError, ValueError):
        return False  # Another release has exported them.


@CONTEXT.entrypoint
def export_rules() -> dict[str, Any]:
    return _rules.export()


@CONTEXT.entrypoint
def release() -> None:
    """Leave the rules and flows to the next helper, and let that helper take the lock."""
    if _flows:
        _flows.abandon()
    helper_lock.release()


@CONTEXT.entrypoint
def create(address: str) -> None:
    """Create the namespace, and send its sockets to the worker at this abstract unix address."""
    _restrict()
    for device in FRAMES, STACK:
        interface_drivers.delete_device(device)
    with contextlib.ExitStack() as stack:
        with system.inside(None):
            sockets = [stack.enter_context(each) for each in _set_up()]
        for device in FRAMES, STACK:
            system.sysctl({f"ipv6/conf/{device}/disable_ipv6": 1})
        system.ip([f"link set {device} arp off up" for device in (FRAMES, STACK)])
        socket_passing.send(address, sockets)


def _set_up() -> list[socket.socket]:
    has_v6 = os.path.exists("/proc/sys/net/ipv6")
    system.sysctl({"ipv4/ip_forward": 0, "ipv6/conf/default/accept_ra": 0})
    outside = f"netns {os.getpid()}"
    system.ip([f"link add {n} type veth peer name {n} {outside}" for n in (FRAMES, STACK)])
    system.sysctl({f"ipv6/conf/{FRAMES}/disable_ipv6": 1})
    system.fill_checksums(STACK)
    commands = [
        f"link set {FRAMES} arp off up",
        f"link set {STACK} address {SERVER_MAC} arp off up",
        f"address add {SERVER_V4}/32 dev {STACK}",
        f"route add default via {_HOP_V4} dev {STACK} onlink",
    ]
    if has_v6:
        for address in SERVER_V6, METADATA_V6:
            commands.append(f"address add {address}/64 dev {STACK} nodad")
        commands.append(f"route add fd00::/8 via {_HOP_V6} dev {STACK}")
    system.ip(commands)

    frames = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
    frames.setsockopt(_SOL_PACKET, _PACKET_IGNORE_OUTGOING, 1)
    frames.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, _BUFFER_BYTES)
    frames.bind((FRAMES, _ETH_P_ALL))
    found = [frames]
    pairs = [(SERVER_V4, SERVER_V4)]
    pairs += [(f"{SERVER_V6}%{STACK}", f"{METADATA_V6}%{STACK}")] * has_v6
    for resolver, metadata in pairs:
        found.append(_bound(resolver, 53, socket.SOCK_DGRAM))
        found.append(_bound(resolver, 53, socket.SOCK_STREAM))
        found.append(_bound(metadata, 80, socket.SOCK_STREAM))
    return found


def _bound(address: str, port: int, kind: int) -> socket.socket:
    family, *_, where = socket.getaddrinfo(address, port, flags=socket.AI_NUMERICHOST)[0]
    sock = socket.socket(family, kind)
    sock.bind(where)
    if kind == socket.SOCK_STREAM:
        sock.listen(4096)
    else:
        sock.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, _BUFFER_BYTES)
    return sock


@CONTEXT.entrypoint
def apply_redirects(
    added: Sequence[Mapping[str, Any]], removed: Sequence[int], afresh: bool
) -> list[tuple[int, str]]:
    """Add and remove taps' rules. `removed` has redirect IDs; `afresh` removes all.

    Returns the redirect ID of each tap whose rules nft has refused, with the error.
    """
    return [*_rules.apply([TapRedirect(**fields) for fields in added], removed, afresh).items()]


@CONTEXT.entrypoint
def take_drops() -> list[tuple[int, int]]:
    """Return each mark, with the packets that a rate limit has dropped since the last call."""
    return list(_rules.drops.take().items())


@CONTEXT.entrypoint
def is_intact() -> bool:
    """Whether our table is as the last transaction left it, not flushed or an older copy."""
    return _rules.has_last_ruleset()


@CONTEXT.entrypoint
def inspect() -> tuple[bool, str]:
    """Whether the rules seem intact, and which other rule, if any, blocks every guest."""
    return _rules.inspect()


@CONTEXT.entrypoint
def raise_devices() -> None:
    system.ip([f"link set {device} up" for device in (FRAMES, STACK)])


@CONTEXT.entrypoint
def sync_drop_flows(bridge: str) -> list[str]:
    """Make the drop flows match the redirects. Returns the taps that are on no bridge yet.

    An empty `bridge` means that no flows are wanted, and removes any that an earlier run left.
    """
    if not bridge:
        drop_flows.remove_leftovers()
        return []
    return _drop_flows(bridge).sync(_rules.redirects())


@CONTEXT.entrypoint
def update_drop_flows() -> None:
    """Bring the drop flows up to date now, if `sync_drop_flows` has been given a bridge."""
    if _flows:
        _flows.sync(_rules.redirects())


@CONTEXT.entrypoint
def remove(bridge: str) -> None:
    _rules.close()
    if bridge:
        _drop_flows(bridge).admit_udp()
    _rules.remove_table()
    try:
        if bridge:
            _drop_flows(bridge).close()
    finally:
        for device in FRAMES, STACK:
            interface_drivers.delete_device(device)


def _drop_flows(bridge: str) -> DropFlows:
    global _flows
    _flows = _flows or DropFlows(bridge)
    return _flows
