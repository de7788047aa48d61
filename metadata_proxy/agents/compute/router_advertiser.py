"""The thread that sends unsolicited router advertisements on routed taps.

It sends none when the agent stops, so guests keep their default route until the next agent runs.
"""

import math
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from metadata_proxy.agents.compute.guest_table import GuestTable
from metadata_proxy.privileged.nft_rules import TapRedirect
from metadata_proxy.protocols.link import router_advertisement
from metadata_proxy.protocols.link.router_advertisement import RouterAdvertisement

_RULES_POLL_SECONDS = 0.1


class _Schedule(NamedTuple):
    advertisement: RouterAdvertisement
    first_at: float
    next_at: float


class RouterAdvertiser:
    """A new or changed advertisement is sent as soon as `is_redirected` says that it can arrive."""

    def __init__(
        self,
        table: GuestTable,
        is_redirected: Callable[[TapRedirect], bool],
        send: Callable[[bytes], None],
    ) -> None:
        self._table, self._is_redirected, self._send = table, is_redirected, send
        self._schedules: dict[int, _Schedule] = {}  # By redirect ID.
        self.changed = threading.Event()

    def run(self) -> None:
        while True:
            self.changed.clear()
            seconds = self.send_due(time.monotonic())
            self.changed.wait(seconds if seconds < math.inf else None)

    def send_due(self, now: float) -> float:
        """Returns the seconds until this should be called again."""
        old, self._schedules = self._schedules, {}
        for entry in self._table.entries.values():
            if not (wanted := entry.handler.advertisement):
                continue
            schedule = old.get(key := entry.redirect.redirect_id)
            if not schedule or schedule.advertisement != wanted:
                schedule = _Schedule(wanted, now, now)
            is_due = schedule.next_at <= now and self._is_redirected(entry.redirect)
            if is_due and (frame := entry.handler.advertise()):
                self._send(frame)
                seconds = router_advertisement.interval(now - schedule.first_at)
                schedule = schedule._replace(next_at=now + seconds)
            self._schedules[key] = schedule
        next_at = min((each.next_at for each in self._schedules.values()), default=math.inf)
        return max(next_at - now, _RULES_POLL_SECONDS)
