"""The dnsmasq and haproxy that a start would run now."""

import functools
import hashlib
import os
import shutil

from metadata_proxy.privileged import system


def _path(program: str) -> str:
    return shutil.which(program, path=system.search_path()) or ""


def digest(program: str) -> str:
    """Empty if it is not installed, or we may not read it."""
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
    """A deployer's script may hand the start to something else, and return before it happens."""
    return system.is_script(_path(program))
