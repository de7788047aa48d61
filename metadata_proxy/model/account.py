"""The Unix user and groups that a process runs as."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Account:
    uid: int
    gid: int
    groups: tuple[int, ...]
