"""Find a running stock agent (Neutron's own DHCP agent) that manages the same files as we would.

The stock agent holds no lock or socket to collide with, so it is recognised by its command line.
"""

import contextlib
import os
import re
from collections.abc import Sequence
from pathlib import Path

from oslo_config import cfg

from metadata_proxy.config import files
from metadata_proxy.config.files import ConfigError
from metadata_proxy.model.constants import STOCK_NAMES

NAME = STOCK_NAMES["dhcp"]

_DEFAULTS = {"state_path": "/var/lib/neutron", "dhcp_confs": "$state_path/dhcp"}
# Once it has started, the agent wraps its command line in `(...)`, or since it left eventlet in
# `: master process [...]`.
_TITLE = re.compile(rf"{NAME}(?: \(|: master process \[)(.*?)[)\]]?\s*")
_REFERENCE = re.compile(r"\$\{?(\w+)\}?")


def conflicting(state_path: Path, dhcp_confs: Path) -> list[int]:
    """Return the PIDs of stock agents in our network namespace that use either folder."""
    found = []
    for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
        process = Path("/proc", str(pid))
        with contextlib.suppress(OSError, ConfigError):  # The process may exit meanwhile.
            words = command(os.fsdecode((process / "cmdline").read_bytes()))
            if not words or pid == os.getpid() or not _shares_network(process):
                continue
            if _is_our_link(process, words[0]):
                continue
            theirs = _folders(process, words[1:])
            if any(map(_is_same, theirs, (state_path, dhcp_confs))):
                found.append(pid)
    return found


def command(cmdline: str) -> list[str]:
    """Return the stock agent's script and arguments, or [] if this is another program."""
    words = cmdline.rstrip("\0").split("\0")
    if title := _TITLE.fullmatch(" ".join(words)):
        words = title[1].split()
        # The title may be cut short, or follow a script of another name.
        start = next((n for n, word in enumerate(words) if word.startswith("--")), len(words))
        return [words[start - 1] if start else NAME, *words[start:]]
    if Path(words[0]).name.startswith(("python", "platform-python")):
        words = words[1:]
        while words and words[0].startswith("-"):
            words = words[1:]
    return words if words and Path(words[0]).name == NAME else []


def _shares_network(process: Path) -> bool:
    """Compare network namespaces by `net/dev`, which unlike `ns/net` any user may inspect."""
    return (process / "net/dev").stat().st_ino == Path("/proc/self/net/dev").stat().st_ino


def _is_our_link(process: Path, script: str) -> bool:
    return _as_seen_by(process, script).resolve().name == "metadata-proxy"


def _as_seen_by(process: Path, name: str | Path) -> Path:
    """Resolve a path as the process would, since a container has its own file system."""
    if os.access(process / "root", os.X_OK):
        return process / ("root" if os.path.isabs(name) else "cwd") / str(name).lstrip("/")
    if _root_mount(process) != _root_mount(Path("/proc/self")):
        raise PermissionError("it is another user's, and has another root")
    return Path("/", name)


def _root_mount(process: Path) -> list[list[str]]:
    mounts = map(str.split, (process / "mountinfo").read_text(errors="replace").splitlines())
    return [fields[2:4] for fields in mounts if fields[4] == "/"]


def _config_files(process: Path, arguments: Sequence[str]) -> list[Path]:
    named = _values(arguments, "--config-file", "--config-dir")
    flags = {flag for flag, _ in named}
    usual = [("--config-file", path) for path in cfg.find_config_files("neutron", NAME)]
    usual += [("--config-dir", path) for path in cfg.find_config_dirs("neutron", NAME)]
    paths = []
    for flag, name in [each for each in usual if each[0] not in flags] + named:
        path = _as_seen_by(process, name)
        paths += sorted(path.glob("*.conf")) if flag == "--config-dir" else [path]
    return paths


def _values(arguments: Sequence[str], *flags: str) -> list[tuple[str, str]]:
    found = []
    for word, following in zip(arguments, [*arguments[1:], ""], strict=False):
        flag, equals, value = word.partition("=")
        if flag in flags:
            found.append((flag, value if equals else following))
    return found


def _folders(process: Path, arguments: Sequence[str]) -> list[Path]:
    """Return the process's `state_path` and `dhcp_confs`."""
    values = dict(_DEFAULTS)
    for path in _config_files(process, arguments):
        with contextlib.suppress(ConfigError):  # Skip any file that we cannot read.
            [file] = files.read_only([path], _DEFAULTS)
            values |= {e.name: e.value.strip("\"'") for e in file.entries if e.section == "DEFAULT"}
    for _, value in _values(arguments, "--state_path"):
        values["state_path"] = value
    for name in _DEFAULTS:
        values[name] = _REFERENCE.sub(lambda match: values.get(match[1], ""), values[name])
    return [_as_seen_by(process, values[name]) for name in _DEFAULTS]


def _is_same(theirs: Path, ours: Path) -> bool:
    try:
        return theirs.samefile(ours)
    except OSError:
        return False
