"""Answer many waiting queries with one call to Neutron, at the times that BatchScheduler picks."""

import contextlib
import functools
import logging
import math
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from metadata_proxy.monitoring import metrics
from metadata_proxy.runtime.upstream_health import Unavailable
from metadata_proxy.sources.neutron.batch_scheduler import Batch, BatchScheduler
from metadata_proxy.sources.neutron.client import Rejected

LOG = logging.getLogger(__name__)

Query = TypeVar("Query")
Result = TypeVar("Result")


@dataclass(eq=False)
class _PendingQuery(Generic[Query, Result]):
    query: Query
    deadline: float
    future: Future[Result] = field(default_factory=Future)
    last_failure: tuple[str, str] = "neutron", "no reply in time"


class BatchLoader(Generic[Query, Result]):
    """Batches queries, and retries each until its deadline. Any thread may use it.

    `fetch(queries, timeout)` returns one result for each query. `batch_size` is BatchScheduler's.
    """

    def __init__(
        self,
        fetch: Callable[[Sequence[Query], float], Sequence[Result]],
        batch_size: Callable[[Sequence[Query]], int] = len,
    ) -> None:
        self._fetch = fetch
        self._scheduler: BatchScheduler[_PendingQuery[Query, Result]] = BatchScheduler(
            lambda pending: batch_size([each.query for each in pending])
        )
        # Futures are never ended while this is held, because their callbacks may submit queries.
        self._changed = threading.Condition(threading.Lock())
        self._pending: dict[Future[Result], _PendingQuery[Query, Result]] = {}
        self._wakes_at = math.inf
        self._is_dispatching = False

    def submit(self, query: Query, deadline: float) -> Future[Result]:
        """Return a future for the result of a call that starts after now."""
        pending: _PendingQuery[Query, Result] = _PendingQuery(query, deadline)
        with self._changed:
            if not self._is_dispatching:
                try:
                    threading.Thread(target=self._dispatch, name="lookups", daemon=True).start()
                except RuntimeError as error:  # The process is at its limit of threads for now.
                    pending.future.set_exception(Unavailable("agent", str(error)))
                    return pending.future
                self._is_dispatching = True
            self._pending[pending.future] = pending
            self._scheduler.add(pending, time.monotonic())
            self._wake_if_sooner(deadline)
        pending.future.add_done_callback(self._forget)
        return pending.future

    def _forget(self, future: Future[Result]) -> None:
        with self._changed:
            if pending := self._pending.pop(future, None):
                self._scheduler.remove(pending)

    def _wake_if_sooner(self, deadline: float = math.inf) -> None:
        next_start = self._scheduler.next_start()
        if min(deadline, math.inf if next_start is None else next_start) < self._wakes_at:
            self._changed.notify()

    def _dispatch(self) -> None:
        while True:
            with self._changed:
                now = time.monotonic()
                expired = [each for each in self._pending.values() if each.deadline <= now]
                if not (batch := None if expired else self._scheduler.start(now)) and not expired:
                    self._wait(now)
            for each in expired:
                with contextlib.suppress(InvalidStateError):  # Answered or cancelled meanwhile.
                    each.future.set_exception(Unavailable(*each.last_failure))
                self._forget(each.future)
            if batch:
                call = functools.partial(self._call, batch)
                try:
                    threading.Thread(target=call, name="lookup", daemon=True).start()
                except RuntimeError as error:
                    self._fail(batch, Unavailable("agent", str(error)))

    def _wait(self, now: float) -> None:
        times = [self._scheduler.next_start(), *(each.deadline for each in self._pending.values())]
        self._wakes_at = min((at for at in times if at is not None), default=math.inf)
        self._changed.wait(None if self._wakes_at == math.inf else self._wakes_at - now)

    def _call(self, batch: Batch[_PendingQuery[Query, Result]]) -> None:
        metrics.LOOKUP_GUESTS.observe(len(batch.items))
        timeout = max(1, max(each.deadline for each in batch.items) - time.monotonic())
        try:
            results = self._fetch([each.query for each in batch.items], timeout)
        except Unavailable as error:
            self._fail(batch, error)
        except Exception:
            LOG.exception("A lookup failed")
            self._fail(batch, Rejected("the lookup failed"))
        else:
            with self._changed:
                self._scheduler.completed(batch, time.monotonic())
                self._wake_if_sooner()
            for each, result in zip(batch.items, results, strict=True):
                with contextlib.suppress(InvalidStateError):
                    each.future.set_result(result)

    def _fail(self, batch: Batch[_PendingQuery[Query, Result]], error: Unavailable) -> None:
        for each in batch.items:
            each.last_failure = error.peer, error.reason
        with self._changed:
            self._scheduler.failed(batch, time.monotonic(), split=isinstance(error, Rejected))
            self._wake_if_sooner()
