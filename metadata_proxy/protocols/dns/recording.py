"""Record DNS answers and drops, in the metrics and in the guest's activity."""

import asyncio
import collections
import time
from typing import Literal

from metadata_proxy.model.guest import Guest
from metadata_proxy.monitoring import activity, metrics
from metadata_proxy.monitoring.activity import GuestKey
from metadata_proxy.monitoring.batch import FLUSH_SECONDS, EventBatch
from metadata_proxy.protocols.dns.answers import DnsAnswer

# The guest, the answer's result, its header's byte with the response code, and the seconds taken.
_Answered = tuple[Guest, str, int, float]


class AnswerRecorder(EventBatch[_Answered]):
    def __init__(self) -> None:
        super().__init__(_record)

    def add(self, guest: Guest, answer: DnsAnswer, arrived_at: float) -> None:
        """Call it in the event loop. `arrived_at` is when the query was read, by monotonic()."""
        if not self.events:
            asyncio.get_running_loop().call_later(FLUSH_SECONDS, self.flush)
        self.events.append((guest, answer.result, answer.message[3], time.monotonic() - arrived_at))


def _record(events: list[_Answered]) -> None:
    guests, results, flags, seconds = zip(*events, strict=True)
    for result, count in collections.Counter(results).items():
        metrics.QUERIES.add(result, count)
    metrics.DNS_SECONDS.observe_all(seconds)
    last_flags = dict(zip(guests, flags, strict=True))
    for guest, count in collections.Counter(guests).items():
        activity.TABLE.record("dns", GuestKey.of_guest(guest), last_flags[guest] & 0x0F, count)


def refused(
    guest: Guest, limit: Literal["dns_buffer", "dns_open_queries", "dns_connections"]
) -> None:
    metrics.DROPS.add(limit)
    activity.TABLE.record_drop("dns", GuestKey.of_guest(guest))
