"""The OVN service's heartbeats: keep its keys in the southbound database current."""

import logging
import math
import random
import time
from collections.abc import Mapping
from pathlib import Path

from metadata_proxy.model.constants import OVN_SERVICE
from metadata_proxy.runtime.thread_group import ThreadGroup
from metadata_proxy.runtime.upstream_health import Unavailable
from metadata_proxy.sources.ovn import agent_keys
from metadata_proxy.sources.ovn.endpoints import Endpoint
from metadata_proxy.sources.ovn.replica import Choice, Replica
from reporter.report_loop import LOCAL_RETRY_SECONDS, ReportLoop

LOG = logging.getLogger("reporter.heartbeat")

_LOOK_SECONDS = 0.25
# A confirmation writes nothing, so a long `report_interval` need not make heartbeats look late.
_CONFIRM_SECONDS = 30
# Every host learns of a new nb_cfg at the same moment, so each waits a random time up to this.
_LONGEST_DELAY_SECONDS = 10
# neutron-ovn-agent answers within 10 s. If it takes longer than this and an interval, it is gone.
_OVN_AGENT_SECONDS = 15
# At a start, the worker and ovn-controller need a moment. Their absence is logged only after this.
_START_SECONDS = 5


def _row_of(chassis: str) -> Choice:
    return lambda _: {"Chassis_Private": [agent_keys.row_of(chassis)]}


class OvnHeartbeat(ReportLoop):
    """Writes only values that have changed, and only just after the worker has answered.

    An idle cloud needs no write. So the worker is also told, once in each interval, that the keys
    are current, which counts as an accepted heartbeat.
    """

    def __init__(self, folder: Path, interval: float, southbound: Endpoint) -> None:
        super().__init__(OVN_SERVICE, folder, interval)
        self._chassis = self._bridge = ""
        self._replica = Replica(southbound, agent_keys.DATABASE, _row_of(self._chassis))
        self._threads = ThreadGroup()
        self._threads.start("southbound", self._replica.run)
        self._confirm_at, self._write_at, self._written_at = 0.0, math.inf, -math.inf
        self._has_ovn_agent = False
        self._ovn_agent_answer: str | None = None
        self._ovn_agent_seen_at = time.monotonic()

    def failure(self) -> str | None:
        return self._threads.liveness_error() and "The southbound database's thread has ended"

    def _report(self) -> float:
        now = time.monotonic()
        if not (changes := self._changes()):
            self._write_at = math.inf
        elif self._write_at == math.inf:
            self._write_at = now + self._delay(changes, now)
        if now >= min(self._write_at, self._confirm_at):
            try:
                self._confirm(may_write=now >= self._write_at)
            except Unavailable as error:
                if now > self._created + _START_SECONDS:
                    self._log_problem(error.reason)
                self._confirm_at = time.monotonic() + LOCAL_RETRY_SECONDS
                # A write that the server refuses is repeated no faster than an ordinary answer.
                if now >= self._write_at:
                    self._write_at = now + random.uniform(1, _LONGEST_DELAY_SECONDS)
                    self._confirm_at = self._write_at
        return _LOOK_SECONDS

    def _delay(self, changes: Mapping[str, str | None], now: float) -> float:
        longest = min(_LONGEST_DELAY_SECONDS, self._interval / 3)
        if changes.keys() == {agent_keys.SB_CFG}:
            return random.uniform(0, longest)
        # Neutron does not list an agent without its keys, so they are written at once, unless
        # another program keeps changing them.
        return max(0, self._written_at + longest - now)

    def _confirm(self, *, may_write: bool) -> None:
        state = self._ask_state()
        chassis, self._bridge = (state["agent_state"][key] for key in ("chassis", "bridge"))
        if not chassis:
            raise Unavailable("ovsdb", "the worker has not read a system-id from Open vSwitch")
        if chassis != self._chassis:
            self._chassis = chassis
            self._replica.choose(_row_of(chassis))
        if changes := self._changes() if may_write else {}:
            self._replica.transact([agent_keys.update(chassis, changes)], self._call_seconds)
            self._write_at, self._written_at = math.inf, time.monotonic()
            if None in changes.values():
                LOG.info("Removed the keys of neutron-ovn-agent, which has stopped answering")
        else:
            self._replica.catch_up(self._call_seconds)
        if self._keys() is None:
            raise Unavailable("ovn", f"OVN has no chassis {chassis}; is ovn-controller running?")
        self._confirm_at = time.monotonic() + min(self._interval, _CONFIRM_SECONDS)
        if not changes and self._changes():
            return  # A write is due, and will confirm.
        if self._problem or state["heartbeat_age"] is None:
            LOG.info("The southbound database shows %s as alive", self.service)
        had_ovn_agent = self._has_ovn_agent
        self._has_ovn_agent = agent_keys.has_ovn_agent(self._keys() or {})
        if self._has_ovn_agent and not had_ovn_agent:
            LOG.info("neutron-ovn-agent reports for this chassis too; Neutron may list only that")
        self._problem = ""
        self._tell_reply("alive", state)

    def _keys(self) -> Mapping[str, str] | None:
        """Return our chassis's keys, or None if it has no row."""
        rows = (self._replica.rows or {}).get("Chassis_Private", ())
        return next((row["external_ids"] for row in rows if row["name"] == self._chassis), None)

    def _changes(self) -> dict[str, str | None]:
        rows, keys = self._replica.rows, self._keys()
        if not (rows and rows["SB_Global"] and self._replica.is_connected) or keys is None:
            self._ovn_agent_seen_at = time.monotonic()
            return {}
        nb_cfg = rows["SB_Global"][0]["nb_cfg"]
        runs = self._ovn_agent_reports(keys, nb_cfg)
        return agent_keys.changes(keys, self._chassis, self._bridge, nb_cfg, ovn_agent_runs=runs)

    def _ovn_agent_reports(self, keys: Mapping[str, str], nb_cfg: int) -> bool:
        """Whether neutron-ovn-agent still runs, for other extensions. Its keys then stay."""
        now, answer = time.monotonic(), keys.get(agent_keys.OVN_AGENT_SB_CFG)
        if answer == str(nb_cfg) or answer != self._ovn_agent_answer:
            self._ovn_agent_answer, self._ovn_agent_seen_at = answer, now
        is_recent = now < self._ovn_agent_seen_at + max(self._interval, _OVN_AGENT_SECONDS)
        return agent_keys.has_ovn_agent(keys) and is_recent
