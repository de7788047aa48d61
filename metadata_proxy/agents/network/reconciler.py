"""Make the host match the desired state, one network at a time."""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence

from metadata_proxy.agents.network import dhcp_port_manager, network_plan
from metadata_proxy.agents.network.desired_state import DesiredState
from metadata_proxy.agents.network.restart_requests import RestartRequests
from metadata_proxy.model.network_backend import NetworkBackend
from metadata_proxy.monitoring.logs.guest_log import GuestLog

LOG = logging.getLogger(__name__)

_PROGRESS_SECONDS = 5


class FirstSync:
    """Tracks the first sync, which is done once each listed network has been served or failed."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._left: set[str] | None = None
        self._total = 0
        self._began = self._logged = time.monotonic()

    def listed(self, network_ids: Sequence[str]) -> None:
        with self._lock:
            if self._left is None:
                self._left, self._total = set(network_ids), len(network_ids)
                self._log()

    def tried(self, network_id: str) -> None:
        with self._lock:
            if self._left and network_id in self._left:
                self._left.remove(network_id)
                if not self._left or time.monotonic() > self._logged + _PROGRESS_SECONDS:
                    self._log()

    def _log(self) -> None:
        self._logged = time.monotonic()
        progress = self.progress() or f"done, with {self._total} networks"
        LOG.info("First sync: %s, after %.1f s", progress, self._logged - self._began)

    def progress(self) -> str | None:
        """Describe how far the first sync has come, or return None once it is done."""
        if self._left is None:
            return "waiting for Neutron's list"
        return f"{self._total - len(self._left)} of {self._total} networks" if self._left else None


class Reconciler:
    """Makes passes over networks with their backends, and never waits for Neutron.

    `ask_neutron` queues the RPC calls that a network needs; their result triggers another pass. The
    next pass over a network inspects the host again if the network is in `to_verify`, checks its
    health if in `to_audit`, and looks for changed programs or config if in `to_review`.
    """

    def __init__(
        self,
        state: DesiredState,
        host: str,
        found: Mapping[str, set[int]],
        create_backend: Callable[[str, Iterable[int]], NetworkBackend],
        ask_neutron: Callable[[str], None],
    ) -> None:
        self._state, self._host = state, host
        self._create_backend = create_backend
        self._ask_neutron = ask_neutron
        self.backends = {key: self._create_backend(key, some) for key, some in found.items()}
        self.first_sync = FirstSync()
        self.to_verify: set[str] = set()
        self.to_audit: set[str] = set()
        self.to_review: set[str] = set()
        self.restarts = RestartRequests()
        self._log = GuestLog(LOG)
        self._serving: set[str] = set()

    def reconcile(self, network_id: str) -> None:
        force, review = self.restarts.begin(network_id), _take(self.to_review, network_id)
        if backend := self.backends.get(network_id):
            backend.begin_pass(review=review, force_restart=force)
        try:
            is_done = self._reconcile(network_id)
        except BaseException as error:
            self.to_verify.add(network_id)
            self.first_sync.tried(network_id)
            self._end_restart(network_id, str(error))
            raise
        backend = self.backends.get(network_id)
        if not (backend and backend.is_restart_deferred()):
            self._end_restart(network_id, "")
            if is_done:
                self.first_sync.tried(network_id)

    def _end_restart(self, network_id: str, error: str) -> None:
        if not self.restarts.has_begun(network_id):
            return
        backend = self.backends.get(network_id)
        if (refusal := backend.finish_restart() if backend else None) is None:
            refusal = "Neutron has not confirmed that this agent serves it"
        self.restarts.end(network_id, error or refusal)

    def _reconcile(self, network_id: str) -> bool:
        """Make one pass over a network, and return whether nothing is left to do."""
        state = self._state
        if state.is_leaving(network_id):
            self._remove(network_id)
            return True
        view = state.view(network_id)
        if lacking := view and dhcp_port_manager.needs_neutron(view, self._host):
            self._ask_neutron(network_id)
        if backend := self.backends.get(network_id):
            try:
                backend.revive()
            except OSError:
                if not (view and view.network):
                    raise
                self.to_verify.add(network_id)  # `apply` may repair the cause.
        if not (view and view.network):
            # A network that is only on disk gets another pass if Neutron lists it.
            return not (view or backend)
        if network_id not in self.backends:
            self.backends[network_id] = self._create_backend(network_id, ())
        backend = self.backends[network_id]
        verify = _take(self.to_verify, network_id)
        if _take(self.to_audit, network_id) and not backend.is_healthy():
            LOG.warning("The DHCP server of network %s does not answer; repairing it", network_id)
            verify = True
        served = backend.apply(view.network, view.ports, verify=verify)
        if bool(served) != (network_id in self._serving):
            self._log_change(network_id, is_served=bool(served))
        waiting = state.unreported(network_id, view.ports.values())
        state.queue_ready_reports(
            view, [p for p in waiting if network_plan.is_served(p, view.network, served)]
        )
        return not lacking

    def _log_change(self, network_id: str, *, is_served: bool) -> None:
        (self._serving.add if is_served else self._serving.discard)(network_id)
        when = "now" if is_served else "no longer"
        self._log.log(logging.INFO, network_id, "Network %s is %s served here", network_id, when)

    def _remove(self, network_id: str) -> None:
        if unreleased := self._state.unreleased(network_id) is not None:
            self._ask_neutron(network_id)
        if backend := self.backends.get(network_id):
            backend.stop()
        if unreleased:
            return
        if backend:
            backend.remove()
            del self.backends[network_id]
            self._log_change(network_id, is_served=False)
        self.to_verify.discard(network_id)
        self.to_audit.discard(network_id)
        self.to_review.discard(network_id)
        self._state.removal_finished(network_id)


def _take(marked: set[str], key: str) -> bool:
    was_marked = key in marked
    if was_marked:
        marked.discard(key)
    return was_marked
