"""Chain futures without a thread or an event loop, by writing the steps as a generator."""

import functools
from collections.abc import Generator
from concurrent.futures import Future
from typing import Any, TypeVar

Result = TypeVar("Result")
Steps = Generator[Future[Any], None, Result]


def result_of(future: Future[Result]) -> Steps[Result]:
    """Wait for a future inside the steps: `value = yield from result_of(future)`."""
    if not future.done():
        yield future
    return future.result()


def run(steps: Steps[Result]) -> Future[Result]:
    """Run the steps. Each continues on the thread that ends its future, so none may block."""
    outcome = uncancellable()
    _advance(steps, outcome)
    return outcome


def uncancellable() -> Future[Any]:
    """Return a new future that its waiters cannot cancel."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    return future


def _advance(steps: Steps[Result], outcome: Future[Result], _: object = None) -> None:
    try:
        next(steps).add_done_callback(functools.partial(_advance, steps, outcome))
    except StopIteration as end:
        outcome.set_result(end.value)
    except Exception as error:
        outcome.set_exception(error)
