"""Keep the kernel's rules in step with the roster."""

import logging
import secrets
import socket
import struct
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict

from metadata_proxy.agents.compute.rule_inspector import Interference, RuleInspector, down_devices
from metadata_proxy.agents.compute.settings import HostSettings
from metadata_proxy.privileged import nft_rules, service_namespace, system
from metadata_proxy.privileged.nft_rules import TapRedirect
from metadata_proxy.runtime import backoff
from metadata_proxy.runtime.thread_group import ThreadGroup

LOG = logging.getLogger(__name__)

# A firewall that reloads may flush every table or restore an old copy of ours, and an L2 agent
# that restarts may flush every flow.
_RESTATE_SECONDS = 10
# Each of the helper's commands has a limit, and at most four come between two steps.
_STUCK_SECONDS = 4 * system.COMMAND_SECONDS + _RESTATE_SECONDS
# nft takes about a MiB of memory for each tap in a transaction.
_TAPS_AT_ONCE = 250
_RULES, _FLOWS = "divert guests' frames", "add our drop flows to the switch"


def open_service_sockets() -> dict[str, socket.socket]:
    name = f"metadata-proxy-{secrets.token_hex()}"
    with socket.create_server(f"\0{name}", family=socket.AF_UNIX) as listener:
        service_namespace.create(name)
        with listener.accept()[0] as connection:
            credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            if struct.unpack("3i", credentials)[1] != 0:
                raise OSError("someone other than the privileged helper sent the gate's sockets")
            descriptors = socket.recv_fds(connection, 1, len(service_namespace.SOCKETS))[1]
    return {
        name: socket.socket(fileno=fd)
        for name, fd in zip(service_namespace.SOCKETS, descriptors, strict=False)
    }


