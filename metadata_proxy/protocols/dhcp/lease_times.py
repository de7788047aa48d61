"""Choose the lease time, and the renewal (T1) and rebinding (T2) times."""

from metadata_proxy.protocols.dhcp import packet4, policy
from metadata_proxy.protocols.dhcp.packet4 import Dhcp4Request
from metadata_proxy.protocols.dhcp.policy import DhcpSettings

RENEWAL, REBINDING = 58, 59
FOREVER = 2**32 - 1
_SHORTEST_LEASE = 120


def lease_seconds(dhcp_settings: DhcpSettings) -> int:
    """Return the lease time. As in dnsmasq, it is at least two minutes."""
    if dhcp_settings.lease == policy.FOREVER:
        return FOREVER
    return min(max(_SHORTEST_LEASE, dhcp_settings.lease), FOREVER)


def lease_options(
    request: Dhcp4Request, dhcp_settings: DhcpSettings, renewal: int, rebinding: int
) -> dict[int, bytes]:
    seconds = lease_seconds(dhcp_settings)
    if len(requested := request.options.get(packet4.LEASE_TIME, b"")) == 4:
        seconds = min(seconds, max(_SHORTEST_LEASE, int.from_bytes(requested)))
    if seconds == FOREVER:
        return {packet4.LEASE_TIME: seconds.to_bytes(4)}
    renewal, rebinding = renewal or dhcp_settings.renewal, rebinding or dhcp_settings.rebinding
    rebinding = rebinding if 2 < rebinding < seconds else seconds * 7 // 8
    renewal = min(renewal if 2 < renewal < seconds else seconds // 2, rebinding - 1)
    times = {packet4.LEASE_TIME: seconds, RENEWAL: renewal, REBINDING: rebinding}
    return {code: each.to_bytes(4) for code, each in times.items()}
