"""Tell Neutron which ports are served, so that their guests may boot."""

import itertools
import threading
import time
import uuid
from collections.abc import Callable, Sequence

from metadata_proxy.runtime import backoff
from metadata_proxy.runtime.upstream_health import Unavailable

MAX_BATCH = 64
_FAILURES_UNTIL_UNREADY = 3
# A port ID for test reports: Neutron finds no such port, and changes nothing.
_NO_PORT = str(uuid.UUID(int=0))


class ReadyPortQueue:
    """Two queues, each with a thread, so new ports never wait behind those re-sent at a restart."""

    def __init__(self, send: Callable[[Sequence[str]], None]) -> None:
        self._send = send
        self._waiting: dict[bool, dict[str, object]] = {True: {}, False: {}}
        self._changed = threading.Condition()
        self._errors = {True: "", False: ""}

    def add(self, port_id: str, *, urgent: bool) -> None:
        with self._changed:
            self.withdraw(port_id)
            self._waiting[urgent][port_id] = time.monotonic()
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

    def _accepts_empty_report(self) -> bool:
        try:
            self._send([_NO_PORT])
        except Unavailable:
            return False
        return True
