"""Let the event loop wait for work that other threads do."""

import asyncio
import collections
import contextlib
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

Result = TypeVar("Result")


class LoopWaker:
    """Awaits threads' futures. Waking the loop takes system calls, so futures share a wake-up."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._ended: collections.deque[asyncio.Future[None]] = collections.deque()
        self._is_notified = False

    def wait(self, future: Future[Any]) -> asyncio.Future[None]:
        """Return a future that ends when `future` has ended, however that ended."""
        waiter = self._loop.create_future()
        future.add_done_callback(lambda _: self._notify(waiter))
        return waiter

    def _notify(self, waiter: asyncio.Future[None]) -> None:
        self._ended.append(waiter)
        if not self._is_notified:
            self._is_notified = True
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._wake)

    def _wake(self) -> None:
        self._is_notified = False
        while self._ended:
            if not (waiter := self._ended.popleft()).done():
                waiter.set_result(None)


class RouteThreads:
    """The threads for apps that block. The caller limits how many calls run at once.

    Unlike a ThreadPoolExecutor, it fails no call when the process is at its limit of threads.
    """

    def __init__(self, waker: LoopWaker) -> None:
        self._waker = waker
        self._calls: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()
        self._threads = self._running = 0

    async def run(self, call: Callable[[], Result]) -> Result:
        future: Future[Result] = Future()
        self._calls.put((call, future))
        self._running += 1
        if self._threads < self._running:
            # If no new thread can be started, the call stays queued for an existing one.
            with contextlib.suppress(RuntimeError):
                threading.Thread(target=self._work, name="request", daemon=True).start()
                self._threads += 1
        try:
            await self._waker.wait(future)
        finally:
            self._running -= 1
        return future.result()

    def _work(self) -> None:
        while True:
            _call_into(*self._calls.get())


def _call_into(call: Callable[[], Result], future: Future[Result]) -> None:
    try:
        future.set_result(call())
    except Exception as error:
        future.set_exception(error)
