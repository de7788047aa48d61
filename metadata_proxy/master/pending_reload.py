"""A reloaded config is on trial until its workers are ready. No I/O or clocks."""

from collections import Counter

from metadata_proxy.master.children import Child, WsgiWorker
from metadata_proxy.master.roles import ProcessPlan


class PendingReload:
    def __init__(self) -> None:
        self.failure: str | None = None
        # Whether a later reload was refused meanwhile, so that the files are not what runs.
        self.superseded = False
        self._failed_starts: Counter[str] = Counter()

    def died(self, child: Child, tried: ProcessPlan) -> None:
        role = child.role
        # A reporter or log writer that cannot start must not keep a new secret from the workers.
        if child.was_ready or role.kind is not WsgiWorker:
            return
        if any(role is each for each in tried.roles):
            self._failed_starts[role.name] += 1
            # One round of deaths may be chance. A frozen start has taken too long to try again.
            if child.aborted or self._failed_starts[role.name] > role.count:
                self.failure = f"its {role.name} process cannot start: {child.why_not_started()}"
