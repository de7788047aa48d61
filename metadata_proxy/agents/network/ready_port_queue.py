"""Tell Neutron which ports are served, so that their guests may boot."""

import itertools
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from metadata_proxy.model.port import Port
from metadata_proxy.runtime import backoff
from metadata_proxy.runtime.upstream_health import Unavailable

MAX_BATCH = 64
_FAILURES_UNTIL_UNREADY = 3
# A port ID for test reports: Neutron finds no such port, and changes nothing.
_NO_PORT = str(uuid.UUID(int=0))


@dataclass(eq=False, slots=True)
class _QueuedPort:
    """A new object for each `add`, so that a port that is queued again is sent again."""

    port: Port


class ReadyPortQueue:
    """Two queues, each with a thread, so new ports never wait behind those re-sent at a restart.

    `reported` gets each accepted batch, whether it was urgent, and whether its queue is now empty.
    """

    def __init__(
        self,
        send: Callable[[Sequence[str]], None],
        reported: Callable[[Sequence[Port], bool, bool], None],
    ) -> None:
        self._send, self._reported = send, reported
        self._waiting: dict[bool, dict[str, _QueuedPort]] = {True: {}, False: {}}
        self._changed = threading.Condition()
        self._errors = {True: "", False: ""}

    def add(self, port: Port, *, urgent: bool) -> None:
        with self._changed:
            self.withdraw(port.id)
            self._waiting[urgent][port.id] = _QueuedPort(port)
            self._changed.notify_all()

    def withdraw(self, port_id: str) -> None:
        with self._changed:
            for queue in self._waiting.values():
                queue.pop(port_id, None)

    def is_waiting(self, port_id: str) -> bool:
        return any(port_id in queue for queue in self._waiting.values())

    def depth(self) -> int:
        return sum(map(len, self._waiting.values()))

    def problem(self) -> str | None:
        """Return why reports keep failing. Nova fails the boot of a guest that is not reported."""
        failing = (
            error for urgent, error in self._errors.items() if error and self._waiting[urgent]
        )
        return next((f"cannot report ports as ready: {error}" for error in failing), None)

    def run(self, *, urgent: bool) -> None:
        queue, failures = self._waiting[urgent], 0
        failed_alone: set[str] = set()
        while True:
            with self._changed:
                self._changed.wait_for(lambda: queue)
                # Neutron can spend seconds on one port, so a batch that timed out is made smaller.
                batch = dict(itertools.islice(queue.items(), max(1, MAX_BATCH >> failures)))
            try:
                self._send([*batch])
                failures, self._errors[urgent], failed_alone = 0, "", set()
            except Unavailable as error:
                failures += 1
                if len(batch) == 1 and len(failed_alone) < 2:
                    failed_alone.update(batch)
                if failures >= _FAILURES_UNTIL_UNREADY:
                    # If Neutron fails on only one port, the node stays ready.
                    is_general = len(failed_alone) > 1 or not self._accepts_empty_report()
                    self._errors[urgent] = str(error) if is_general else ""
            with self._changed:
                for port_id, added in batch.items():
                    if queue.get(port_id) is added:
                        del queue[port_id]
                        if failures:  # Requeue it last, in case this port causes the failure.
                            queue[port_id] = added
            if failures:
                time.sleep(backoff.back_off(failures, 0.5, 5))
            else:
                self._reported([each.port for each in batch.values()], urgent, not queue)

    def _accepts_empty_report(self) -> bool:
        try:
            self._send([_NO_PORT])
        except Unavailable:
            return False
        return True