class RuleSync:
    """`wanted` gives the diversions by slot. `switch` is the bridge that needs drop flows."""

    def __init__(
        self, wanted: Callable[[], Mapping[int, TapRedirect]], settings: HostSettings
    ) -> None:
        self._wanted, self._switch = wanted, settings.switch
        self.changed, self._flows_due = threading.Event(), threading.Event()
        self.applied: Mapping[int, TapRedirect] | None = None
        self.refused: Mapping[int, str] = {}  # By slot, the errors of taps that have no rules.
        self._logged: set[int] = set()
        self.closed = False
        self._errors = {_RULES: "", _FLOWS: ""}
        self._damaged = threading.Event()
        self._inspector = RuleInspector(self._damaged, self.changed)
        self._removals, self._downs = Interference(), Interference()
        self._in_step = False
        self._lock = threading.Lock()
        self._advanced_at = time.monotonic()

    @property
    def error(self) -> str:
        return "; ".join(filter(None, self._errors.values()))

    def problems(self) -> dict[str, str]:
        """What other programs do that keeps guests' frames from the gate, by part."""
        found = {}
        if down := down_devices():
            found["gate"] = f"the gate's device {down[0]} is down"
        elif self._downs.is_repeated():
            found["gate"] = (
                f"something keeps setting {nft_rules.FRAMES} or {nft_rules.STACK} down; tell the "
                "host's network manager to leave them alone"
            )
        if obstacle := self._inspector.problem():
            found["rules"] = obstacle
        elif self._removals.is_repeated():
            found["rules"] = (
                f"something keeps removing or changing the nftables table {nft_rules.TABLE}; "
                "tell the host's firewall to leave it alone"
            )
        elif self._damaged.is_set():
            found["rules"] = f"the nftables table {nft_rules.TABLE} was removed or changed"
        return found

    def is_stuck(self) -> bool:
        return time.monotonic() - self._advanced_at > _STUCK_SECONDS

    def start(self, thread_group: ThreadGroup) -> None:
        """The flows have their own thread, so that a switch which hangs holds up no new guest."""
        thread_group.start(
            "diverter", lambda: self._repeat(_RULES, self._apply_rules, self.changed)
        )
        thread_group.start("inspector", self._inspector.run)
        if self._switch:
            thread_group.start(
                "flows", lambda: self._repeat(_FLOWS, self._apply_flows, self._flows_due)
            )
        else:
            threading.Thread(
                target=service_namespace.sync_drop_flows, args=[""], name="flows", daemon=True
            ).start()

    def _repeat(self, what: str, apply: Callable[[], bool], due: threading.Event) -> None:
        """`apply` returns whether all is in place. If not, it is soon called again."""
        failures = misses = 0
        while True:
            due.clear()
            try:
                settled = apply()
                self._errors[what], failures = "", 0
            except OSError as error:
                # A tap that has just gone fails the transaction; the roster will soon know.
                if (failures := failures + 1) == 3:
                    LOG.error("Cannot %s, and will keep trying: %s", what, error)
                self._errors[what], settled = str(error), False
            misses = 0 if settled else misses + 1
            if due.wait(backoff.back_off(misses or 99, 0.1, _RESTATE_SECONDS)):
                misses = 0
            time.sleep(0.01)  # Taps often come in a burst.

    def _apply_flows(self) -> bool:
        # Until there are rules, an earlier worker's flows stay.
        return (
            self.closed
            or self.applied is None
            or not service_namespace.sync_drop_flows(self._switch)
        )

    def _apply_rules(self) -> bool:
        self._advanced_at, before = time.monotonic(), self.applied
        with self._lock:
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
            if not self._downs.is_repeated():
                LOG.warning("Something set %s down; setting it up again", down[0])
            self._downs.note()
            service_namespace.raise_devices()

    def _check_rules(self) -> None:
        if self._in_step and (self._damaged.is_set() or not service_namespace.is_intact()):
            if not self._removals.is_repeated():
                LOG.warning("Something removed or changed our nftables rules; restoring them")
            self._removals.note()
            self._in_step = False

    def _apply(self) -> None:
        wanted = self._wanted()
        afresh = not self._in_step
        old = {} if afresh else self.applied or {}
        added = [each for redirect_id, each in wanted.items() if old.get(redirect_id) != each]
        removed = [*old.keys() - wanted.keys()]
        refused: dict[int, str] = {}
        if afresh or added or removed:
            # Should this fail, someone may have edited the table, so the next try replaces it.
            self._in_step = False
            for at in range(0, len(added) or 1, _TAPS_AT_ONCE):
                batch = added[at : at + _TAPS_AT_ONCE]
                refused |= self._divert(batch, [] if at else removed, afresh=afresh and not at)
            if refused and len(refused) == len(wanted):
                raise OSError(refused.popitem()[1])
            self._in_step = True
        if afresh:
            self._damaged.clear()
        for redirect_id in refused.keys() & self.refused.keys() - self._logged:
            LOG.error(
                "Cannot divert the frames of %s: %s", wanted[redirect_id].tap, refused[redirect_id]
            )
        self._logged = refused.keys() & self.refused.keys()  # A tap that has gone fails only once.
        self.applied = {
            redirect_id: each for redirect_id, each in wanted.items() if redirect_id not in refused
        }
        self.refused = refused

    def _divert(
        self, added: Sequence[TapRedirect], removed: Sequence[int], *, afresh: bool = False
    ) -> dict[int, str]:
        """Returns the errors of the taps whose rules nft refuses. They must not hold up others."""
        self._advanced_at = time.monotonic()
        try:
            service_namespace.apply_redirects([asdict(each) for each in added], removed, afresh)
        except OSError as error:
            # If this fails too, the fault is no tap's. A refused tap must not keep older rules.
            outdated = [added[0].redirect_id] if len(added) == 1 else []
            service_namespace.apply_redirects([], [*removed, *outdated], afresh)
            if len(added) <= 1:
                return {each.redirect_id: str(error) for each in added}
            half = len(added) // 2
            return self._divert(added[:half], []) | self._divert(added[half:], [])
        return {}

    def close(self) -> None:
        """For good: the lock is kept, so that no rule is added afterwards."""
        self.closed = True
        self._lock.acquire(timeout=5)
        try:
            service_namespace.remove(self._switch)
        except OSError as error:
            remedy = f"nft delete table {nft_rules.TABLE}"
            LOG.error("Cannot remove our rules: %s; until `%s`, guests get no DHCP", error, remedy)
