"""The locks that let one DHCP worker, and one helper, change the node at a time."""

import fcntl
import io
import os
from pathlib import Path

from metadata_proxy.privileged import helper
from metadata_proxy.runtime import disk


class WorkerLocks:
    """Two lock files in the service's folder, which also exclude an earlier master's processes.

    Create this with the master's privileges, and keep it for the life of the process.
    """

    def __init__(self, folder: Path) -> None:
        self.file = io.FileIO(disk.open_lock(folder / "worker.lock"))
        self.helpers_path = folder / "helper.lock"
        os.close(disk.open_lock(self.helpers_path))

    def wait_for_worker(self) -> None:
        fcntl.flock(self.file, fcntl.LOCK_EX)

    def acquire(self) -> None:
        """Wait for the previous worker, and then for its helper, which is killed if it is stuck."""
        self.wait_for_worker()
        helper.take_over()

    def release(self) -> None:
        """Release the worker's lock. The helper releases its own."""
        fcntl.flock(self.file, fcntl.LOCK_UN)
