"""System calls made through libc, because portable Python builds, such as conda's, lack them."""

import ctypes
import errno
import os
import re

# These numbers are the same on every architecture that OpenStack runs on.
_PIDFD_SEND_SIGNAL, _PIDFD_OPEN = 424, 434
_MFD_CLOEXEC = 1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8

# The first release with pidfd_open. The nftables features that host mode uses are older.
OLDEST_LINUX = (5, 3)

libc = ctypes.CDLL(None, use_errno=True)


def checked(result: int) -> int:
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return result


def memory_file(name: str) -> int:
    return checked(libc.memfd_create(name.encode(), _MFD_CLOEXEC))


def limit_malloc() -> None:
    """Keep glibc's malloc from holding on to freed memory. Forked children inherit the settings.

    Left alone, it gives each thread an arena, which threads that share the GIL do not need. It also
    keeps freed blocks as large as the largest so far, instead of returning those over half a MiB.
    """
    if mallopt := getattr(libc, "mallopt", None):
        mallopt(_M_ARENA_MAX, 1)
        mallopt(_M_MMAP_THRESHOLD, 2**19)
        mallopt(_M_TRIM_THRESHOLD, 2**20)


def trim_malloc() -> None:
    """Return the free pages in the middle of malloc's heap to the kernel."""
    if malloc_trim := getattr(libc, "malloc_trim", None):
        malloc_trim(0)


def open_process(pid: int) -> int:
    """Open a pidfd, which refers to this process even after its pid is reused."""
    return checked(libc.syscall(*map(ctypes.c_long, (_PIDFD_OPEN, pid, 0))))


def unsupported() -> str | None:
    """Why this kernel cannot run the DHCP service, or None if it can."""
    release, oldest = os.uname().release, "{}.{}".format(*OLDEST_LINUX)
    if tuple(map(int, re.findall(r"\d+", release)[:2])) < OLDEST_LINUX:
        return f"Linux {release} is too old; the DHCP service needs {oldest} or later"
    try:
        os.close(open_process(os.getpid()))
    except OSError as error:
        if error.errno in (errno.ENOSYS, errno.EPERM):
            return f"pidfd_open is refused ({error.strerror}); allow it in the seccomp profile"
    return None


def signal_process(pidfd: int, number: int) -> None:
    checked(libc.syscall(*map(ctypes.c_long, (_PIDFD_SEND_SIGNAL, pidfd, number, 0, 0))))
