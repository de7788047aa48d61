"""Files that a reader sees whole or not at all."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from metadata_proxy.runtime import kernel


def read(path: Path) -> str:
    """Empty if the file does not exist."""
    try:
        return path.read_text(encoding="utf-8", errors="replace")
    except FileNotFoundError:
        return ""


def is_missing(path: str) -> bool:
    """Return whether a path is known not to exist. One that we may not inspect may well exist."""
    try:
        os.stat(path)
    except OSError as error:
        return not isinstance(error, PermissionError)
    return False


def write(path: Path, text: str, *, mode: int = 0o644, durable: bool = False) -> None:
    draft = path.with_name(f".{path.name}.new")
    draft.unlink(missing_ok=True)
    with open(draft, "x", encoding="utf-8") as file:
        os.fchmod(file.fileno(), mode)
        file.write(text)
        if durable:
            file.flush()
            os.fsync(file.fileno())
    draft.replace(path)


def update(path: Path, text: str, *, mode: int) -> None:
    """Write durably, unless the file already holds this text."""
    data = text.encode()
    with contextlib.suppress(OSError):
        if path.lstat().st_size == len(data) and path.read_bytes() == data:
            return
    write(path, text, mode=mode, durable=True)


def open_lock(path: Path) -> int:
    """A descriptor for flock. If the file exists, a read-only or frozen disk is no obstacle."""
    try:
        return os.open(path, os.O_RDONLY | os.O_NOFOLLOW)
    except FileNotFoundError:
        return os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_CREAT, 0o600)


def make_folder(path: Path) -> None:
    """Open to all, whatever the umask: dnsmasq rereads its files as nobody."""
    if not path.is_dir():
        make_folder(path.parent)
        with contextlib.suppress(FileExistsError):
            path.mkdir()
        path.chmod(0o755)


def write_problem(folder: Path) -> str:
    """Why nothing can be written there, as when the disk is full or read-only. Else empty."""
    try:
        make_folder(folder)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(b"\n")
    except OSError as error:
        return f"cannot write in {folder}: {error.strerror}"
    return ""


@contextlib.contextmanager
def in_memory(text: str) -> Iterator[str]:
    """The path of a file that needs no disk. Root can open it until the block ends."""
    with open(kernel.memory_file("file"), "wb") as file:
        file.write(text.encode(errors="surrogateescape"))
        file.flush()
        yield f"/proc/{os.getpid()}/fd/{file.fileno()}"
