"""Read `dnsmasq_config_file` and the files that it includes, in dnsmasq's own order."""

import hashlib
import os
import re
import stat
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

# A hash starts a comment only at the start of a word, and outside quotes.
_BEFORE_COMMENT = re.compile(r'(?:"(?:\\.|[^"\\])*"|(?<=\S)#|[^#])*')


@dataclass
class DnsmasqConfig:
    """A dnsmasq config as `lines`, with comments removed and includes expanded.

    `unread` describes each file that is missing or unreadable, and `is_private` says that we lack
    permission for one. `changed_at` is the time.time() of the latest change. For the operator,
    `places` says where each line is, and `errors` why each file is unread.
    """

    lines: list[str] = field(default_factory=list)
    unread: list[str] = field(default_factory=list)
    is_private: bool = False
    changed_at: float = 0
    places: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(f"{line}\n" for line in self.lines)

    @property
    def digest(self) -> str:
        return hashlib.sha256(repr((self.lines, self.unread)).encode()).hexdigest()

    def options(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for name, value in map(split, self.lines):
            found.setdefault(name, []).append(value)
        return found


def read(path: str) -> DnsmasqConfig:
    config = DnsmasqConfig()
    if path:
        _include(config, path, set())
    return config


def split(line: str) -> tuple[str, str]:
    name, _, value = line.partition("=")
    return name.strip(), value.strip().replace('"', "")


def _include(config: DnsmasqConfig, path: str, seen: set[tuple[int, int]]) -> None:
    description = path
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode) or (status.st_dev, status.st_ino) in seen:
            return
        seen.add((status.st_dev, status.st_ino))
        # Use ctime, because a file that is moved into place keeps its old mtime.
        config.changed_at = max(config.changed_at, status.st_ctime)
        description = f"{path} {status.st_size} {status.st_mtime_ns}"
        with open(path, encoding="utf-8", errors="surrogateescape") as file:
            lines = list(map(_without_comment, file))
    except OSError as error:
        _record_unread(config, description, error)
        return
    for number, line in enumerate(lines, 1):
        match split(line):
            case "conf-file" | "conf-dir", value if "\0" in value:
                pass  # No path can have that.
            case "conf-file", value:
                _include(config, value, seen)
            case "conf-dir", value:
                for each in _listed(config, *map(str.strip, value.split(","))):
                    _include(config, each, seen)
            case _ if line:
                config.lines.append(line)
                config.places.append(f"{path}, line {number}")


def _without_comment(line: str) -> str:
    match = _BEFORE_COMMENT.match(line)
    return match[0].strip() if match else ""


def _record_unread(config: DnsmasqConfig, description: str, error: OSError) -> None:
    config.unread.append(description)
    config.errors.append(f"{error.filename}: {error.strerror}")
    config.is_private |= isinstance(error, PermissionError)


def _listed(config: DnsmasqConfig, folder: str, *suffixes: str) -> Iterator[str]:
    try:
        names = sorted(os.listdir(folder))
        # Only the folder's ctime shows that a file has been removed.
        config.changed_at = max(config.changed_at, os.stat(folder).st_ctime)
    except OSError as error:
        _record_unread(config, folder, error)
        return
    yield from (os.path.join(folder, name) for name in names if _is_included(name, suffixes))


def _is_included(name: str, suffixes: Sequence[str]) -> bool:
    """Apply conf-dir's filter: `*.x` requires that suffix, and a plain `.x` excludes it."""
    if name.startswith(".") or name.endswith("~") or name[0] == name[-1] == "#":
        return False
    required = tuple(each[1:] for each in suffixes if each.startswith("*") and each[1:])
    left_out = tuple(each for each in suffixes if each and not each.startswith("*"))
    return name.endswith(required or "") and not name.endswith(left_out)
