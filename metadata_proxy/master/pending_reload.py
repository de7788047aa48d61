"""Decides whether a reload has failed, until all its workers are ready. It does no I/O."""

from collections import Counter

from metadata_proxy.master.children import Child, WsgiWorker
from metadata_proxy.master.process_plan import ProcessPlan


class PendingReload:
    def __init__(self) -> None:
        self.failure: str | None = None
        # Whether a later reload was refused meanwhile, so the files differ from the running config.
        self.superseded = False
        self._failed_starts: Counter[str] = Counter()

    def died(self, child: Child, plan: ProcessPlan) -> None:
        role = child.role
        # Only a worker can fail a reload. A broken reporter or log writer must not keep a new
        # shared secret from the workers.
        if child.was_ready or role.kind is not WsgiWorker:
            return
        if any(role is each for each in plan.roles):
            self._failed_starts[role.name] += 1
            # Each worker may fail once by chance. A start that froze is too slow to try again.
            if child.aborted or self._failed_starts[role.name] > role.count:
                self.failure = f"its {role.name} process cannot start: {child.why_not_started()}"
