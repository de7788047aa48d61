"""Run a Schedule: threads wait here while one call to Neutron answers many of them."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from metadata_proxy.monitoring import metrics
from metadata_proxy.runtime.upstream_health import Unavailable
from metadata_proxy.sources.neutron.batch_scheduler import Batch, BatchScheduler
from metadata_proxy.sources.neutron.client import Rejected

LOG = logging.getLogger(__name__)

Question = TypeVar("Question")
Result = TypeVar("Result")


@dataclass(eq=False)
class _PendingQuery(Generic[Question, Result]):
    question: Question
    request_id: str
    deadline: float
    answered: threading.Event = field(default_factory=threading.Event)
    answer: tuple[Result, str] | None = None
    failure: Unavailable | None = None


class BatchLoader(Generic[Question, Result]):
    """`fetch(questions, timeout, request_id)` returns one result that covers all the questions."""

    def __init__(
        self,
        fetch: Callable[[Sequence[Question], float, str], Result],
        room: Callable[[Sequence[Question]], int] = len,
    ) -> None:
        self._fetch = fetch
        self._schedule: BatchScheduler[_PendingQuery[Question, Result]] = BatchScheduler(
            lambda asks: room([ask.question for ask in asks])
        )
        self._changed = threading.Condition(threading.Lock())
        self._wakes_at: float | None = None
        threading.Thread(target=self._dispatch, name="lookups", daemon=True).start()

    def ask(self, question: Question, request_id: str, deadline: float) -> tuple[Result, str]:
        """The result of a call that began after now, and that call's request id."""
        with self.asking(question, request_id, deadline) as wait:
            return wait()

    @contextlib.contextmanager
    def asking(
        self, question: Question, request_id: str, deadline: float
    ) -> Iterator[Callable[[], tuple[Result, str]]]:
        """Like `ask`, but the caller waits when it likes, or never."""
        ask: _PendingQuery[Question, Result] = _PendingQuery(question, request_id, deadline)
        with self._changed:
            self._schedule.add(ask, time.monotonic())
            self._wake_if_sooner()
        try:
            yield lambda: self._wait(ask)
        finally:
            if not ask.answer:
                with self._changed:
                    self._schedule.remove(ask)

    def _wait(self, ask: _PendingQuery[Question, Result]) -> tuple[Result, str]:
        ask.answered.wait(ask.deadline - time.monotonic())
        if ask.answer:
            return ask.answer
        failure = ask.failure or Unavailable("neutron", "no reply in time")
        raise Unavailable(failure.peer, failure.reason)

    def _wake_if_sooner(self) -> None:
        when = self._schedule.next_start()
        if when is not None and (self._wakes_at is None or when < self._wakes_at):
            self._changed.notify()

    def _dispatch(self) -> None:
        while True:
            with self._changed:
                while not (batch := self._schedule.start(time.monotonic())):
                    when = self._wakes_at = self._schedule.next_start()
                    self._changed.wait(None if when is None else when - time.monotonic())
            try:
                threading.Thread(target=self._fly, args=[batch], name="lookup", daemon=True).start()
            except RuntimeError as error:  # A limit on tasks, which may pass.
                self._fail(batch, Unavailable("agent", str(error)))

    def _fly(self, batch: Batch[_PendingQuery[Question, Result]]) -> None:
        asks, request_id = batch.asks, batch.asks[0].request_id
        metrics.LOOKUP_GUESTS.observe(len(asks))
        timeout = max(1, max(ask.deadline for ask in asks) - time.monotonic())
        try:
            result = self._fetch([ask.question for ask in asks], timeout, request_id)
        except Unavailable as error:
            self._fail(batch, error)
        except Exception:
            LOG.exception("A lookup failed")
            self._fail(batch, Rejected("the lookup failed"))
        else:
            with self._changed:
                self._schedule.completed(batch, time.monotonic())
                self._wake_if_sooner()
            for ask in asks:
                ask.answer = result, request_id
                ask.answered.set()

    def _fail(self, batch: Batch[_PendingQuery[Question, Result]], error: Unavailable) -> None:
        for ask in batch.asks:
            ask.failure = error
        with self._changed:
            self._schedule.failed(batch, time.monotonic(), split=isinstance(error, Rejected))
            self._wake_if_sooner()
