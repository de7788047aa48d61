"""Choose the lease time, and the renewal (T1) and rebinding (T2) times."""

import struct

from metadata_proxy.protocols.dhcp import packet4, policy
from metadata_proxy.protocols.dhcp.policy import DhcpSettings

RENEWAL, REBINDING = 58, 59
FOREVER = 2**32 - 1
_SHORTEST_LEASE = 120
_TIMES = struct.Struct("!BBIBBIBBI")


def lease_seconds(dhcp_settings: DhcpSettings) -> int:
    """Return the lease time. As in dnsmasq, it is at least two minutes."""
    if dhcp_settings.lease == policy.FOREVER:
        return FOREVER
    return min(max(_SHORTEST_LEASE, dhcp_settings.lease), FOREVER)


def lease_options(
    dhcp_settings: DhcpSettings, renewal: int, rebinding: int, requested: int = FOREVER
) -> bytes:
    """Encode the DHCPv4 lease time and timers. `renewal` and `rebinding` are the port's, or 0."""
    seconds = min(lease_seconds(dhcp_settings), max(_SHORTEST_LEASE, requested))
    if seconds == FOREVER:
        return packet4.option(packet4.LEASE_TIME, seconds.to_bytes(4))
    renewal, rebinding = renewal or dhcp_settings.renewal, rebinding or dhcp_settings.rebinding
    rebinding = rebinding if 2 < rebinding < seconds else seconds * 7 // 8
    renewal = min(renewal if 2 < renewal < seconds else seconds // 2, rebinding - 1)
    return _TIMES.pack(packet4.LEASE_TIME, 4, seconds, RENEWAL, 4, renewal, REBINDING, 4, rebinding)
