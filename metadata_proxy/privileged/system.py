"""Run commands, enter network namespaces and set sysctls. Every failure is an OSError."""

import array
import contextlib
import fcntl
import json
import os
import re
import socket
import struct
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from metadata_proxy.runtime import kernel

NAMESPACES = Path("/run/netns")
COMMAND_SECONDS = 60

_CLONE_NEWNET = 0x40000000
_SIOCETHTOOL, _ETHTOOL_STXCSUM = 0x8946, 0x17
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]*")


def checked(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise OSError(f"{name!r} is not a name for a device or namespace")
    return name


def search_path() -> str:
    return f"{os.environ.get('PATH', '/usr/bin:/bin')}:/usr/local/sbin:/usr/sbin:/sbin"


def is_script(path: str) -> bool:
    try:
        with open(path, "rb") as file:
            return file.read(2) == b"#!"
    except OSError:
        return False


def _environment() -> dict[str, str]:
    private = "NOTIFY_", "WATCHDOG_", "CREDENTIALS_", "OS_DEFAULT__METADATA_PROXY_SHARED_SECRET"
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(private)}
    return inherited | {"PATH": search_path()}


def start(*argv: str) -> subprocess.Popen[str]:
    """Start a long-running command, with its standard error merged into `stdout`."""
    pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen(argv, env=_environment(), text=True, errors="replace", **pipes)


def run(
    *argv: str, text: str = "", environment: Mapping[str, str] | None = None, cwd: str | None = None
) -> str:
    """Run a command and return its output.

    The output goes to a file, since a daemon that the command starts would hold a pipe open. The
    file is in memory, so that commands still run when the disk is full or read-only.
    """
    with (
        open(kernel.memory_file("output"), "w+b") as output,
        open(kernel.memory_file("errors"), "w+b") as errors,
    ):
        try:
            status = subprocess.run(
                argv,
                input=text.encode(),
                stdout=output,
                stderr=errors,
                env={**_environment(), **(environment or {})},
                umask=0o022,
                cwd=cwd,
                timeout=COMMAND_SECONDS,
            ).returncode
        except subprocess.TimeoutExpired:
            raise OSError(f"{argv[0]} did not end within {COMMAND_SECONDS} s") from None
        except FileNotFoundError:
            raise OSError(f"{argv[0]} is not installed") from None
        except OSError as error:
            raise OSError(f"{argv[0]} cannot be run: {error.strerror}") from None
        stream = errors if status else output
        stream.seek(0)
        result = stream.read().decode(errors="replace")
    if status:
        raise OSError(
            f"`{' '.join(argv)[:120]}` failed: {' '.join(result.split())[:400] or status}"
        )
    return result


def complaint(error: OSError) -> str:
    """The message of an error from `run`, without the command line."""
    return str(error).rpartition("` failed: ")[2]


def ip(commands: Sequence[str]) -> None:
    if not all(map(str.isprintable, commands)):
        raise OSError("an argument of `ip` has a control character")
    if commands:
        run("ip", "-batch", "-", text="\n".join([*commands, ""]))


def ip_show(*what: str) -> list[dict[str, Any]]:
    return list(json.loads(run("ip", "-json", *what) or "[]"))


def has_device(name: str) -> bool:
    try:
        return bool(socket.if_nametoindex(name))
    except OSError:
        return False


@contextlib.contextmanager
def _file_name_in_errors() -> Iterator[None]:
    """Put an OSError's file name into its arguments, which are all that oslo.privsep passes on."""
    try:
        yield
    except OSError as error:
        if error.filename:
            error.args = error.errno, f"{error.strerror}: {error.filename}"
        raise


@contextlib.contextmanager
def inside(namespace: str | None) -> Iterator[None]:
    """Run this thread in a named network namespace or, given None, in a new unnamed one."""
    with open("/proc/thread-self/ns/net") as home:
        if namespace is None:
            kernel.checked(kernel.libc.unshare(_CLONE_NEWNET))
        else:
            with _file_name_in_errors(), open(NAMESPACES / checked(namespace)) as there:
                kernel.checked(kernel.libc.setns(there.fileno(), _CLONE_NEWNET))
        try:
            yield
        finally:
            if kernel.libc.setns(home.fileno(), _CLONE_NEWNET) < 0:
                os._exit(1)  # The thread's next job would run in a tenant's network.


def sysctl(settings: Mapping[str, int]) -> None:
    """Set sysctls, named by path below /proc/sys/net. IPv6 ones are skipped if IPv6 is off."""
    for name, value in settings.items():
        path = Path("/proc/sys/net", name)
        if path.exists() or not name.startswith("ipv6/"):
            with _file_name_in_errors():
                path.write_text(str(value))


def fill_checksums(device: str) -> None:
    """Turn off checksum offload: some DHCP clients and switches drop unfinished checksums."""
    request = array.array("I", [_ETHTOOL_STXCSUM, 0])
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as any_socket:
        pointer = struct.pack("16sP16x", device.encode(), request.buffer_info()[0])
        fcntl.ioctl(any_socket, _SIOCETHTOOL, pointer)
