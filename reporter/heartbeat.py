"""One service's heartbeats: ask its workers for its state, tell Neutron, pass the reply back.

All that must outlive a reporter is kept by the service, so a new reporter carries on in step.
"""

import fcntl
import logging
import os
import random
import threading
import time
import uuid
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from metadata_proxy import pacing
from metadata_proxy.health.status import SOCKET
from metadata_proxy.neutron.client import Client, Method
from metadata_proxy.peers import Unavailable
from metadata_proxy.web import unix

LOG = logging.getLogger(__name__)

REPORT_STATE = Method("report_state", topic="q-reports-plugin", version="1.1")

_WORKER_SECONDS = 3
_SHORTEST_CALL_SECONDS = 10
_LONGEST_CALL_SECONDS = 30
_LOCAL_RETRY_SECONDS = 1
_FIRST_RETRY_SECONDS = 2


def arguments(agent_state: dict[str, Any], now: datetime, *, first: bool) -> dict[str, object]:
    state = agent_state | {"uuid": str(uuid.uuid4())} | ({"start_flag": True} if first else {})
    # Neutron needs the fraction even when it is zero, and accepts no time zone.
    return {"agent_state": {"agent_state": state}, "time": now.strftime("%Y-%m-%dT%H:%M:%S.%f")}


class Heartbeat:
    """The very first heartbeat waits up to `spread`, so hosts that boot together drift apart."""

    def __init__(
        self, service: str, folder: Path, interval: float, client: Client, spread: float = 0
    ) -> None:
        self._spread = min(spread, interval)
        self._service, self._folder, self._interval = service, folder, interval
        self._client = client
        self._lock: int | None = None
        self._complaint = ""
        self._in_step = False
        self._failures = 0

    def run(self, stop: threading.Event) -> None:
        pause = 0.0
        while not stop.wait(pause):
            started = time.monotonic()
            try:
                period = self._attempt()
            except OSError as error:
                self._complain(f"its workers do not answer ({error})")
                period = min(self._interval, _LOCAL_RETRY_SECONDS)
            pause = max(0, started + period - time.monotonic())

    def _attempt(self) -> float:
        """Returns the seconds from the start of this attempt to the next."""
        soon = min(self._interval, _LOCAL_RETRY_SECONDS)
        if not self._hold_lock():
            self._complain("another reporter sends them")
            return soon
        if self._client.overdue_seconds():
            return soon  # Blocked reports would all arrive at once, however dead the workers.
        state = unix.ask(self._folder / SOCKET, "/state", _WORKER_SECONDS)
        age = state["heartbeat_age"]
        if not self._in_step:
            if age is not None and age < self._interval:
                # Ask again meanwhile: a reload may be about to change the host's name.
                return float(min(self._interval - age, _LOCAL_RETRY_SECONDS))
            self._in_step = True
            if age is None and self._spread:
                return random.uniform(0, self._spread)
        timeout = min(max(self._interval, _SHORTEST_CALL_SECONDS), _LONGEST_CALL_SECONDS)
        report = arguments(state["agent_state"], datetime.now(UTC), first=age is None)
        try:
            reply = self._client.call(REPORT_STATE, report, timeout)
        except Unavailable:
            return self._retry_period()
        if reply is None:
            self._complain("Neutron discards them as older than its start; check the clocks")
            # A restart discards every host's report. Those with time in hand must not crowd out
            # those without, who have missed two.
            has_time = not self._failures and age is not None and age < 1.5 * self._interval
            return self._interval if has_time else self._retry_period()
        if self._complaint or reply != "alive" or age is None:
            LOG.info("Neutron accepts the heartbeats of %s, and calls it %s", self._service, reply)
        self._complaint, self._failures = "", 0
        outcome = {"reply": reply, "host": state["agent_state"].get("host")}
        unix.ask(self._folder / SOCKET, "/reported", _WORKER_SECONDS, post=outcome)
        return self._interval

    def _retry_period(self) -> float:
        self._failures += 1
        return pacing.back_off(self._failures, _FIRST_RETRY_SECONDS, self._interval)

    def _hold_lock(self) -> bool:
        """However many reporters are started for a service, one reports."""
        if self._lock is None:
            flags = os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW
            lock = os.open(self._folder / "reporter.lock", flags, 0o644)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                os.close(lock)
                return False
            self._lock = lock
        return True

    def _complain(self, why: str) -> None:
        if not self._complaint:
            LOG.warning("No heartbeats for %s: %s", self._service, why)
        self._complaint = why
