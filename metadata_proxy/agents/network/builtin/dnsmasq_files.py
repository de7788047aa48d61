"""Clear a segment's folder of what the stock agent or dnsmasq mode has left there."""

import contextlib
from pathlib import Path

from metadata_proxy.agents.network.builtin import network_file
from metadata_proxy.agents.network.dnsmasq import launch, leases
from metadata_proxy.runtime import disk

# `host` is last, since it marks a network that dnsmasq has served since we saved it.
_FILES = ("pid", launch.FILE, "opts", "addn_hosts", "host.earlier", "host")


def take_over(folder: Path, own_duid: bytes) -> bytes:
    """Return the DHCPv6 server identifier by which guests renew: dnsmasq's, or else ours.

    The lease file keeps only that. dnsmasq reads it again after a switch back, and is given the
    current IPv4 leases then.
    """
    duid, text = own_duid, disk.read(folder / "leases")
    with contextlib.suppress(ValueError):
        duid = bytes.fromhex(leases.parse(text).server_id.replace(":", "")) or own_duid
    if (folder / "host").exists():
        (folder / network_file.NAME).unlink(missing_ok=True)
    if text != (line := f"duid {duid.hex(':')}\n"):
        disk.write(folder / "leases", line)
    for path in filter(Path.exists, (folder / name for name in _FILES)):
        path.unlink()
    return duid
