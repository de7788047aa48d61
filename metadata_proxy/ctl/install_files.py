"""`metadata-proxy-ctl install-files`: put the wheel's units and other files in place."""

import os
import re
import stat
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from metadata_proxy.ctl.outcome import Failure, Outcome, table

# The installation that the shipped units and the filter name.
_USUAL_PREFIX = "/opt/metadata-proxy"
_SHARE = Path("usr/share/metadata-proxy")
_BACKUPS = Path("var/backups/metadata-proxy")
_LOGROTATE = Path("etc/logrotate.d/metadata-proxy")
_LINK = Path("usr/local/bin/metadata-proxy-ctl")
_LOG = Path("/var/log/neutron/metadata-proxy.log")


@dataclass(frozen=True)
class Placement:
    path: Path
    result: str
    note: str = ""


def destinations(shipped: Path) -> list[Path]:
    """Where a file of the wheel's share folder goes, relative to the root."""
    if shipped.suffix in (".service", ".socket"):
        return [Path("etc/systemd/system", shipped.name)]
    if shipped.suffix == ".preset":
        return [Path("etc/systemd/system-preset", shipped.name)]
    if shipped.suffix == ".filters":
        return [Path("etc/neutron/rootwrap.d", shipped.name)]
    if shipped.parent.name == "logrotate":
        return [_SHARE / shipped, _LOGROTATE]
    return [_SHARE / shipped]


def rotates_our_log(rules: str) -> bool:
    """Whether a logrotate file names our log. logrotate refuses a second rule for one file."""
    paths = re.findall(r'(?:^|[\s"])(/[^\s"{]+)', re.sub(r"(?m)^\s*#.*", "", rules))
    return any(map(_LOG.match, paths))


def _other_logrotate_rule(root: Path) -> Path | None:
    for path in sorted((root / _LOGROTATE.parent).glob("*")):
        is_other = path != root / _LOGROTATE and path.is_file()
        if is_other and rotates_our_log(path.read_text(errors="replace")):
            return path
    return None


def _refuse_unfit(prefix: Path) -> None:
    if not re.fullmatch(r"[\w./-]+", str(prefix), re.ASCII):
        raise Failure(
            f"a unit cannot name {prefix}; install into a path of only letters, digits and . _ -"
        )
    # After `pip install --editable`, our own code is outside the environment.
    trees = prefix, Path(__file__).parents[1]
    parents = {parent for tree in trees for parent in (*tree.parents, *tree.resolve().parents)}
    files = (path for tree in trees for path in (tree, *tree.rglob("*")) if path.exists())
    for path in *sorted(parents), *files:
        status = path.stat()
        # A sticky folder, such as /tmp, lets nobody replace what root has put there.
        is_sticky = path in parents and status.st_mode & stat.S_ISVTX
        if status.st_uid != 0 or (status.st_mode & 0o022 and not is_sticky):
            raise Failure(
                f"a user other than root can change {path}, and the units and the rootwrap filter "
                "would run this installation as root; install as root, with umask 022"
            )


def _back_up(root: Path, path: Path) -> Path:
    """Copy a file that is about to be replaced. Earlier copies are kept too."""
    first = root / _BACKUPS / path.relative_to(root)
    first.parent.mkdir(parents=True, exist_ok=True)
    number = 1
    while (backup := first.with_name(f"{first.name}.{number}")).exists():
        number += 1
    backup.write_bytes(path.read_bytes())
    return backup


def _place(root: Path, path: Path, content: bytes) -> Placement:
    if path.is_symlink():
        return Placement(path, "skipped", f"it is a link to {path.readlink()}")
    if not path.exists():
        placement = Placement(path, "written")
    elif path.read_bytes() == content:
        return Placement(path, "unchanged")
    else:
        placement = Placement(path, "replaced", f"the old file is {_back_up(root, path)}")
    path.parent.mkdir(parents=True, exist_ok=True)
    # rootwrap and systemd may read the folder meanwhile, and both ignore names with a leading dot.
    unfinished = path.with_name(f".{path.name}.new")
    unfinished.write_bytes(content)
    unfinished.replace(path)
    return placement


def _link(path: Path, target: Path) -> Placement:
    if path.is_symlink() and path.readlink() == target:
        return Placement(path, "unchanged")
    if path.exists() and not path.is_symlink():
        return Placement(path, "skipped", "it is not a link")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    path.symlink_to(target)
    return Placement(path, "written")


def _place_all(prefix: Path, share: Path, root: Path) -> list[Placement]:
    placements = []
    for source in sorted(filter(Path.is_file, share.rglob("*"))):
        content = source.read_bytes().replace(_USUAL_PREFIX.encode(), bytes(prefix))
        for destination in destinations(source.relative_to(share)):
            if destination == _LOGROTATE and (other := _other_logrotate_rule(root)):
                placements.append(
                    Placement(root / destination, "skipped", f"{other} covers our log")
                )
            else:
                placements.append(_place(root, root / destination, content))
    placements.append(_link(root / _LINK, prefix / "bin" / _LINK.name))
    return sorted(placements, key=lambda each: each.path)


def run(root: Path) -> Outcome:
    prefix = Path(sys.prefix)
    share = prefix / "share/metadata-proxy"
    if not share.is_dir():
        raise Failure(
            f"{share} does not exist. The Debian package needs no install-files; otherwise, "
            "install metadata-proxy into a virtual environment"
        )
    _refuse_unfit(prefix)
    # The agent's user must be able to read the filter's folder and follow the link.
    os.umask(0o022)
    try:
        placements = _place_all(prefix, share, root)
        if root == Path("/") and Path("/run/systemd/system").is_dir():
            subprocess.run(["systemctl", "daemon-reload"], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        advice = "; run this as root" if isinstance(error, PermissionError) else ""
        raise Failure(f"{error}{advice}") from None
    files = [{"path": str(p.path), "result": p.result, "note": p.note} for p in placements]
    return Outcome(True, {"files": files}, table([(p.result, p.path, p.note) for p in placements]))
