"""Record DHCP exchanges in the metrics, in the guests' activity and, at DEBUG, in the log."""

import collections
import logging

from metadata_proxy.agents.frame_handler import DhcpExchange
from metadata_proxy.monitoring import activity, metrics
from metadata_proxy.monitoring.activity import DHCP_RESULTS, GuestKey
from metadata_proxy.monitoring.batch import EventBatch
from metadata_proxy.monitoring.logs.guest_log import GuestLog

LOG = logging.getLogger(__name__)

# The names of the requests by IP version and message type, from RFC 2132 and RFC 8415.
_REQUESTS = {
    4: {-1: "BOOTP", 1: "DISCOVER", 3: "REQUEST", 4: "DECLINE", 7: "RELEASE", 8: "INFORM"},
    6: {1: "SOLICIT", 3: "REQUEST", 4: "CONFIRM", 5: "RENEW", 6: "REBIND", 8: "RELEASE"}
    | {9: "DECLINE", 11: "INFORMATION-REQUEST"},
}
_ASKS_FOR_LEASE = {
    (version, kind)
    for version, names in _REQUESTS.items()
    for kind, name in names.items()
    if name in ("BOOTP", "DISCOVER", "SOLICIT", "REQUEST", "RENEW", "REBIND")
}
_GIVES_LEASE = {DHCP_RESULTS.index("ack"), DHCP_RESULTS.index("reply")}


class ExchangeRecorder(EventBatch[DhcpExchange]):
    def __init__(self) -> None:
        super().__init__(self._record_all)
        self._log = GuestLog(LOG)

    def _record_all(self, exchanges: list[DhcpExchange]) -> None:
        # Counted in reverse, each guest's latest exchange comes first, and so is recorded last.
        counts = collections.Counter(reversed(exchanges))
        leased = set()
        for (guest, version, request, result), count in reversed(counts.items()):
            if DHCP_RESULTS[result] != "no reply":
                metrics.DHCP_REPLIES.add(DHCP_RESULTS[result], count)
            activity.TABLE.record("dhcp", key := GuestKey.of_guest(guest), result, count)
            if (version, request) not in _ASKS_FOR_LEASE:
                continue
            if result in _GIVES_LEASE:
                leased.add((guest, version))
                failures = 0
            else:
                # Of equal exchanges, only the last is known to have followed this batch's lease.
                failures = 1 if (guest, version) in leased else count
            activity.TABLE.record_lease_attempt(key, version, result, failures)
        if LOG.isEnabledFor(logging.DEBUG):
            for guest, version, request, result in exchanges:
                name = _REQUESTS[version].get(request, f"message of type {request}")
                line = "Port %s on network %s: DHCPv%d %s got %s"
                details = guest.port.id, guest.network.id, version, name, DHCP_RESULTS[result]
                self._log.log(logging.DEBUG, guest.port.id, line, *details)
