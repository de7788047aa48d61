"""Run the real agent as a subprocess of the demo, and observe it from outside."""

import contextlib
import http.client
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from metadata_proxy.demo.nova import DemoNova
from metadata_proxy.demo.steps import STEP_SECONDS, StepFailed

_WORKER_TITLE = "metadata-proxy: metadata worker"
# The script itself is not always beside the interpreter, as after `pip install --user`.
_CTL = "import sys; from metadata_proxy.ctl.main import main; sys.exit(main())"
_CONFIG = """\
[DEFAULT]
host = {host}
state_path = {folder}
transport_url = {transport_url}
metadata_proxy_shared_secret = {secret}
nova_metadata_port = {nova_port}
{options}

[agent]
report_interval = 1

[oslo_messaging_rabbit]
heartbeat_timeout_threshold = 0
"""

HOST = "demo"


class DemoAgent:
    """An agent whose config, socket and log are in `folder`. `close` kills all its processes."""

    def __init__(
        self, folder: Path, transport_url: str, nova: DemoNova, services: str, **options: object
    ) -> None:
        self.socket_path = folder / "metadata_proxy"
        self.log_path = folder / "agent.log"
        self._config = folder / "metadata_agent.ini"
        self._config.write_text(
            _CONFIG.format(
                folder=folder,
                transport_url=transport_url,
                host=HOST,
                secret=nova.secret,
                nova_port=nova.server_port,
                options="\n".join(f"{name} = {value}" for name, value in options.items()),
            )
        )
        arguments = ["--config-file", str(self._config), "--services", services]
        with self.log_path.open("a") as log:
            # In a session of its own, Ctrl-C reaches only the demo, which stops things in order.
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "metadata_proxy.master", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def wait_until(self, condition: Callable[[], object], what: str) -> None:
        end = time.monotonic() + STEP_SECONDS
        while not condition():
            if self.process.poll() is not None:
                raise StepFailed(f"the master exited with status {self.process.returncode}")
            if time.monotonic() > end:
                raise StepFailed(f"waited {STEP_SECONDS} s for {what}")
            time.sleep(0.05)

    def log(self) -> str:
        return self.log_path.read_text(errors="replace")

    def workers(self) -> set[int]:
        pids = set()
        for child in psutil.Process(self.process.pid).children():
            with contextlib.suppress(psutil.NoSuchProcess):
                if " ".join(child.cmdline()).startswith(_WORKER_TITLE):
                    pids.add(child.pid)
        return pids

    def get(self, path: str, headers: dict[str, str]) -> tuple[int, bytes]:
        """Send a GET over the unix socket, as haproxy does for a guest."""
        with contextlib.closing(http.client.HTTPConnection("metadata")) as connection:
            connection.sock = socket.socket(socket.AF_UNIX)
            connection.sock.settimeout(10)
            connection.sock.connect(str(self.socket_path))
            connection.request("GET", path, headers=headers)
            reply = connection.getresponse()
            return reply.status, reply.read()

    def ctl(self, *arguments: str) -> tuple[int, str]:
        """Run `metadata-proxy-ctl`, and return its exit status and output."""
        done = subprocess.run(
            [sys.executable, "-P", "-c", _CTL, *arguments, "--config-file", self._config],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=STEP_SECONDS,
        )
        return done.returncode, done.stdout

    def stop(self) -> None:
        self.process.terminate()
        if status := self.process.wait(10):
            raise StepFailed(f"the master exited with status {status} on SIGTERM")

    def close(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
