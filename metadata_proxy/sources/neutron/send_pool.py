"""Make a transport send on one connection, however many calls it has in progress.

oslo.messaging opens a connection for each call that finds the others busy, and keeps them. A call
needs its connection only to publish, not to await the reply, so taking turns costs it little. The
library's own limit is of no use here: if opening a connection fails, its waiters are never woken.
"""

import threading
import time
from typing import Any

import oslo_messaging


class SingleConnectionPool:
    """Stands in for the RabbitMQ driver's pool, and lets one thread at a time borrow from it."""

    def __init__(self, pool: Any) -> None:
        self._pool, self._borrowed = pool, threading.Lock()
        self._this_thread = threading.local()
        self.create, self.empty = pool.create, pool.empty

    def set_deadline(self, deadline: float) -> None:
        """Make this thread give up at `deadline`, so that an abandoned call is not sent later."""
        self._this_thread.deadline = deadline

    def get(self, retry: int | None = None) -> Any:
        deadline = getattr(self._this_thread, "deadline", None)
        seconds = -1 if deadline is None else max(0, deadline - time.monotonic())
        if not self._borrowed.acquire(timeout=seconds):
            raise oslo_messaging.MessageDeliveryFailure("unreachable or not responding")
        try:
            return self._pool.get(retry=retry)
        except BaseException:
            self._borrowed.release()
            raise

    def put(self, connection: Any) -> None:
        self._pool.put(connection)
        self._borrowed.release()


def install(transport: Any) -> SingleConnectionPool:
    driver = transport._driver
    pool = driver._connection_pool = SingleConnectionPool(driver._connection_pool)
    return pool
