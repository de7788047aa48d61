"""File helpers. Writes are atomic: a reader sees the old file or the whole new one."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from metadata_proxy.runtime import kernel


def read(path: Path) -> str:
    """The file's text, or an empty string if it does not exist."""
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
    """Open a file for flock. If the file exists, this works on a read-only or frozen disk too."""
    try:
        return os.open(path, os.O_RDONLY | os.O_NOFOLLOW)
    except FileNotFoundError:
        return os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_CREAT, 0o600)


def make_folder(path: Path) -> None:
    """Make a folder with mode 0755, whatever the umask: dnsmasq rereads its files as nobody."""
    if not path.is_dir():
        make_folder(path.parent)
        with contextlib.suppress(FileExistsError):
            path.mkdir()
        path.chmod(0o755)


def write_problem(folder: Path) -> str:
    """Why the folder cannot be written, as when the disk is full; an empty string if it can."""
    try:
        make_folder(folder)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(b"\n")
    except OSError as error:
        return f"cannot write in {folder}: {error.strerror}"
    return ""


@contextlib.contextmanager
def in_memory(text: str) -> Iterator[str]:
    """Yield the path of an in-memory file with this text. Root can open it until the block ends."""
    with open(kernel.memory_file("file"), "wb") as file:
        file.write(text.encode(errors="surrogateescape"))
        file.flush()
        yield f"/proc/{os.getpid()}/fd/{file.fileno()}"
