"""Check, without writing anything, that the agent can write to its configured folders and log."""

import os
from collections.abc import Iterator
from pathlib import Path

from metadata_proxy.config import scopes
from metadata_proxy.config.scopes import Scope
from metadata_proxy.config.settings import Settings
from metadata_proxy.ctl.checks import Finding
from metadata_proxy.monitoring.logs import writer

_DENIED = "this user may not write to"


def writable(settings: Settings) -> Iterator[Finding]:
    faults = {name: _fault(folder) for name, folder in _folders(settings).items()}
    if log := writer.file_path(settings.conf):
        faults[f"the log {log}"] = _log_fault(log.absolute())
    for name, fault in faults.items():
        if fault and fault.startswith(_DENIED) and not is_agents_user(settings):
            yield Finding(
                "folders", "note", f"{name}: {fault}; the agent's user needs write access"
            )
        elif fault:
            yield Finding("folders", "error", f"{name} cannot be written: {fault}")
    if not any(faults.values()):
        yield Finding("folders", "ok", f"can write {', '.join(faults)}")


def is_agents_user(settings: Settings) -> bool:
    """Guess whether this command runs as the agent's user. Only then is a denial an error."""
    nearest = _nearest_existing(settings.state_path)
    return os.access(nearest, os.W_OK) or nearest.stat().st_uid == os.geteuid()


def _folders(settings: Settings) -> dict[str, Path]:
    """The folders that the agent writes to, by option name. The agent creates missing ones."""
    conf, used = settings.conf, scopes.in_use(settings)
    found = {"state_path": settings.state_path}
    for folder in map(settings.private_folder, settings.worker_services):
        found |= {str(folder): folder} if os.path.lexists(folder) else {}
    if Scope.METADATA_WORKERS in used and conf.metadata_proxy_socket:
        socket = Path(conf.metadata_proxy_socket)
        # An existing socket may be systemd's, in a folder that the agent need not write to.
        found |= {} if os.path.exists(socket) else {"metadata_proxy_socket": socket.parent}
    if Scope.OVN in used and conf.metadata_proxy_socket:
        found["metadata_proxy_socket"] = Path(conf.metadata_proxy_socket).parent
    for name, scope in (
        ("dhcp_confs", Scope.NETWORK),
        ("dnsmasq_base_log_dir", Scope.DNSMASQ),
        ("external_pids", Scope.HAPROXY),
    ):
        found |= {name: Path(conf[name])} if scope in used and conf[name] else {}
    return {name: folder.absolute() for name, folder in found.items()}


def _nearest_existing(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if os.path.exists(each))


def _fault(folder: Path) -> str | None:
    nearest = _nearest_existing(folder)
    return _denial(nearest) if nearest.is_dir() else f"{nearest} is not a folder"


def _log_fault(log: Path) -> str | None:
    if os.path.isdir(log):
        return "it is a folder"
    if os.path.exists(log):
        return _denial(log)
    nearest = _nearest_existing(log.parent)
    if nearest != log.parent and os.access(nearest, os.X_OK):
        return f"there is no folder {log.parent}; create it"
    return _fault(nearest)


def _denial(path: Path) -> str | None:
    disk = os.statvfs(path)
    if not os.access(path, os.W_OK):
        is_read_only = disk.f_flag & os.ST_RDONLY
        return f"{path} is on a read-only file system" if is_read_only else f"{_DENIED} {path}"
    # Root may also use the file system's reserved blocks.
    blocks = disk.f_bavail if os.geteuid() else disk.f_bfree
    if (disk.f_blocks and not blocks) or (disk.f_files and not disk.f_ffree):
        return f"the disk of {path} is full"
    return None
