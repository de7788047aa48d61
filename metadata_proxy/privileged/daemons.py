"""Start, find, signal and probe the dnsmasq and haproxy processes of a DHCP namespace.

A process belongs to this agent only if its arguments include its `cmdline_marker`, a path that
names its network.
"""

import contextlib
import filecmp
import os
import shutil
import signal
import socket
import time
from collections.abc import Sequence
from pathlib import Path

from metadata_proxy.privileged import CONTEXT, system
from metadata_proxy.privileged.system import checked, inside
from metadata_proxy.runtime import kernel

_PROGRAMS = ("dnsmasq", "haproxy")
_EXEC_SECONDS = 1
# A daemon forks twice, and each fork can hide it from one listing of /proc.
_LISTINGS = 3


def _program(name: str) -> str:
    if name not in _PROGRAMS:
        raise OSError(f"{name!r} is neither dnsmasq nor haproxy")
    return name


def _arguments(pid: int | str) -> list[str]:
    """The process's command line. It is empty during an execve, so this waits for that to end."""
    deadline = time.monotonic() + _EXEC_SECONDS
    while True:
        try:
            with open(f"/proc/{pid}/cmdline", "rb") as file:
                text = file.read()
        except (FileNotFoundError, ProcessLookupError):
            return []
        if text or not _has_executable(pid) or time.monotonic() > deadline:
            return os.fsdecode(text).split("\0")[:-1]
        time.sleep(0.001)


def _has_executable(pid: int | str) -> bool:
    """Kernel threads and zombies have none, and their command lines stay empty."""
    try:
        return bool(os.readlink(f"/proc/{pid}/exe"))
    except OSError:
        return False


def _is_ours(words: Sequence[str], program: str, cmdline_marker: str) -> bool:
    """Whether a command line is the daemon's, or that of a wrapper that is starting it."""
    return cmdline_marker in words and any(Path(word).name == program for word in words[:5])


@CONTEXT.entrypoint
def start(namespace: str, program: str, arguments: Sequence[str], tag: str) -> None:
    """Start a daemon. Returns when its command exits, which may be before the daemon is running."""
    command = ("ip", "netns", "exec", checked(namespace), _program(program), *arguments)
    try:
        system.run("setsid", "--wait", *command, environment={"PROCESS_TAG": f"{program}-{tag}"})
    except OSError as error:
        raise OSError(f"{program} cannot start: {system.complaint(error)}") from None


@CONTEXT.entrypoint
def test_dnsmasq(arguments: Sequence[str]) -> None:
    """Run `dnsmasq --test` as root, for a config file that only root can read."""
    system.run("dnsmasq", "--test", *arguments)


@CONTEXT.entrypoint
def started_at(pid: int) -> float:
    """When the process started, as a time.time(), rounded up to the kernel's next tick."""
    ticks = int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[19])
    booted_at = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
    return booted_at + (ticks + 1) / os.sysconf("SC_CLK_TCK")


@CONTEXT.entrypoint
def is_superseded(pid: int, program: str) -> bool:
    """Whether the process's executable has been replaced, or a restart would run another one."""
    running = f"/proc/{pid}/exe"
    installed = shutil.which(_program(program), path=system.search_path())
    try:
        if os.readlink(running).endswith(" (deleted)"):
            return True
        if not installed or system.is_script(installed):
            return False
        # In another container, the same program is another file.
        return not (os.path.samefile(running, installed) or filecmp.cmp(running, installed, False))
    except OSError:
        return False


@CONTEXT.entrypoint
def inspect(pid: int, namespace: str, program: str, cmdline_marker: str) -> list[str] | None:
    """The process's arguments if it is this agent's daemon in this namespace, or else None."""
    words = _arguments(pid)
    if not words or Path(words[0]).name != program or cmdline_marker not in words:
        return None
    try:
        there = os.path.samefile(f"/proc/{pid}/ns/net", system.NAMESPACES / checked(namespace))
    except (FileNotFoundError, ProcessLookupError):
        return None
    return words[1:] if there else None


@CONTEXT.entrypoint
def search(program: str, cmdline_marker: str) -> list[int]:
    """The pids of the processes with this marker, regardless of the pid file.

    Callers take an empty result as proof that none runs. A listed process may fork and exit before
    we read its command line, so we also read those of the processes that have appeared since.
    """
    program, seen = _program(program), set[str]()
    for _ in range(_LISTINGS):
        pids = [pid for pid in os.listdir("/proc") if pid.isdecimal() and pid not in seen]
        found = [int(pid) for pid in pids if _is_ours(_arguments(pid), program, cmdline_marker)]
        if found or not pids:
            return found
        seen.update(pids)
    return []


@CONTEXT.entrypoint
def orphans(namespace: str, cmdline_markers: Sequence[str]) -> list[tuple[int, str, str]]:
    """The namespace's daemons with none of these markers, each as (pid, program, marker)."""
    found = []
    for pid in map(int, system.run("ip", "netns", "pids", checked(namespace)).split()):
        words = _arguments(pid)
        if (
            words
            and (program := Path(words[0]).name) in _PROGRAMS
            and not {*cmdline_markers} & {*words}
        ):
            found.append((pid, program, max(words, key=len)))
    return found


@CONTEXT.entrypoint
def send(pid: int, program: str, cmdline_marker: str, number: int, kill_scripts: str) -> None:
    """Signal a daemon, through the deployer's kill script if there is one (for containers)."""
    with contextlib.suppress(ProcessLookupError), contextlib.ExitStack() as stack:
        stack.callback(os.close, pidfd := kernel.open_process(pid))
        if not _is_ours(_arguments(pid), _program(program), cmdline_marker):
            return
        script = Path(kill_scripts, f"{program}-kill")
        if kill_scripts and script.is_file():
            system.run(str(script), "HUP" if number == signal.SIGHUP else str(number), str(pid))
        else:
            kernel.signal_process(pidfd, number)


@CONTEXT.entrypoint
def exchange(
    namespace: str, address: str, port: int, from_port: int, datagram: bytes, seconds: float
) -> bytes | None:
    """Send a UDP datagram from inside the namespace. Returns the reply, or None on a timeout.

    Raises ConnectionRefusedError if nothing listens.
    """
    with inside(namespace):
        family, *_, target = socket.getaddrinfo(address, port, flags=socket.AI_NUMERICHOST)[0]
        client = socket.socket(family, socket.SOCK_DGRAM)
    with client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        client.bind(("", from_port))
        client.connect(target)
        client.send(datagram)
        client.settimeout(seconds)
        try:
            return client.recv(4096)
        except (TimeoutError, BlockingIOError):
            return None


@CONTEXT.entrypoint
def answers_http(namespace: str, address: str, port: int, path: str, seconds: float) -> bool:
    """Whether a GET gets a reply. Connecting is not enough: that works with a frozen process."""
    with inside(namespace), socket.socket() as client, contextlib.suppress(OSError):
        client.settimeout(seconds)
        client.connect((address, port))
        client.sendall(f"GET {path} HTTP/1.0\r\n\r\n".encode())
        return bool(client.recv(4096))
    return False
