"""One helper at a time: the last one may still be finishing its commands, or be frozen."""

import contextlib
import fcntl
import os
import time

import psutil

from metadata_proxy.privileged import CONTEXT

TITLE = "metadata-proxy: privileged helper"

_PATIENCE_SECONDS = 3


@CONTEXT.entrypoint
def take_over(path: str) -> list[int]:
    """Lock this file for the rest of our life. Returns the helpers that had to be killed."""
    lock = os.open(path, os.O_RDONLY | os.O_NOFOLLOW)
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return []
        time.sleep(0.01)
    killed = []
    for process in psutil.process_iter(["cmdline"]):
        if " ".join(process.info["cmdline"] or ()).strip() == TITLE and process.pid != os.getpid():
            with contextlib.suppress(psutil.Error):
                if os.path.realpath(path) in (each.path for each in process.open_files()):
                    _kill_with_its_commands(process)
                    killed.append(process.pid)
    fcntl.flock(lock, fcntl.LOCK_EX)
    return killed


def _kill_with_its_commands(helper: psutil.Process) -> None:
    """A daemon that has started is no longer its child."""
    helper.suspend()
    for process in *helper.children(), helper:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
