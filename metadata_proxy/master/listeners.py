"""The listening sockets and the per-service locks, which the master holds for its whole life."""

import contextlib
import errno
import fcntl
import logging
import os
import socket
from collections.abc import Iterable, Iterator
from pathlib import Path

from metadata_proxy.agents.worker_spec import AlreadyInUse, ListenAddress
from metadata_proxy.config.files import ConfigError
from metadata_proxy.http import unix

LOG = logging.getLogger(__name__)


def parse_health_bind(text: str) -> ListenAddress:
    if text.startswith(("unix:", "/")) and (path := text.removeprefix("unix:")):
        return ListenAddress(Path(path).absolute(), mode=0o666)
    host, _, port = text.rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 2**16):
        raise ConfigError(f"--health-bind {text}: expected HOST:PORT, [IPV6]:PORT or unix:PATH")
    return ListenAddress((host.strip("[]"), int(port)))


def lock_state_dir(folder: Path) -> int:
    """Make a service's private folder, and lock it against a second master."""
    try:
        folder.parent.mkdir(0o755, parents=True, exist_ok=True)
        folder.mkdir(0o700, exist_ok=True)
        folder.chmod(0o700)
        lock = os.open(folder / "master.lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    except OSError as error:
        raise ConfigError(
            f"cannot use {folder}: {error.strerror}; state_path and this folder must be "
            f"writable by user {os.geteuid()}"
        ) from None
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(lock)
        raise AlreadyInUse(f"another metadata-proxy is using {folder}; stop it first") from None
    return lock


class Listeners:
    """The listening sockets. A socket inherited from systemd is used if its address matches."""

    def __init__(self, inherited: Iterable[socket.socket]) -> None:
        self.sockets: dict[ListenAddress, socket.socket] = {}
        self._inherited = list(inherited)
        self._our_inodes: dict[Path, int] = {}
        self._inherited_inodes: dict[Path, int | None] = {}
        self._lost: dict[ListenAddress, str] = {}

    def open(self, addresses: Iterable[ListenAddress]) -> None:
        for address in addresses:
            try:
                self.sockets[address] = self._take_inherited(address) or self._bind(address)
            except OSError as error:
                raise (AlreadyInUse if error.errno == errno.EADDRINUSE else ConfigError)(
                    f"cannot listen on {address}: {error.strerror}; check state_path, "
                    "metadata_proxy_socket and health_bind"
                ) from None
        if self._inherited:
            raise ConfigError(
                f"systemd passed the socket {self._inherited[0].getsockname()}, which no option "
                "names; make the socket unit's ListenStream match metadata_proxy_socket"
            )

    def apply_mode_and_backlog(self, addresses: Iterable[ListenAddress]) -> None:
        for address in addresses:
            self.sockets[address].listen(address.backlog)
            if isinstance(address.where, Path) and address.where in self._our_inodes:
                with contextlib.suppress(FileNotFoundError):
                    address.where.chmod(address.mode)

    def repair(self, addresses: Iterable[ListenAddress]) -> set[ListenAddress]:
        """Rebind each unix socket whose file was removed or replaced; return their addresses."""
        repaired = set()
        for address in addresses:
            if not isinstance(path := address.where, Path):
                continue
            if self._is_in_place(path):
                self._lost.pop(address, None)
                self._restore_access(path, address.mode)
                continue
            try:
                old, self.sockets[address] = self.sockets[address], self._bind(address)
            except (OSError, ConfigError) as error:
                if address not in self._lost:
                    LOG.error("Lost the socket %s, and cannot take it back: %s", address, error)
                self._lost[address] = (
                    f"lost the socket {address}, and cannot make it again: {error}"
                )
            else:
                LOG.warning("The socket %s was removed or replaced; made it again", address)
                old.close()
                self._lost.pop(address, None)
                repaired.add(address)
        return repaired

    def why_lost(self, address: ListenAddress) -> str | None:
        """Why the last `repair` could not bind this address again, or None if it is in place."""
        return self._lost.get(address)

    def _is_in_place(self, path: Path) -> bool:
        inode = _inode(path)
        return inode is not None and inode == (self._inherited_inodes | self._our_inodes).get(path)

    def _restore_access(self, path: Path, mode: int) -> None:
        """Restore a mode that has lost write permission. Sockets from systemd are left alone."""
        if path not in self._our_inodes:
            return
        # If this fails and a client is shut out, the worker's socket check reports it.
        with contextlib.suppress(OSError), _opened(path) as name:
            found = os.stat(name)
            if found.st_ino == self._our_inodes[path] and mode & ~found.st_mode & 0o222:
                os.chmod(name, mode)
                LOG.warning("The mode of the socket %s was narrowed; set it again", path)

    def _still_ours(self, path: Path) -> bool:
        return _inode(path) == self._our_inodes[path]

    def close(self) -> None:
        """Remove only the files we made, and only if nobody has replaced them since."""
        for path in filter(self._still_ours, self._our_inodes):
            with contextlib.suppress(OSError):
                path.unlink()
        self._our_inodes.clear()
        for listener in self.sockets.values():
            listener.close()

    def _take_inherited(self, address: ListenAddress) -> socket.socket | None:
        for listener in self._inherited:
            name, where = listener.getsockname(), address.where
            if isinstance(where, Path):
                same = isinstance(name, str) and Path(name).resolve() == where.resolve()
            else:
                same = name[:2] == where
            if same:
                self._inherited.remove(listener)
                if isinstance(where, Path):
                    self._inherited_inodes[where] = _inode(where)
                return listener
        return None

    def _bind(self, address: ListenAddress) -> socket.socket:
        if not isinstance(path := address.where, Path):
            family = socket.AF_INET6 if ":" in path[0] else socket.AF_INET
            return socket.create_server(path, family=family, backlog=address.backlog)
        path.parent.mkdir(0o755, parents=True, exist_ok=True)
        listener = socket.socket(socket.AF_UNIX)
        if unix.has_listener(path):
            raise AlreadyInUse(
                f"another agent is listening on {path}; stop it first, or change the path"
            )
        with unix.short_name(path) as name:
            path.unlink(missing_ok=True)
            listener.bind(name)
        self._our_inodes[path] = path.stat().st_ino
        # Until `listen`, nobody can connect, whatever the umask.
        path.chmod(address.mode)
        listener.listen(address.backlog)
        return listener


def _inode(path: Path) -> int | None:
    try:
        return path.stat().st_ino
    except OSError:
        return None


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[str]:
    """Yield a path to this very file, which a symlink swapped in later cannot redirect."""
    descriptor = os.open(path, os.O_PATH | os.O_NOFOLLOW)
    try:
        yield f"/proc/self/fd/{descriptor}"
    finally:
        os.close(descriptor)
