"""Drops a child's privileges and ties its life to the master's. Call before starting threads."""

import ctypes
import os
import signal
from pathlib import Path

from metadata_proxy.model.account import Account
from metadata_proxy.runtime.kernel import checked, libc

_PR_SET_PDEATHSIG = 1
_PR_CAPBSET_DROP = 24
_PR_SET_NO_NEW_PRIVS = 38
_CAP_DAC_OVERRIDE = 1
_CAPABILITY_VERSION_3 = 0x20080522


def _prctl(option: int, value: int) -> None:
    checked(libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))))


def drop(account: Account | None, *, opens_all_files: bool = False) -> None:
    """Lose every capability for good. Root also becomes `account`, if there is one.

    With `opens_all_files`, a process that stays root keeps CAP_DAC_OVERRIDE if it has that.
    """
    if os.geteuid() == 0:
        try:
            for capability in range(int(Path("/proc/sys/kernel/cap_last_cap").read_text()) + 1):
                _prctl(_PR_CAPBSET_DROP, capability)
        except (PermissionError, FileNotFoundError):
            pass  # A sandbox forbids it; no_new_privs keeps an exec from regaining them anyway.
        if account:
            os.setgroups(account.groups)
            os.setgid(account.gid)
            os.setuid(account.uid)
    header = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3, 0)
    sets = (ctypes.c_uint32 * 6)()  # Effective, permitted and inheritable, twice 32 bits each.
    checked(libc.capget(header, sets))
    kept = sets[1] & 1 << _CAP_DAC_OVERRIDE if opens_all_files else 0
    checked(libc.capset(header, (ctypes.c_uint32 * 6)(kept, kept)))
    _prctl(_PR_SET_NO_NEW_PRIVS, 1)


def die_with(master: int) -> None:
    """Have the kernel kill this process, even if frozen, when the master exits.

    A change of user cancels the request, so call this again afterwards.
    """
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != master:
        os._exit(1)
