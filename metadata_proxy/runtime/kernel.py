"""System calls made through libc, because portable Python builds, such as conda's, lack them."""

import ctypes
import errno
import os
import re

# These numbers are the same on every architecture that OpenStack runs on.
_PIDFD_SEND_SIGNAL, _PIDFD_OPEN = 424, 434
_MFD_CLOEXEC = 1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3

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


def return_large_blocks() -> None:
    """Have malloc give blocks of over half a MiB back to the kernel as soon as they are freed.

    Left alone, glibc raises that threshold to the largest block freed so far, and each thread's
    arena then keeps the memory of its largest replies.
    """
    if mallopt := getattr(libc, "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 2**19)
        mallopt(_M_TRIM_THRESHOLD, 2**20)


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
