"""Resolve metadata_proxy_user and metadata_proxy_group to numeric IDs."""

import grp
import os
import pwd

from metadata_proxy.config.files import ConfigError
from metadata_proxy.model.account import Account


def find(user: str, group: str) -> Account:
    """Each is a name or an ID. Empty means the current user, or the user's primary group."""
    name, uid, gid = None, os.geteuid(), os.getegid()
    try:
        if user:
            entry = pwd.getpwuid(int(user)) if user.isdecimal() else pwd.getpwnam(user)
            name, uid, gid = entry.pw_name, entry.pw_uid, entry.pw_gid
    except KeyError:
        if not user.isdecimal():
            raise ConfigError(f"metadata_proxy_user: there is no user {user}") from None
        uid = gid = int(user)  # Containers often run under an id that has no name.
    try:
        if group:
            gid = int(group) if group.isdecimal() else grp.getgrnam(group).gr_gid
    except KeyError:
        raise ConfigError(f"metadata_proxy_group: there is no group {group}") from None
    return Account(uid, gid, tuple(os.getgrouplist(name, gid)) if name else ())
