"""Checks that haproxy's user may connect to the metadata socket."""

import os
import stat
from pathlib import Path

from metadata_proxy.model.account import Account

_WRITE, _SEARCH = 2, 1


def haproxy_account(configured: Account | None, *, group_named: bool) -> Account:
    """The account that haproxy runs as.

    The L3 and DHCP agents start haproxy under their own user and group, unless others are named.
    """
    if configured is None:
        return Account(os.geteuid(), os.getegid(), tuple(os.getgroups()))
    groups = configured.groups if group_named else (*configured.groups, os.getegid())
    return Account(configured.uid, configured.gid, groups)


def permits(found: os.stat_result, account: Account, bit: int) -> bool:
    """Whether the mode grants `bit` to the account, as its owner, else group, else others."""
    in_group = found.st_gid in (account.gid, *account.groups)
    shift = 6 if found.st_uid == account.uid else 3 if in_group else 0
    return account.uid == 0 or bool(found.st_mode >> shift & bit)


def problem(path: Path, account: Account) -> str | None:
    for each, bit in [*((folder, _SEARCH) for folder in reversed(path.parents)), (path, _WRITE)]:
        try:
            found = each.stat()
        except OSError as error:
            return f"cannot find {path}: {error.strerror}"
        if not permits(found, account, bit) and not _has_acl(each):
            advice = "metadata_proxy_socket_mode, " * (each is path)
            return (
                f"haproxy, as user {account.uid}, cannot use the socket {path}: {each} has mode "
                f"{stat.S_IMODE(found.st_mode):04o} and owner {found.st_uid}:{found.st_gid}; "
                f"check that, {advice}metadata_proxy_user and metadata_proxy_group"
            )
    return None


def _has_acl(path: Path) -> bool:
    """An access control list may admit a user whom the mode does not."""
    try:
        return bool(os.getxattr(path, "system.posix_acl_access"))
    except OSError:
        return False
