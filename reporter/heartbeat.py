"""One service's heartbeats: ask its workers for its state, tell Neutron, pass the reply back.

All that must outlive a reporter is kept by the service, so a new reporter carries on in step.
"""

import logging
import random
import threading
import time
import uuid
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from metadata_proxy.http import unix
from metadata_proxy.monitoring.health import heartbeats
from metadata_proxy.monitoring.health.status import SOCKET
from metadata_proxy.runtime import backoff
from metadata_proxy.runtime.upstream_health import Unavailable
from metadata_proxy.sources.neutron.client import RpcClient, RpcMethod
from reporter.lock import ReporterLock

LOG = logging.getLogger(__name__)

REPORT_STATE = RpcMethod("report_state", topic="q-reports-plugin", version="1.1")

_WORKER_SECONDS = 3
_LONGEST_CALL_SECONDS = 30
_LOCAL_RETRY_SECONDS = 1
_FIRST_RETRY_SECONDS = 2
# A restart discards the one report that waited in the queue. A second server's may take another.
_DISCARDS_OF_A_WRONG_CLOCK = 3
# Beyond its call to Neutron, an attempt asks the workers twice.
_STUCK_SECONDS = 15


def arguments(agent_state: dict[str, Any], now: datetime, *, first: bool) -> dict[str, object]:
    state = agent_state | {"uuid": str(uuid.uuid4())} | ({"start_flag": True} if first else {})
    # Neutron needs the fraction even when it is zero, and accepts no time zone.
    return {"agent_state": {"agent_state": state}, "time": now.strftime("%Y-%m-%dT%H:%M:%S.%f")}


class Heartbeat:
    """The very first heartbeat waits up to `spread`, so hosts that boot together drift apart."""

    def __init__(
        self, service: str, folder: Path, interval: float, client: RpcClient, spread: float = 0
    ) -> None:
        self._spread = min(spread, interval)
        self._service, self._folder, self._interval = service, folder, interval
        self._client = client
        self._lock = ReporterLock(folder / "reporter.lock")
        self._call_seconds = min(
            max(interval, heartbeats.SHORTEST_CALL_SECONDS), _LONGEST_CALL_SECONDS
        )
        self._created = self._next_attempt = time.monotonic()
        self._complaint = ""
        self._in_step = False
        self._failures = self._discards = 0

    def is_stuck(self) -> bool:
        """Whether an attempt has outlasted all its timeouts, as it may on a stalled disk."""
        return time.monotonic() > self._next_attempt + self._call_seconds + _STUCK_SECONDS

    def run(self, stop: threading.Event) -> None:
        pause = 0.0
        while not stop.wait(pause):
            started = self._next_attempt = time.monotonic()
            try:
                period = self._attempt()
            except OSError as error:
                self._complain(f"its workers do not answer ({error})")
                period = min(self._interval, _LOCAL_RETRY_SECONDS)
            pause = max(0, started + period - time.monotonic())
            self._next_attempt = time.monotonic() + pause

    def _attempt(self) -> float:
        """Returns the seconds from the start of this attempt to the next."""
        soon = min(self._interval, _LOCAL_RETRY_SECONDS)
        if not (self._lock.hold() or self._take_over()):
            self._complain("another reporter sends them")
            return soon
        state = unix.ask(self._folder / SOCKET, "/state?reporter", _WORKER_SECONDS)
        if self._client.overdue_seconds():
            return soon  # Blocked reports would all arrive at once, however dead the workers.
        age = state["heartbeat_age"]
        if not self._in_step:
            if age is not None and age < self._interval:
                # Ask again meanwhile: a reload may be about to change the host's name.
                return float(min(self._interval - age, _LOCAL_RETRY_SECONDS))
            self._in_step = True
            if age is None and self._spread:
                return random.uniform(0, self._spread)
        report = arguments(state["agent_state"], datetime.now(UTC), first=age is None)
        try:
            reply = self._client.call(REPORT_STATE, report, self._call_seconds)
        except Unavailable:
            return self._retry_period()
        if reply is None:
            self._discarded()
            # A restart discards every host's report. Those with time in hand must not crowd out
            # those without, who have missed two.
            has_time = not self._failures and age is not None and age < 1.5 * self._interval
            return self._interval if has_time else self._retry_period()
        if self._complaint or reply != "alive" or age is None:
            LOG.info("Neutron accepts the heartbeats of %s, and calls it %s", self._service, reply)
        self._complaint, self._failures, self._discards = "", 0, 0
        outcome = {"reply": reply, "host": state["agent_state"].get("host")}
        unix.ask(self._folder / SOCKET, "/reported", _WORKER_SECONDS, post=outcome)
        return self._interval

    def _retry_period(self) -> float:
        self._failures += 1
        return backoff.back_off(self._failures, _FIRST_RETRY_SECONDS, self._interval)

    def _discarded(self) -> None:
        self._discards += 1
        if self._discards == 1:
            LOG.info("Neutron discarded a heartbeat of %s as older than its start", self._service)
        elif self._discards == _DISCARDS_OF_A_WRONG_CLOCK:
            self._complaint = ""  # An earlier complaint must not keep this one out of the log.
            self._complain(
                "Neutron keeps discarding them as older than its start; check the clocks"
            )

    def _take_over(self) -> bool:
        """Take the lock from a reporter that has stopped asking the workers."""
        state = unix.ask(self._folder / SOCKET, "/state", _WORKER_SECONDS)
        ages = [age for key in ("reporter_age", "heartbeat_age") if (age := state.get(key))]
        silent = min(ages, default=time.monotonic() - self._created)
        if silent <= heartbeats.longest_silence(self._interval) or not self._lock.seize():
            return False
        LOG.warning("Taking over %s from a reporter frozen for %.0f s", self._service, silent)
        return True

    def _complain(self, why: str) -> None:
        if not self._complaint:
            LOG.warning("No heartbeats for %s: %s", self._service, why)
        self._complaint = why
