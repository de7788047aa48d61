"""Record DNS answers and drops, in the metrics and in the guest's activity."""

import time
from typing import Literal

from metadata_proxy.model.guest import Guest
from metadata_proxy.monitoring import activity, metrics
from metadata_proxy.monitoring.activity import GuestKey
from metadata_proxy.protocols.dns.answers import DnsAnswer


def answered(guest: Guest, answer: DnsAnswer, arrived_at: float) -> None:
    """`arrived_at` is the time.monotonic() at which the query was read."""
    metrics.DNS_SECONDS.observe(time.monotonic() - arrived_at)
    response_code = answer.message[3] & 0x0F
    activity.TABLE.record("dns", GuestKey.of_guest(guest), response_code)


def refused(
    guest: Guest, limit: Literal["dns_buffer", "dns_open_queries", "dns_connections"]
) -> None:
    metrics.DROPS.add(limit)
    activity.TABLE.record_drop("dns", GuestKey.of_guest(guest))
