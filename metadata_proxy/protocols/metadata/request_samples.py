"""Tell whether an upstream service fails for everyone, or only for one tenant's requests.

A few recent requests are kept as samples. After a failure they are sent again, and the service is
reported as failing only if none succeeds and more than one tenant has failed.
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

Sample = TypeVar("Sample")

# How many tenants' samples are kept, both of successes and of failures.
_KEPT = 2
# A failure or success that is older than this says nothing about the present.
_RECENT_SECONDS = 120


class RequestSamples(Generic[Sample]):
    """Recent requests to one service. Thread-safe. A `tenant` is a project, network or router."""

    def __init__(self, peer: str) -> None:
        self._peer = peer
        self._lock = threading.Lock()
        self._served: dict[str, Sample] = {}
        self._failed: dict[str, Sample] = {}
        self.served_at = self.failed_at = float("-inf")

    def served(self, tenant: str, sample: Sample) -> None:
        with self._lock:
            _keep(self._served, tenant, sample)
            self._failed.clear()
            self.served_at = time.monotonic()
        metrics.GUEST_SERVED.set(self.served_at, self._peer)

    def failed(self, tenant: str, sample: Sample) -> None:
        with self._lock:
            _keep(self._failed, tenant, sample)
            self.failed_at = time.monotonic()
        metrics.FAILING_TENANT.set(_tenant_hash(tenant), self._peer)

    def has_recent_success(self, ask: Callable[[Sample], bool]) -> bool:
        """Whether a guest was served since the last failure, or the last good sample works now."""
        since = max(self.failed_at, time.monotonic() - _RECENT_SECONDS)
        if metrics.GUEST_SERVED.read(self._peer) > since:
            return True
        with self._lock:
            latest = [*self._served.items()][-1:]
        for tenant, sample in latest:
            with contextlib.suppress(Unavailable):
                if ask(sample):
                    self.served(tenant, sample)
                    return True
        return False

    def confirm(self, ask: Callable[[Sample], bool]) -> None:
        """Resend the samples after a failure. Raises Unavailable if the service fails everyone.

        `ask` raises Unavailable, or returns whether it found the guest, which may have been
        deleted.
        """
        with self._lock:
            samples = [*self._served.items(), *self._failed.items()] if self._failed else []
        # Another worker may have served a guest since.
        if not samples or metrics.GUEST_SERVED.read(self._peer) > self.failed_at:
            return
        with ThreadPoolExecutor(len(samples), "resend sample") as pool:
            asked = [(tenant, sample, pool.submit(ask, sample)) for tenant, sample in samples]
        errors: dict[float, BaseException] = {}
        for tenant, sample, outcome in asked:
            if isinstance(error := outcome.exception(), Unavailable):
                errors[_tenant_hash(tenant)] = error
            elif outcome.result():
                self.served(tenant, sample)
                return
            else:
                self._forget(tenant, sample)
        # The guests of a second tenant may have reached only other workers.
        since = max(metrics.GUEST_SERVED.read(self._peer), time.monotonic() - _RECENT_SECONDS)
        if errors and len(errors.keys() | metrics.FAILING_TENANT.set_since(since, self._peer)) > 1:
            raise errors.popitem()[1]

    def _forget(self, tenant: str, sample: Sample) -> None:
        with self._lock:
            for kept in self._served, self._failed:
                if kept.get(tenant) is sample:
                    del kept[tenant]


def _keep(kept: dict[str, Sample], tenant: str, sample: Sample) -> None:
    kept.pop(tenant, None)
    kept[tenant] = sample
    if len(kept) > _KEPT:
        del kept[next(iter(kept))]


def _tenant_hash(tenant: str) -> float:
    return zlib.crc32(tenant.encode(errors="replace"))
