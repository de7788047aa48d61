"""Which waiting request gets the next free thread. No I/O, clocks or locks.

Clients take turns. No client, and no group of clients, can hold all the threads or the queue.
"""

from collections import Counter
from typing import Generic, NamedTuple, TypeVar

Job = TypeVar("Job")

THREADS_PER_CLIENT = 8
WAITING_PER_CLIENT = 64
WAITING = 2048


class Lane(NamedTuple):
    """Who is asking. A guest can invent clients at will, but has only a few groups."""

    group: str
    client: str


class Admission(Generic[Job]):
    def __init__(self, threads: int, waiting: int = WAITING) -> None:
        self._threads = threads
        self._may_wait, self._may_wait_per_group = waiting, waiting // 2
        self._may_wait_per_client = min(WAITING_PER_CLIENT, waiting // 4)
        self._per_group = max(1, threads * 3 // 4)
        self._unreserved = threads - threads // 8
        self._per_client = min(THREADS_PER_CLIENT, max(1, threads // 2))
        # Dicts keep their order, so these are queues from which any member can leave.
        self._waiting: dict[str, dict[Lane, dict[Job, None]]] = {}
        self._waiting_in: Counter[str | None] = Counter()
        self._running_in: Counter[Lane | str | None] = Counter()

    def add(self, job: Job, lane: Lane) -> bool:
        """Queue the job, unless its share of the queue is full."""
        if (
            len(self._waiting.get(lane.group, {}).get(lane, ())) >= self._may_wait_per_client
            or self._waiting_in[lane.group] >= self._may_wait_per_group
            or self._waiting_in[None] >= self._may_wait
        ):
            return False
        self._waiting.setdefault(lane.group, {}).setdefault(lane, {})[job] = None
        _count(self._waiting_in, (None, lane.group), 1)
        return True

    def withdraw(self, job: Job, lane: Lane) -> None:
        """Forget the job if it is still waiting."""
        lanes = self._waiting.get(lane.group, {})
        if job not in lanes.get(lane, ()):
            return
        del lanes[lane][job]
        if not lanes[lane]:
            del lanes[lane]
        if not lanes:
            del self._waiting[lane.group]
        _count(self._waiting_in, (None, lane.group), -1)

    def start_next(self) -> Job | None:
        """A job that may run now. Call `finish` when it has."""
        lane = self._next_lane()
        if lane is None:
            return None
        lanes = self._waiting[lane.group] = self._waiting.pop(lane.group)
        jobs = lanes[lane] = lanes.pop(lane)
        job = next(iter(jobs))
        self.withdraw(job, lane)
        _count(self._running_in, (None, lane.group, lane), 1)
        return job

    def finish(self, lane: Lane) -> None:
        _count(self._running_in, (None, lane.group, lane), -1)

    def _next_lane(self) -> Lane | None:
        if self._running_in[None] < self._threads:
            # The last threads are kept for groups that have none.
            share = self._per_group if self._running_in[None] < self._unreserved else 1
            for group, lanes in self._waiting.items():
                if self._running_in[group] < share:
                    for lane in lanes:
                        if self._running_in[lane] < self._per_client:
                            return lane
        return None


Key = TypeVar("Key")


def _count(counter: Counter[Key], keys: tuple[Key, ...], change: int) -> None:
    for key in keys:
        counter[key] += change
        if not counter[key]:
            del counter[key]
