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
        by_guest = collections.defaultdict(list)
        for exchange in exchanges:
            by_guest[exchange[0]].append(exchange)
        for guest, own in by_guest.items():
            _record_guest(GuestKey.of_guest(guest), own)
        for result, count in collections.Counter([each[3] for each in exchanges]).items():
            if DHCP_RESULTS[result] != "no reply":
                metrics.DHCP_REPLIES.add(DHCP_RESULTS[result], count)
        if LOG.isEnabledFor(logging.DEBUG):
            for guest, version, request, result in exchanges:
                name = _REQUESTS[version].get(request, f"message of type {request}")
                line = "Port %s on network %s: DHCPv%d %s got %s"
                details = guest.port.id, guest.network.id, version, name, DHCP_RESULTS[result]
                self._log.log(logging.DEBUG, guest.port.id, line, *details)


def _record_guest(key: GuestKey, exchanges: list[DhcpExchange]) -> None:
    activity.TABLE.record("dhcp", key, exchanges[-1][3], len(exchanges))
    # For each IP version: the last result, and the failures since the batch's last lease.
    attempts: dict[int, tuple[int, int]] = {}
    for _, version, request, result in exchanges:
        if (version, request) not in _ASKS_FOR_LEASE:
            continue
        if result in _GIVES_LEASE:
            activity.TABLE.record_lease_attempt(key, version, result, 0)
            attempts.pop(version, None)
        else:
            attempts[version] = result, attempts[version][1] + 1 if version in attempts else 1
    for version, (result, failures) in attempts.items():
        activity.TABLE.record_lease_attempt(key, version, result, failures)
