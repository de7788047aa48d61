"""However many reporters are started for a service, the one that holds this lock reports."""

import fcntl
import os
from pathlib import Path


class ReporterLock:
    """Each method may raise OSError."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._held: int | None = None

    def hold(self) -> bool:
        """Take the lock if it is free. Returns whether it is ours, as a successor may seize it."""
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
