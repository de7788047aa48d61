"""Choose which waiting request gets the next free thread. No I/O, clocks or locks.

Clients are served round-robin. No client or group can take all the threads or fill the queue.
"""

from collections import Counter
from typing import Generic, NamedTuple, TypeVar

Job = TypeVar("Job")

THREADS_PER_CLIENT = 8
WAITING_PER_CLIENT = 64
WAITING = 2048


class QueueKey(NamedTuple):
    """A request's sender: a client, such as an address, in a group, such as a network.

    A guest can forge any number of clients, but belongs to only a few groups.
    """

    group: str
    client: str


class FairQueue(Generic[Job]):
    def __init__(self, threads: int, waiting: int = WAITING) -> None:
        self._threads = threads
        self._max_waiting, self._max_waiting_per_group = waiting, waiting // 2
        self._max_waiting_per_client = min(WAITING_PER_CLIENT, waiting // 4)
        self._per_group = max(1, threads * 3 // 4)
        self._unreserved = threads - threads // 8
        self._per_client = min(THREADS_PER_CLIENT, max(1, threads // 2))
        # Dicts keep their order, so these are queues from which any member can leave.
        self._waiting: dict[str, dict[QueueKey, dict[Job, None]]] = {}
        self._waiting_in: Counter[str | None] = Counter()
        self._running_in: Counter[QueueKey | str | None] = Counter()

    def add(self, job: Job, key: QueueKey) -> bool:
        """Queue the job, unless its share of the queue is full."""
        if (
            len(self._waiting.get(key.group, {}).get(key, ())) >= self._max_waiting_per_client
            or self._waiting_in[key.group] >= self._max_waiting_per_group
            or self._waiting_in[None] >= self._max_waiting
        ):
            return False
        self._waiting.setdefault(key.group, {}).setdefault(key, {})[job] = None
        _count(self._waiting_in, (None, key.group), 1)
        return True

    def withdraw(self, job: Job, key: QueueKey) -> None:
        """Forget the job if it is still waiting."""
        clients = self._waiting.get(key.group, {})
        if job not in clients.get(key, ()):
            return
        del clients[key][job]
        if not clients[key]:
            del clients[key]
        if not clients:
            del self._waiting[key.group]
        _count(self._waiting_in, (None, key.group), -1)

    def start_next(self) -> Job | None:
        """Dequeue a job that may run now, if there is one. Call `finish` when it has run."""
        key = self._next_key()
        if key is None:
            return None
        clients = self._waiting[key.group] = self._waiting.pop(key.group)
        jobs = clients[key] = clients.pop(key)
        job = next(iter(jobs))
        self.withdraw(job, key)
        _count(self._running_in, (None, key.group, key), 1)
        return job

    def finish(self, key: QueueKey) -> None:
        _count(self._running_in, (None, key.group, key), -1)

    def _next_key(self) -> QueueKey | None:
        if self._running_in[None] < self._threads:
            # The last eighth of the threads is reserved for groups with no running job.
            share = self._per_group if self._running_in[None] < self._unreserved else 1
            for group, clients in self._waiting.items():
                if self._running_in[group] < share:
                    for key in clients:
                        if self._running_in[key] < self._per_client:
                            return key
        return None


Key = TypeVar("Key")


def _count(counter: Counter[Key], keys: tuple[Key, ...], change: int) -> None:
    for key in keys:
        counter[key] += change
        if not counter[key]:
            del counter[key]
