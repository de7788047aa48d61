"""Identify the installed dnsmasq and haproxy executables."""

import functools
import hashlib
import os
import shutil

from metadata_proxy.privileged import system


def _path(program: str) -> str:
    return shutil.which(program, path=system.search_path()) or ""


def digest(program: str) -> str:
    """Return the executable's SHA-256, or "" if it is missing or unreadable."""
    try:
        status = os.stat(path := _path(program))
        return _digest(path, status.st_ino, status.st_ctime_ns)
    except OSError:
        return ""


@functools.lru_cache(maxsize=8)
def _digest(path: str, inode: int, changed_at: int) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def is_wrapper(program: str) -> bool:
    """Return whether the program is a script, which may exit before the daemon has started."""
    return system.is_script(_path(program))
