"""Run the real agent as a subprocess of the demo, and observe it from outside."""

import contextlib
import http.client
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil

_WORKER_TITLE = "metadata-proxy: metadata worker"
_CONFIG = """\
[DEFAULT]
host = demo
state_path = {folder}
transport_url = {transport_url}
metadata_workers = {workers}
metadata_proxy_shared_secret = {secret}
nova_metadata_port = {nova_port}

[agent]
report_interval = 1

[oslo_messaging_rabbit]
heartbeat_timeout_threshold = 0
"""

WORKERS = 2


class DemoAgent:
    """An agent whose config, socket and log are in `folder`. `close` kills all its processes."""

    def __init__(self, folder: Path, transport_url: str, nova_port: int, secret: str) -> None:
        self.socket_path = folder / "metadata_proxy"
        self.log_path = folder / "agent.log"
        config = folder / "metadata_agent.ini"
        config.write_text(
            _CONFIG.format(
                folder=folder,
                transport_url=transport_url,
                workers=WORKERS,
                secret=secret,
                nova_port=nova_port,
            )
        )
        with self.log_path.open("a") as log:
            # In a session of its own, Ctrl-C reaches only the demo, which stops things in order.
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "metadata_proxy.master", "--config-file", config],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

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

    def stop(self) -> int:
        self.process.terminate()
        return self.process.wait(10)

    def close(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
