"""The files that the stock agent or dnsmasq mode has left, and the one that it needs back."""

import contextlib
from pathlib import Path

from metadata_proxy.agents.network.builtin import network_file
from metadata_proxy.agents.network.builtin.served_network import ServedNetwork
from metadata_proxy.agents.network.dnsmasq import launch, leases
from metadata_proxy.agents.network.settings import HaproxyOptions
from metadata_proxy.runtime import disk

# `host` is last, since it marks a network that dnsmasq has served since we saved it.
_FILES = ("pid", launch.FILE, "opts", "addn_hosts", "host.earlier", "host")


def are_present(folder: Path) -> bool:
    return (folder / "host").exists()


def server_duid(folder: Path) -> bytes:
    """The DHCPv6 server identifier by which guests renew, or b"" if the folder has none."""
    with contextlib.suppress(OSError, ValueError):
        return bytes.fromhex(leases.parse(disk.read(folder / "leases")).server_id.replace(":", ""))
    return b""


def remove(folder: Path) -> None:
    """Clear a segment's folder, once its dnsmasq has ended."""
    for name in (network_file.NAME, *_FILES) if are_present(folder) else _FILES:
        _remove(folder / name)


def remove_haproxy(options: HaproxyOptions, network_id: str) -> None:
    for path in options.pid_file(network_id), options.config_file(network_id):
        with contextlib.suppress(OSError):  # This mode needs no access to their folders.
            path.unlink()


def save_leases(folder: Path, served: ServedNetwork, number: int) -> None:
    """Write what dnsmasq needs after a switch back. It is given the IPv4 leases when it starts."""
    path, plan = folder / "leases", served.plan
    if number not in plan.segments:
        return
    if all(subnet.version == 4 for subnet in plan.segments[number].served):
        _remove(path)
        return
    duid, owner = plan.links[number].identity.duid, served.index.by_address
    disk.update(path, served.leases6.text(number, duid, lambda: disk.read(path), owner), mode=0o644)


def _remove(path: Path) -> None:
    if not disk.is_missing(str(path)):  # On a read-only disk, unlink fails even for a missing file.
        path.unlink()
