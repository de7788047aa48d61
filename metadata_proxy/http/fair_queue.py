"""Choose which waiting request runs next. No I/O, clocks or locks.

Clients are served round-robin. No client or group can fill the queue, or be all that runs.
"""

from typing import Generic, NamedTuple, TypeVar

Job = TypeVar("Job")

RUNNING_PER_CLIENT = 8
WAITING_PER_CLIENT = 64
WAITING = 2048


class QueueKey(NamedTuple):
    """A request's sender: a client, such as an address, in a group, such as a network.

    A guest can forge any number of clients, but belongs to only a few groups.
    """

    group: str
    client: str


class FairQueue(Generic[Job]):
    """Lets at most `running` jobs run at once, and `waiting` more wait."""

    def __init__(self, running: int, waiting: int = WAITING) -> None:
        self._max_running = running
        self._max_waiting, self._max_waiting_per_group = waiting, waiting // 2
        self._max_waiting_per_client = min(WAITING_PER_CLIENT, waiting // 4)
        self._per_group = max(1, running * 3 // 4)
        self._unreserved = running - running // 8
        self._per_client = min(RUNNING_PER_CLIENT, max(1, running // 2))
        # Dicts keep their order, so these are queues from which any member can leave.
        self._waiting: dict[str, dict[QueueKey, dict[Job, None]]] = {}
        self._waiting_in: dict[str | None, int] = {}
        self._running_in: dict[QueueKey | str | None, int] = {}

    def start_now(self, key: QueueKey) -> bool:
        """Count a job as running, if none is waiting and it may run. Otherwise `add` the job."""
        if self._waiting or not self._may_run(key):
            return False
        _count(self._running_in, (None, key.group, key), 1)
        return True

    def add(self, job: Job, key: QueueKey) -> bool:
        """Queue the job, unless its share of the queue is full."""
        if (
            len(self._waiting.get(key.group, {}).get(key, ())) >= self._max_waiting_per_client
            or self._waiting_in.get(key.group, 0) >= self._max_waiting_per_group
            or self._waiting_in.get(None, 0) >= self._max_waiting
        ):
            return False
        self._waiting.setdefault(key.group, {}).setdefault(key, {})[job] = None
        _count(self._waiting_in, (None, key.group), 1)
        return True

    def withdraw(self, job: Job, key: QueueKey) -> None:
        """Forget the job if it is still waiting."""
        clients = self._waiting.get(key.group)
        if not clients or job not in clients.get(key, ()):
            return
        del clients[key][job]
        if not clients[key]:
            del clients[key]
        if not clients:
            del self._waiting[key.group]
        _count(self._waiting_in, (None, key.group), -1)

    def start_next(self) -> Job | None:
        """Dequeue a job that may run now, if there is one. Call `finish` when it has run."""
        key = self._next_key() if self._waiting else None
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
        if share := self._share():
            for group, clients in self._waiting.items():
                if self._running_in.get(group, 0) < share:
                    for key in clients:
                        if self._running_in.get(key, 0) < self._per_client:
                            return key
        return None

    def _may_run(self, key: QueueKey) -> bool:
        running = self._running_in
        return running.get(key.group, 0) < self._share() and running.get(key, 0) < self._per_client

    def _share(self) -> int:
        """How many jobs a group may run. The last eighth is reserved for groups that run none."""
        running = self._running_in.get(None, 0)
        return self._per_group if running < self._unreserved else int(running < self._max_running)


Key = TypeVar("Key")


def _count(counts: dict[Key, int], keys: tuple[Key, ...], change: int) -> None:
    for key in keys:
        if count := counts.get(key, 0) + change:
            counts[key] = count
        else:
            del counts[key]
