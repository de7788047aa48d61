"""A worker's long-lived threads. If one ends, the worker is replaced."""

import threading
from collections.abc import Callable


class ThreadGroup:
    def __init__(self) -> None:
        self._threads: list[threading.Thread] = []

    def start(self, name: str, work: Callable[[], object]) -> None:
        thread = threading.Thread(target=work, name=name, daemon=True)
        thread.start()
        self._threads.append(thread)

    def liveness_error(self) -> str | None:
        return next((f"its {t.name} thread ended" for t in self._threads if not t.is_alive()), None)
