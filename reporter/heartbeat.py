"""One service's heartbeats: ask its workers for its state, tell Neutron, pass the reply back.

The service remembers its last heartbeat, so a new reporter continues on the same schedule.
"""

import logging
import random
import time
import uuid
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from metadata_proxy.runtime import backoff
from metadata_proxy.runtime.upstream_health import Unavailable
from metadata_proxy.sources.neutron.client import RpcClient, RpcMethod
from reporter.report_loop import LOCAL_RETRY_SECONDS, ReportLoop

LOG = logging.getLogger(__name__)

REPORT_STATE = RpcMethod("report_state", topic="q-reports-plugin", version="1.1")

_FIRST_RETRY_SECONDS = 2
# `spread` is sized for syncs. A heartbeat costs Neutron a tenth as much, so needs only this share.
_RETRY_SHARE_OF_SPREAD = 0.2
# A Neutron server that restarts discards the report that waited in its queue, and a second server
# may discard another. More discards than that suggest a wrong clock.
_DISCARDS_OF_A_WRONG_CLOCK = 3
# A call blocked for this long may be waiting on a broken transport; a new process has a new one.
_STUCK_CALL_SECONDS = 60


def arguments(agent_state: dict[str, Any], now: datetime, *, first: bool) -> dict[str, object]:
    state = agent_state | {"uuid": str(uuid.uuid4())} | ({"start_flag": True} if first else {})
    # Neutron needs the fraction even when it is zero, and accepts no time zone.
    return {"agent_state": {"agent_state": state}, "time": now.strftime("%Y-%m-%dT%H:%M:%S.%f")}


class Heartbeat(ReportLoop):
    """Sends one service's heartbeats.

    The first is delayed by up to `spread` seconds, to spread out hosts that boot together. Retries
    are spread out too, or all hosts would report at once when Neutron returns, and ever after.
    """

    def __init__(
        self, service: str, folder: Path, interval: float, client: RpcClient, spread: float = 0
    ) -> None:
        super().__init__(service, folder, interval)
        self._spread = min(spread, interval)
        self._retry_spread = min(spread * _RETRY_SHARE_OF_SPREAD, interval)
        self._client = client
        self._on_schedule = False
        self._failures = self._discards = 0

    def failure(self) -> str | None:
        is_hung = self._client.overdue_seconds() > _STUCK_CALL_SECONDS
        return f"A report has hung for {_STUCK_CALL_SECONDS} s" if is_hung else None

    def _report(self) -> float:
        soon, state = min(self._interval, LOCAL_RETRY_SECONDS), self._ask_state()
        if self._client.overdue_seconds():
            # An earlier call is stuck. Another would wait too, and could reach Neutron after the
            # workers have died.
            return soon
        age = state["heartbeat_age"]
        if not self._on_schedule:
            if age is not None and age < self._interval:
                # Ask again meanwhile: a reload may be about to change the host's name.
                return float(min(self._interval - age, LOCAL_RETRY_SECONDS))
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
            LOG.info("Neutron accepts the heartbeats of %s, and calls it %s", self.service, reply)
        self._problem, self._failures, self._discards = "", 0, 0
        self._tell_reply(reply, state)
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
            LOG.info("Neutron discarded a heartbeat of %s, sent before its restart", self.service)
        elif self._discards == _DISCARDS_OF_A_WRONG_CLOCK:
            self._problem = ""  # Log this problem even if another was logged before.
            self._log_problem(
                "Neutron discards them as dated before its last restart; check the clocks"
            )
