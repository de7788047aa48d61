"""The restarts that an operator has asked for, and how each went."""

import threading
from collections.abc import Iterable


class RestartRequests:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._asked: set[str] = set()
        self._begun: set[str] = set()
        self._errors: dict[str, str] = {}

    def ask(self, network_ids: Iterable[str]) -> None:
        with self._lock:
            self._asked.update(network_ids)

    def begin(self, network_id: str) -> bool:
        """Mark a requested restart as begun, and return whether there was a new request."""
        with self._lock:
            if is_asked := network_id in self._asked:
                self._asked.remove(network_id)
                self._begun.add(network_id)
            return is_asked

    def has_begun(self, network_id: str) -> bool:
        return network_id in self._begun

    def end(self, network_id: str, error: str) -> None:
        with self._lock:
            self._begun.discard(network_id)
            self._errors[network_id] = error

    def forget(self, network_id: str) -> None:
        with self._lock:
            self._errors.pop(network_id, None)

    def rows(self) -> list[dict[str, object]]:
        with self._lock:
            found = {
                key: ("failed" if error else "restarted", error)
                for key, error in self._errors.items()
            }
            found |= dict.fromkeys(self._asked | self._begun, ("pending", ""))
        return [
            {"id": key, "state": state, "error": error}
            for key, (state, error) in sorted(found.items())
        ]
