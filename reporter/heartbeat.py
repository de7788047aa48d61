"""One service's heartbeats: ask its workers for its state, tell Neutron, pass the reply back.

The service remembers its last heartbeat, so a new reporter continues on the same schedule.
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
from metadata_proxy.model.constants import STATUS_SOCKET
from metadata_proxy.monitoring.health import heartbeats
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
# `spread` is sized for syncs. A heartbeat costs Neutron a tenth as much, so needs only this share.
_RETRY_SHARE_OF_SPREAD = 0.2
# A Neutron server that restarts discards the report that waited in its queue, and a second server
# may discard another. More discards than that suggest a wrong clock.
_DISCARDS_OF_A_WRONG_CLOCK = 3
# Extra time for an attempt, which makes two requests to the workers besides its call to Neutron.
_STUCK_SECONDS = 15


def arguments(agent_state: dict[str, Any], now: datetime, *, first: bool) -> dict[str, object]:
    state = agent_state | {"uuid": str(uuid.uuid4())} | ({"start_flag": True} if first else {})
    # Neutron needs the fraction even when it is zero, and accepts no time zone.
    return {"agent_state": {"agent_state": state}, "time": now.strftime("%Y-%m-%dT%H:%M:%S.%f")}


class Heartbeat:
    """Sends one service's heartbeats.

    The first is delayed by up to `spread` seconds, to spread out hosts that boot together. Retries
    are spread out too, or all hosts would report at once when Neutron returns, and ever after.
    """

    def __init__(
        self, service: str, folder: Path, interval: float, client: RpcClient, spread: float = 0
    ) -> None:
        self._spread = min(spread, interval)
        self._retry_spread = min(spread * _RETRY_SHARE_OF_SPREAD, interval)
        self._service, self._folder, self._interval = service, folder, interval
        self._client = client
        self._lock = ReporterLock(folder / "reporter.lock")
        self._call_seconds = min(
            max(interval, heartbeats.SHORTEST_CALL_SECONDS), _LONGEST_CALL_SECONDS
        )
        self._created = self._next_attempt = time.monotonic()
        self._problem = ""
        self._on_schedule = False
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
                self._log_problem(f"its workers do not answer ({error})")
                period = min(self._interval, _LOCAL_RETRY_SECONDS)
            pause = max(0, started + period - time.monotonic())
            self._next_attempt = time.monotonic() + pause

    def _attempt(self) -> float:
        """Returns the seconds from the start of this attempt to the next."""
        soon = min(self._interval, _LOCAL_RETRY_SECONDS)
        if not (self._lock.hold() or self._take_over()):
            self._log_problem("another reporter sends them")
            return soon
        state = unix.ask(self._folder / STATUS_SOCKET, "/state?reporter", _WORKER_SECONDS)
        if self._client.overdue_seconds():
            # An earlier call is stuck. Another would wait too, and could reach Neutron after the
            # workers have died.
            return soon
        age = state["heartbeat_age"]
        if not self._on_schedule:
            if age is not None and age < self._interval:
                # Ask again meanwhile: a reload may be about to change the host's name.
                return float(min(self._interval - age, _LOCAL_RETRY_SECONDS))
            self._on_schedule = True
            if age is None and self._spread:
                return random.uniform(0, self._spread)
        report = arguments(state["agent_state"], datetime.now(UTC), first=age is None)
        sent = time.monotonic()
        try:
            reply = self._client.call(REPORT_STATE, report, self._call_seconds)
        except Unavailable:
            return min(self._interval, self._retry_period(sent))
        if reply is None:
            self._discarded()
            # A Neutron restart discards every host's report. If the last heartbeat was accepted,
            # wait a full interval, so that agents about to be marked dead retry first.
            can_wait = not self._failures and age is not None and age < 1.5 * self._interval
            return self._interval if can_wait else self._retry_period(sent)
        if self._problem or reply != "alive" or age is None:
            LOG.info("Neutron accepts the heartbeats of %s, and calls it %s", self._service, reply)
        self._problem, self._failures, self._discards = "", 0, 0
        outcome = {"reply": reply, "host": state["agent_state"].get("host")}
        unix.ask(self._folder / STATUS_SOCKET, "/reported", _WORKER_SECONDS, post=outcome)
        return self._interval

    def _retry_period(self, sent: float) -> float:
        self._failures += 1
        # The back-off counts from the start of the call, so a call that waited has used it up.
        spread_out = time.monotonic() - sent + random.uniform(0, self._retry_spread)
        back_off = backoff.back_off(self._failures, _FIRST_RETRY_SECONDS, self._interval)
        return max(back_off, spread_out)

    def _discarded(self) -> None:
        self._discards += 1
        if self._discards == 1:
            LOG.info("Neutron discarded a heartbeat of %s, sent before its restart", self._service)
        elif self._discards == _DISCARDS_OF_A_WRONG_CLOCK:
            self._problem = ""  # Log this problem even if another was logged before.
            self._log_problem(
                "Neutron discards them as dated before its last restart; check the clocks"
            )

    def _take_over(self) -> bool:
        """Take the lock from a reporter that has stopped asking the workers."""
        state = unix.ask(self._folder / STATUS_SOCKET, "/state", _WORKER_SECONDS)
        ages = [age for key in ("reporter_age", "heartbeat_age") if (age := state.get(key))]
        silent = min(ages, default=time.monotonic() - self._created)
        if silent <= heartbeats.longest_silence(self._interval) or not self._lock.seize():
            return False
        LOG.warning("Taking over %s from a reporter frozen for %.0f s", self._service, silent)
        return True

    def _log_problem(self, why: str) -> None:
        """Log only the first problem since the last accepted heartbeat."""
        if not self._problem:
            LOG.warning("No heartbeats for %s: %s", self._service, why)
        self._problem = why
