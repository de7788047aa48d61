"""Tell a peer that fails everyone from one that fails on a tenant's odd record or request.

Recent guests' questions are kept as witnesses. After a failure a few are asked again, and the peer
is blamed only if none succeeds and more than one tenant has failed.
"""

import contextlib
import threading
import time
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, TypeVar

from metadata_proxy.monitoring import metrics
from metadata_proxy.runtime.upstream_health import Unavailable

Question = TypeVar("Question")

# Of each kind: tenants that were served, and tenants that failed.
_KEPT = 2
# A failure or success that is older than this says nothing about the present.
_RECENT_SECONDS = 120


class RequestSamples(Generic[Question]):
    """Any thread may use it. A `tenant` is the project, or the nearest thing that is known."""

    def __init__(self, peer: str) -> None:
        self._peer = peer
        self._lock = threading.Lock()
        self._served: dict[str, Question] = {}
        self._failed: dict[str, Question] = {}
        self.served_at = self.failed_at = float("-inf")

    def served(self, tenant: str, question: Question) -> None:
        with self._lock:
            _keep(self._served, tenant, question)
            self._failed.clear()
            self.served_at = time.monotonic()
        metrics.GUEST_SERVED.set(self.served_at, self._peer)

    def failed(self, tenant: str, question: Question) -> None:
        with self._lock:
            _keep(self._failed, tenant, question)
            self.failed_at = time.monotonic()
        metrics.FAILING_TENANT.set(_number(tenant), self._peer)

    def vouch(self, ask: Callable[[Question], bool]) -> bool:
        """Whether a guest was served of late and none has failed since, or the last still is."""
        since = max(self.failed_at, time.monotonic() - _RECENT_SECONDS)
        if metrics.GUEST_SERVED.read(self._peer) > since:
            return True
        with self._lock:
            latest = [*self._served.items()][-1:]
        for tenant, question in latest:
            with contextlib.suppress(Unavailable):
                if ask(question):
                    self.served(tenant, question)
                    return True
        return False

    def confirm(self, ask: Callable[[Question], bool]) -> None:
        """Raises Unavailable if the peer fails everyone.

        `ask` raises Unavailable, or returns whether it found the guest, which may be gone by now.
        """
        with self._lock:
            witnesses = [*self._served.items(), *self._failed.items()] if self._failed else []
        # Another worker may have served a guest since.
        if not witnesses or metrics.GUEST_SERVED.read(self._peer) > self.failed_at:
            return
        with ThreadPoolExecutor(len(witnesses), "witness") as pool:
            asked = [
                (tenant, question, pool.submit(ask, question)) for tenant, question in witnesses
            ]
        errors: dict[float, BaseException] = {}
        for tenant, question, outcome in asked:
            if isinstance(error := outcome.exception(), Unavailable):
                errors[_number(tenant)] = error
            elif outcome.result():
                self.served(tenant, question)
                return
            else:
                self._forget(tenant, question)
        # The guests of a second tenant may have reached only other workers.
        since = max(metrics.GUEST_SERVED.read(self._peer), time.monotonic() - _RECENT_SECONDS)
        if errors and len(errors.keys() | metrics.FAILING_TENANT.set_since(since, self._peer)) > 1:
            raise errors.popitem()[1]

    def _forget(self, tenant: str, question: Question) -> None:
        with self._lock:
            for kept in self._served, self._failed:
                if kept.get(tenant) is question:
                    del kept[tenant]


def _keep(kept: dict[str, Question], tenant: str, question: Question) -> None:
    kept.pop(tenant, None)
    kept[tenant] = question
    if len(kept) > _KEPT:
        del kept[next(iter(kept))]


def _number(tenant: str) -> float:
    return zlib.crc32(tenant.encode(errors="replace"))
