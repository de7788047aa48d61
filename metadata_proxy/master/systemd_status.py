"""What the master tells systemd: readiness, a status line and the watchdog."""

import logging
import time
from collections.abc import Sequence

from metadata_proxy.master.children import Child, WsgiWorker
from metadata_proxy.master.roles import ProcessPlan
from metadata_proxy.runtime import liveness
from metadata_proxy.runtime.liveness import Phase
from metadata_proxy.runtime.systemd import SystemdNotifier

LOG = logging.getLogger(__name__)

_FRESH_SECONDS = 2


class SystemdStatus:
    def __init__(self) -> None:
        self.started = time.monotonic()
        self._notifier = SystemdNotifier()
        self._owes_ready = True
        self._status = self._remark = ""

    @property
    def ready(self) -> bool:
        """Whether all the workers have been ready under the present config."""
        return not self._owes_ready

    def update(self, process_plan: ProcessPlan, children: Sequence[Child]) -> bool:
        """Returns whether every role has all its children, under the present config."""
        self._notifier.flush()
        ready = [child for child in children if child.phase is Phase.READY]
        lacking = [r for r in process_plan.roles if sum(c.role is r for c in ready) < r.count]
        if self._owes_ready and not any(role.kind is WsgiWorker for role in lacking):
            self._owes_ready = False
            self._notifier.send("READY=1")
            LOG.info("Ready")
        serving = [child.role.name for child in ready if _beats(child)]
        services = [
            role for role in process_plan.roles if role.name in process_plan.settings.services
        ]
        if all(role.name in serving for role in services):
            self._notifier.pat_watchdog()
        counts = (f"{r.name}: {serving.count(r.name)} of {r.count} workers" for r in services)
        if (status := "; ".join(counts) + self._remark) != self._status:
            self._status = status
            self._notifier.send(f"STATUS={status}")
        return not lacking

    def reloading(self) -> None:
        self._owes_ready, self._remark = True, ""
        self._notifier.reloading()

    def refused(self, reason: str) -> None:
        self._remark = f"; last reload refused: {' '.join(reason.split())}"
        if not self._owes_ready:
            # Type=notify-reload waits for this pair after every SIGHUP.
            self._notifier.reloading()
            self._notifier.send("READY=1")

    def stopping(self) -> None:
        self._notifier.send("STOPPING=1", "STATUS=Draining")


def _beats(child: Child) -> bool:
    return time.monotonic() - liveness.read(child.tmp.fileno())[1] < _FRESH_SECONDS
