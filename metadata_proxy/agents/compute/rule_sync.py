"""Keep the nftables rules and the Open vSwitch drop flows consistent with the guest table."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

from metadata_proxy.agents.compute.rule_inspector import RepairHistory, RuleInspector, down_devices
from metadata_proxy.privileged import nft_rules, service_namespace, system
from metadata_proxy.privileged.nft_rules import TapRedirect
from metadata_proxy.runtime import backoff
from metadata_proxy.runtime.thread_group import ThreadGroup

LOG = logging.getLogger(__name__)

# Rules and flows are rechecked this often. A firewall reload may flush every table or restore an
# old copy of the agent's, and an L2 agent that restarts may flush every flow.
_RECHECK_SECONDS = 10
# Each command of the helper has a timeout, and at most four run in a round that changes few taps.
_STUCK_SECONDS = 4 * system.COMMAND_SECONDS + _RECHECK_SECONDS
# Many taps take many commands. A tap's share is a few milliseconds, unless the host is overloaded.
_STUCK_SECONDS_PER_TAP = 0.1
# How long a hand-over waits for a running transaction, and then for each call to the helper.
_HANDOVER_SECONDS = 3
_RULES, _FLOWS = "redirect guests' frames", "add the drop flows to the switch"


def _ask_helper(call: Callable[[], Mapping[str, Any] | None]) -> Mapping[str, Any] | None:
    """Return the call's result, or None if the helper has ended or does not answer in time."""
    results = []

    def ask() -> None:
        with contextlib.suppress(Exception):
            results.append(call())

    (asking := threading.Thread(target=ask, name="hand-over call", daemon=True)).start()
    asking.join(_HANDOVER_SECONDS)
    return results[0] if results else None


