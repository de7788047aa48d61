"""What the master tells systemd: readiness, a status line and the watchdog."""

import logging
import time
from collections.abc import Sequence

from metadata_proxy.master.children import Child, WsgiWorker
from metadata_proxy.master.process_plan import ProcessPlan
from metadata_proxy.runtime import liveness
from metadata_proxy.runtime.liveness import Phase
from metadata_proxy.runtime.systemd import SystemdNotifier

LOG = logging.getLogger(__name__)

_FRESH_SECONDS = 2


class SystemdStatus:
    def __init__(self, notifier: SystemdNotifier) -> None:
        self.started = time.monotonic()
        self._notifier = notifier
        self._ready_unsent = True
        self._status = self._refusal_suffix = ""

    @property
    def ready(self) -> bool:
        """Whether all the workers have been ready under the present config."""
        return not self._ready_unsent

    def update(self, plan: ProcessPlan, children: Sequence[Child]) -> bool:
        """Notify systemd. Returns whether every role has all its children ready."""
        self._notifier.flush()
        ready = [child for child in children if child.phase is Phase.READY]
        lacking = [r for r in plan.roles if sum(c.role is r for c in ready) < r.count]
        if self._ready_unsent and not any(role.kind is WsgiWorker for role in lacking):
            self._ready_unsent = False
            self._notifier.send("READY=1")
            LOG.info("Ready")
        serving = [child.role.name for child in ready if _shows_progress(child)]
        services = [role for role in plan.roles if role.name in plan.settings.services]
        if all(role.name in serving for role in services):
            self._notifier.ping_watchdog()
        counts = (f"{r.name}: {serving.count(r.name)} of {r.count} workers" for r in services)
        if (status := "; ".join(counts) + self._refusal_suffix) != self._status:
            self._status = status
            self._notifier.send(f"STATUS={status}")
        return not lacking

    def reloading(self) -> None:
        self._ready_unsent, self._refusal_suffix = True, ""
        self._notifier.reloading()

    def refused(self, reason: str) -> None:
        self._refusal_suffix = f"; last reload refused: {' '.join(reason.split())}"
        if not self._ready_unsent:
            # Type=notify-reload waits for this pair after every SIGHUP.
            self._notifier.reloading()
            self._notifier.send("READY=1")

    def stopping(self) -> None:
        self._notifier.send("STOPPING=1", "STATUS=Draining")


def _shows_progress(child: Child) -> bool:
    return time.monotonic() - liveness.read(child.tmp.fileno())[1] < _FRESH_SECONDS
