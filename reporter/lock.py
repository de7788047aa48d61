"""The lock that lets only one reporter send a service's heartbeats."""

import fcntl
import os
from pathlib import Path


class ReporterLock:
    """An flock on a file in the service's folder. Each method may raise OSError."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._held: int | None = None

    def hold(self) -> bool:
        """Take the lock if it is free. Returns False if another reporter holds or seized it."""
        if self._held is not None and not self._is_current(self._held):
            os.close(self._held)
            self._held = None
        if self._held is None:
            opened = os.open(self._path, os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW, 0o644)
            try:
                fcntl.flock(opened, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                os.close(opened)
                return False
            self._held = opened
        return True

    def seize(self) -> bool:
        """Lock a new file in place of the one that a frozen process holds."""
        self._path.unlink(missing_ok=True)
        return self.hold()

    def _is_current(self, descriptor: int) -> bool:
        return os.fstat(descriptor).st_nlink > 0
