"""Start the privileged helper, from the worker's side.

oslo.privsep's own start methods also start threads, which would keep the privileges that the worker
is about to drop. So `launch` only creates the process, and `attach` starts the threads afterwards.
"""

import contextlib
import logging
import os
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Protocol

from oslo_config import cfg
from oslo_privsep import comm, daemon
from setproctitle import setproctitle

from metadata_proxy.privileged import CONTEXT, helper_lock
from metadata_proxy.runtime import kernel

LOG = logging.getLogger(__name__)

_THREADS = 64
_START_SECONDS = 110


class HelperStartError(Exception):
    pass


class Closeable(Protocol):
    def close(self) -> None: ...


def command(root_helper: str, socket_path: str) -> list[str]:
    """The command that starts the helper. etc/rootwrap.d/metadata-proxy.filters must allow it."""
    program = Path(sys.executable).with_name("metadata-proxy-privsep")
    return [*shlex.split(root_helper), str(program), "--socket", socket_path]


def launch(root_helper: str, close_in_helper: Iterable[Closeable]) -> socket.socket:
    """Start the helper, before any thread or connection exists. Closing the socket ends it."""
    return _fork(close_in_helper) if os.geteuid() == 0 else _launch_with_root_helper(root_helper)


def _fork(close_in_helper: Iterable[Closeable]) -> socket.socket:
    worker_end, helper_end = socket.socketpair()
    if os.fork():
        helper_end.close()
        return worker_end
    try:
        for each in worker_end, *close_in_helper:
            each.close()
        _serve(helper_end)
    finally:
        os._exit(0)


def _launch_with_root_helper(root_helper: str) -> socket.socket:
    with (
        tempfile.TemporaryDirectory(prefix="metadata-proxy-") as folder,
        tempfile.TemporaryFile("w+") as output,
        socket.create_server(f"{folder}/privsep.sock", family=socket.AF_UNIX) as listener,
    ):
        argv = command(root_helper, listener.getsockname())
        try:
            _run(argv, output)
            listener.settimeout(1)
            return listener.accept()[0]
        except OSError as error:
            output.seek(0)
            raise HelperStartError(
                f"`{shlex.join(argv)}` failed: {output.read().strip()[-300:] or error}; check "
                "[agent] root_helper, and that metadata-proxy.filters is in rootwrap's filters_path"
            ) from None


def _run(argv: list[str], output: IO[str]) -> None:
    """Run root_helper. subprocess.run would hang on a timeout, since it may not kill sudo."""
    process = subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
    try:
        if status := process.wait(_START_SECONDS):
            raise OSError(f"exit status {status}")
    except subprocess.TimeoutExpired:
        with contextlib.suppress(PermissionError):
            process.kill()
        raise OSError(f"pid {process.pid} did not end within {_START_SECONDS} s") from None


def main() -> None:
    """The `metadata-proxy-privsep` command. It reads no config that its caller could choose."""
    if sys.argv[1:-1] != ["--socket"]:
        sys.exit("metadata-proxy-privsep is started by the DHCP or OVN worker, not by hand")
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(sys.argv[-1])
    kernel.limit_malloc()
    if not os.fork():
        _serve(connection)
    os._exit(0)


def _serve(connection: socket.socket) -> None:
    setproctitle(helper_lock.TITLE)
    # Survive signals to the process group, since the worker needs the helper to shut down.
    for number in signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2:
        signal.signal(number, lambda *_: None)
    logging.disable()  # Failures travel back as exceptions.
    cfg.CONF.set_override("thread_pool_size", _THREADS, CONTEXT.cfg_section)
    server = daemon.Daemon(comm.ServerChannel(connection), CONTEXT)
    try:
        server.run()
    finally:
        # Wait for running commands: orphaned, they would have no timeout and race the next helper.
        server.thread_pool.shutdown(cancel_futures=True)


def attach(connection: socket.socket, lock: Path) -> None:
    """Connect oslo.privsep to the helper. `lock` is the file that `take_over` will lock."""
    CONTEXT.channel = daemon._ClientChannel(connection, CONTEXT)
    # Otherwise oslo.privsep would start another helper on the next call if this one died.
    CONTEXT.start = _refuse  # type: ignore[method-assign]
    helper_lock.set_path(str(lock))


def take_over() -> None:
    """Wait until any earlier helper has ended, or has released the lock."""
    for pid in helper_lock.take_over():
        LOG.warning("Killed the helper %d, which had outlived its worker", pid)


def _refuse(method: object = None) -> None:
    raise ConnectionError("the privileged helper has ended")


def liveness_error() -> str | None:
    # If the helper dies with a request unread, the reader ends and leaves `running` set.
    channel = CONTEXT.channel
    is_open = channel and channel.running and channel.reader_thread.is_alive()
    return None if is_open else "its privileged helper ended"