class RuleSync:
    """Applies the redirects that `wanted` returns, by redirect ID, and repairs damage to them.

    It changes nothing unless `is_owner` is set. `bridge` returns the bridge that needs drop flows,
    or an empty string if none does, or None while that is unknown.
    """

    def __init__(
        self,
        wanted: Callable[[], Mapping[int, TapRedirect]],
        bridge: Callable[[], str | None],
        is_owner: threading.Event,
    ) -> None:
        self._is_owner = is_owner
        self._wanted, self._bridge = wanted, bridge
        self._has_removed_flows = False
        self.changed, self._flows_due = threading.Event(), threading.Event()
        self.applied: Mapping[int, TapRedirect] | None = None
        self.refused: Mapping[int, str] = {}  # nft's errors for taps without rules, by redirect ID.
        self._logged: set[int] = set()
        self.closed = False
        self._errors = {_RULES: "", _FLOWS: ""}
        self._damaged = threading.Event()
        self._inspector = RuleInspector(self._damaged, self.changed)
        self._rule_repairs, self._device_repairs = RepairHistory(), RepairHistory()
        self._in_sync = False
        self._lock = threading.Lock()
        self._progress_at = time.monotonic()

    @property
    def error(self) -> str:
        return "; ".join(filter(None, self._errors.values()))

    def problems(self) -> dict[str, str]:
        """Report other programs' changes that keep guests from being served, by /readyz part."""
        found = {}
        if down := down_devices():
            found["gate"] = f"the service namespace's device {down[0]} is down"
        elif self._device_repairs.is_repeated():
            found["gate"] = (
                f"something keeps setting {nft_rules.FRAMES} or {nft_rules.STACK} down; tell the "
                "host's network manager to leave them alone"
            )
        if obstacle := self._inspector.problem():
            found["rules"] = obstacle
        elif self._rule_repairs.is_repeated():
            found["rules"] = (
                f"something keeps removing or changing the nftables table {nft_rules.TABLE}; "
                "tell the host's firewall to leave it alone"
            )
        elif self._damaged.is_set():
            found["rules"] = f"the nftables table {nft_rules.TABLE} was removed or changed"
        return found

    def is_stuck(self) -> bool:
        return time.monotonic() - self._progress_at > _STUCK_SECONDS

    def start(self, thread_group: ThreadGroup) -> None:
        """Start the threads. Flows have their own, so that a hung switch delays no new guest."""
        thread_group.start("rules", lambda: self._repeat(_RULES, self._apply_rules, self.changed))
        thread_group.start("inspector", self._inspector.run)
        thread_group.start(
            "flows", lambda: self._repeat(_FLOWS, self._apply_flows, self._flows_due)
        )

    def adopt(self, rules: Mapping[str, Any] | None) -> None:
        """Have the helper use the inherited namespace, and the rules that `export` described."""
        if service_namespace.adopt(rules) and rules:
            redirects = (TapRedirect.of(fields) for fields, _ in rules["loaded"])
            self.applied, self._in_sync = {each.redirect_id: each for each in redirects}, True

    def export(self) -> Mapping[str, Any] | None:
        """Describe the rules, or return None if they are in doubt. Clear `is_owner` first."""
        if not self._lock.acquire(timeout=_HANDOVER_SECONDS):
            return None
        try:
            is_sound = self._in_sync and not self._damaged.is_set()
            return _ask_helper(service_namespace.export_rules) if is_sound else None
        finally:
            self._lock.release()

    def release(self) -> None:
        """Release the helper's lock. If the helper is stuck, the next helper kills it instead."""
        if self._lock.acquire(timeout=_HANDOVER_SECONDS):
            _ask_helper(service_namespace.release)

    def _repeat(self, what: str, apply: Callable[[], bool], due: threading.Event) -> None:
        """Call `apply` when `due` is set, periodically, and soon after an error or a False."""
        failures = misses = 0
        while True:
            self._is_owner.wait()
            due.clear()
            try:
                settled = apply()
                self._errors[what], failures = "", 0
            except OSError as error:
                # A tap that was just deleted fails the transaction, so log only repeated failures.
                if (failures := failures + 1) == 3:
                    LOG.error("Cannot %s, and will keep trying: %s", what, error)
                self._errors[what], settled = str(error), False
            misses = 0 if settled else misses + 1
            if due.wait(backoff.back_off(misses or backoff.AT_CEILING, 0.1, _RECHECK_SECONDS)):
                misses = 0
            time.sleep(0.01)  # Taps often come in a burst.

    def _apply_flows(self) -> bool:
        if self.closed or not self._is_owner.is_set() or (bridge := self._bridge()) is None:
            return True
        if bridge:
            # Leave an earlier worker's flows in place until this worker has applied its rules.
            return self.applied is None or not service_namespace.sync_drop_flows(bridge)
        if not self._has_removed_flows:
            self._has_removed_flows = not service_namespace.sync_drop_flows("")
        return True

    def _apply_rules(self) -> bool:
        self._progress_at, before = time.monotonic(), self.applied
        with self._lock:
            if not self._is_owner.is_set():
                return False
            self._raise_devices()
            self._check_rules()
            self._apply()
        if self.applied != before:
            self._flows_due.set()
        return not self.refused

    def devices_changed(self) -> None:
        self._flows_due.set()
        if down_devices():
            self.changed.set()

    def _raise_devices(self) -> None:
        if down := down_devices():
            if not self._device_repairs.is_repeated():
                LOG.warning("Something set %s down; setting it up again", down[0])
            self._device_repairs.note()
            service_namespace.raise_devices()

    def _check_rules(self) -> None:
        if self._in_sync and (self._damaged.is_set() or not service_namespace.is_intact()):
            if not self._rule_repairs.is_repeated():
                LOG.warning(
                    "Something removed or changed the agent's nftables rules; restoring them"
                )
            self._rule_repairs.note()
            self._in_sync = False

    def _apply(self) -> None:
        wanted = self._wanted()
        if not self._is_owner.is_set():
            return  # `wanted` may have redirect IDs of which the next worker has not been told.
        replace_all = not self._in_sync
        old = {} if replace_all else self.applied or {}
        added = [each for redirect_id, each in wanted.items() if old.get(redirect_id) != each]
        removed = [*old.keys() - wanted.keys()]
        refused: dict[int, str] = {}
        if replace_all or added or removed:
            # Should this fail, someone may have edited the table, so the next try replaces it.
            self._in_sync = False
            allowance = _STUCK_SECONDS_PER_TAP * (len(added) + len(removed))
            self._progress_at = time.monotonic() + allowance
            # Unlike `asdict`, `vars` does not copy each of a redirect's tuples.
            fields = [vars(each) for each in added]
            refused = dict(service_namespace.apply_redirects(fields, removed, replace_all))
            if refused and len(refused) == len(wanted):
                raise OSError(refused.popitem()[1])
            self._in_sync = True
        if replace_all:
            self._damaged.clear()
        for redirect_id in refused.keys() & self.refused.keys() - self._logged:
            LOG.error(
                "Cannot redirect the frames of %s: %s",
                wanted[redirect_id].tap,
                refused[redirect_id],
            )
        self._logged = refused.keys() & self.refused.keys()  # A deleted tap fails only once.
        self.applied = {
            redirect_id: each for redirect_id, each in wanted.items() if redirect_id not in refused
        }
        self.refused = refused

    def close(self) -> None:
        """Remove the rules at shutdown. The lock is never released, so no rule is added later."""
        self.closed = True
        self._lock.acquire(timeout=5)
        try:
            service_namespace.remove(self._bridge() or "")
        except OSError as error:
            remedy = f"nft delete table {nft_rules.TABLE}"
            LOG.error(
                "Cannot remove the rules: %s; until `%s`, guests get no answers", error, remedy
            )
