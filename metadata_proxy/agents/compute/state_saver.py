"""Save guests.json on its own thread, so that a full or stalled disk blocks nothing else."""

import logging
import math
import threading
import time
from collections.abc import Callable

from metadata_proxy.monitoring import metrics

LOG = logging.getLogger(__name__)

_RETRY_SECONDS = 5
_STALLED_SECONDS = 10
_LAST_SAVE_SECONDS = 1


class StateSaver:
    """Merges requests and retries failures. `save` writes the newest state or raises OSError."""

    def __init__(self, save: Callable[[], None]) -> None:
        self._save = save
        self._changed = threading.Condition()
        self._wanted = self._failing = False
        self._saving_since = math.inf

    def request(self) -> None:
        with self._changed:
            self._wanted = True
            metrics.UNSAVED.set(1)
            self._changed.notify_all()
        if time.monotonic() > self._saving_since + _STALLED_SECONDS:
            self._failed("the disk does not answer")

    def run(self) -> None:
        while True:
            with self._changed:
                while not self._changed.wait_for(lambda: self._wanted, _RETRY_SECONDS):
                    self._wanted = self._failing
                self._wanted, self._saving_since = False, time.monotonic()
            try:
                self._save()
            except OSError as error:
                self._failed(str(error))
            else:
                if self._failing:
                    LOG.info("Saved guests.json again")
                self._failing = False
            with self._changed:
                metrics.UNSAVED.set(self._wanted or self._failing)
                self._saving_since = math.inf
                self._changed.notify_all()

    def finish(self) -> None:
        """Wait briefly for the last save, before the process exits."""
        with self._changed:
            self._changed.wait_for(
                lambda: not self._wanted and self._saving_since == math.inf, _LAST_SAVE_SECONDS
            )

    def _failed(self, reason: str) -> None:
        if not self._failing:
            LOG.error("Cannot save guests.json, so a restart will need a sync: %s", reason)
        self._failing = True
