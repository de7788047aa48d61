"""Run a module as the root of new user, network, PID and mount namespaces.

The network namespace has no link to the machine's, and /run is an empty tmpfs. The module is
process 1, so when it ends the kernel kills every other process inside, and their devices, rules
and files vanish with them.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from metadata_proxy.demo.steps import STEP_SECONDS, StepFailed
from metadata_proxy.privileged import system
from metadata_proxy.runtime import kernel

# `ip netns` must write there. The tmpfs also hides the sockets of the machine's own services.
FOLDER = Path("/run")

_ENTER = (
    *("unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"),
    *("sh", "-c", f'mount -n -t tmpfs -o mode=755 demo {FOLDER} && exec "$@"', "sh"),
)
_PACKAGES = {"unshare": "util-linux", "mount": "mount", "ip": "iproute2", "nft": "nftables"}
_DEVICES = "ip netns add probe && ip link add type veth && ip link add type bridge"
_RULES = """
table netdev probe {
    set macs { type ether_addr; flags dynamic, timeout; timeout 1s; }
    chain probe {
        type filter hook ingress device lo priority 0;
        update @macs { ether saddr limit rate over 1/second } counter drop
    }
}
"""
# Commands that must work inside, by what their failure means. None runs the agent's code, so a
# fault of the agent's is never mistaken for a limit of the machine.
_PROBES = {
    "this user may not make namespaces": ("true",),
    "a user namespace may not make network devices": ("sh", "-c", _DEVICES),
    "a user namespace may not use nftables": ("nft", _RULES),
    # Root loses its access to other users' files there.
    "a user namespace cannot read this installation": ("head", "-c1", sys.executable, __file__),
}
_RUN_SECONDS = 5 * STEP_SECONDS


def obstacle() -> str | None:
    """Why this machine cannot run the DHCP service in a sandbox, in one line. None if it can."""
    for program, package in _PACKAGES.items():
        if not shutil.which(program, path=system.search_path()):
            return f"{program} is not installed (Debian's package is {package})"
    for meaning, command in _PROBES.items():
        try:
            system.run(*_ENTER, *command)
        except OSError as error:
            return f"{meaning} ({system.complaint(error)})"
    return kernel.unsupported()


def run(module: str) -> None:
    """Run the module, and raise StepFailed if it fails.

    The module shares our standard output. The last line of its standard error says why it failed.
    """
    with tempfile.TemporaryFile("w+", errors="replace") as errors:
        process = subprocess.Popen(
            [*_ENTER, sys.executable, "-P", "-m", module],
            env=os.environ | {"PATH": system.search_path(), "TMPDIR": str(FOLDER)},
            stdin=subprocess.DEVNULL,
            stderr=errors,
            start_new_session=True,
        )
        try:
            status = process.wait(_RUN_SECONDS)
        except subprocess.TimeoutExpired:
            raise StepFailed(f"the sandbox did not end within {_RUN_SECONDS} s") from None
        finally:
            _kill(process)
        if status:
            errors.seek(0)
            evidence, _, reason = errors.read().rstrip().rpartition("\n")
            raise StepFailed(reason or f"the sandbox exited with status {status}", evidence)


def _kill(unshare: subprocess.Popen[bytes]) -> None:
    if unshare.poll() is not None:
        return
    with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError):
        if inside := psutil.Process(unshare.pid).children():
            inside[0].kill()  # unshare then ends only after every process inside.
        else:
            os.killpg(unshare.pid, signal.SIGKILL)
    unshare.wait()


def is_sealed() -> bool:
    """Whether this process is as `run` starts it: process 1, with no route and an empty FOLDER."""
    if os.getpid() != 1 or any(FOLDER.iterdir()):
        return False
    return not system.ip_show("route", "show", "table", "all")
