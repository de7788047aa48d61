"""Read the host's end of each routed tap, which is its guest's next hop."""

import contextlib
import ipaddress
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from metadata_proxy.agents.compute.taps import Tap
from metadata_proxy.privileged import links

_IFA_F_DADFAILED = 0x08


@dataclass(frozen=True, slots=True)
class TapLink:
    """`link_local` is the tap's IPv6 link-local address, or empty if it has none."""

    mac: str
    mtu: int
    link_local: str = ""


def read(taps: Collection[Tap]) -> dict[Tap, TapLink]:
    found, link_local = {}, _link_local_addresses()
    for tap in taps:
        with contextlib.suppress(OSError):  # The tap has just been deleted.
            found[tap] = TapLink(*links.mac_and_mtu(tap.index), link_local.get(tap.index, ""))
    return found


def _link_local_addresses() -> dict[int, str]:
    """They cannot be derived from the MACs, which Nova and libvirt change on a tap that is up."""
    try:
        lines = Path("/proc/net/if_inet6").read_bytes().splitlines()
    except FileNotFoundError:  # This kernel has no IPv6.
        return {}
    found = {}
    for digits, index, _, _, flags, _ in sorted(map(bytes.split, lines), reverse=True):
        address = ipaddress.IPv6Address(int(digits, 16))
        if address.is_link_local and not int(flags, 16) & _IFA_F_DADFAILED:
            found[int(index, 16)] = str(address)
    return found
