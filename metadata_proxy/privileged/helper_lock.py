"""A lock that allows one helper at a time. The previous one may still be busy, or frozen."""

import contextlib
import fcntl
import os
import time

import psutil

from metadata_proxy.privileged import CONTEXT

TITLE = "metadata-proxy: privileged helper"

_WAIT_SECONDS = 3

_path = ""
_held: list[int] = []


@CONTEXT.entrypoint
def set_path(path: str) -> None:
    """Name the lock's file. This is apart from `take_over`, which an untrusted worker may call."""
    global _path
    _path = path


def release() -> None:
    while _held:
        os.close(_held.pop())


@CONTEXT.entrypoint
def take_over() -> list[int]:
    """Lock the file. Returns the pids of helpers that had to be killed."""
    release()
    _held.append(lock := os.open(_path, os.O_RDONLY | os.O_NOFOLLOW))
    deadline = time.monotonic() + _WAIT_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return []
        time.sleep(0.01)
    killed = []
    for process in psutil.process_iter(["cmdline"]):
        if " ".join(process.info["cmdline"] or ()).strip() == TITLE and process.pid != os.getpid():
            with contextlib.suppress(psutil.Error):
                if os.path.realpath(_path) in (each.path for each in process.open_files()):
                    _kill_with_its_commands(process)
                    killed.append(process.pid)
    fcntl.flock(lock, fcntl.LOCK_EX)
    return killed


def _kill_with_its_commands(helper: psutil.Process) -> None:
    """Kill a helper and its children. dnsmasq and haproxy have daemonised, so they survive."""
    helper.suspend()
    for process in *helper.children(), helper:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
