"""Which waiting request gets the next free thread. No I/O, clocks or locks.

Clients take turns. No client, and no group of clients, can hold all the threads or the queue.
"""

from collections import Counter
from typing import Generic, NamedTuple, TypeVar

Job = TypeVar("Job")

THREADS_PER_CLIENT = 8
WAITING_PER_CLIENT = 64
WAITING = 2048


class QueueKey(NamedTuple):
    """Who is asking. A guest can invent clients at will, but has only a few groups."""

    group: str
    client: str


class FairQueue(Generic[Job]):
    def __init__(self, threads: int, waiting: int = WAITING) -> None:
        self._threads = threads
        self._may_wait, self._may_wait_per_group = waiting, waiting // 2
        self._may_wait_per_client = min(WAITING_PER_CLIENT, waiting // 4)
        self._per_group = max(1, threads * 3 // 4)
        self._unreserved = threads - threads // 8
        self._per_client = min(THREADS_PER_CLIENT, max(1, threads // 2))
        # Dicts keep their order, so these are queues from which any member can leave.
        self._waiting: dict[str, dict[QueueKey, dict[Job, None]]] = {}
        self._waiting_in: Counter[str | None] = Counter()
        self._running_in: Counter[QueueKey | str | None] = Counter()

    def add(self, job: Job, queue_key: QueueKey) -> bool:
        """Queue the job, unless its share of the queue is full."""
        if (
            len(self._waiting.get(queue_key.group, {}).get(queue_key, ()))
            >= self._may_wait_per_client
            or self._waiting_in[queue_key.group] >= self._may_wait_per_group
            or self._waiting_in[None] >= self._may_wait
        ):
            return False
        self._waiting.setdefault(queue_key.group, {}).setdefault(queue_key, {})[job] = None
        _count(self._waiting_in, (None, queue_key.group), 1)
        return True

    def withdraw(self, job: Job, queue_key: QueueKey) -> None:
        """Forget the job if it is still waiting."""
        queue_keys = self._waiting.get(queue_key.group, {})
        if job not in queue_keys.get(queue_key, ()):
            return
        del queue_keys[queue_key][job]
        if not queue_keys[queue_key]:
            del queue_keys[queue_key]
        if not queue_keys:
            del self._waiting[queue_key.group]
        _count(self._waiting_in, (None, queue_key.group), -1)

    def start_next(self) -> Job | None:
        """A job that may run now. Call `finish` when it has."""
        queue_key = self._next_key()
        if queue_key is None:
            return None
        queue_keys = self._waiting[queue_key.group] = self._waiting.pop(queue_key.group)
        jobs = queue_keys[queue_key] = queue_keys.pop(queue_key)
        job = next(iter(jobs))
        self.withdraw(job, queue_key)
        _count(self._running_in, (None, queue_key.group, queue_key), 1)
        return job

    def finish(self, queue_key: QueueKey) -> None:
        _count(self._running_in, (None, queue_key.group, queue_key), -1)

    def _next_key(self) -> QueueKey | None:
        if self._running_in[None] < self._threads:
            # The last threads are kept for groups that have none.
            share = self._per_group if self._running_in[None] < self._unreserved else 1
            for group, queue_keys in self._waiting.items():
                if self._running_in[group] < share:
                    for queue_key in queue_keys:
                        if self._running_in[queue_key] < self._per_client:
                            return queue_key
        return None


Key = TypeVar("Key")


def _count(counter: Counter[Key], keys: tuple[Key, ...], change: int) -> None:
    for key in keys:
        counter[key] += change
        if not counter[key]:
            del counter[key]
