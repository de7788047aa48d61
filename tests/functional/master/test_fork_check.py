"""The master refuses to fork while it has a thread or a connection."""

import subprocess
import sys

import pytest

LISTEN = "listener = socket.create_server(('127.0.0.1', 0))"
CONNECT = f"{LISTEN}; peer = socket.create_connection(listener.getsockname())"
THREAD = "threading.Thread(target=threading.Event().wait, daemon=True).start()"


@pytest.mark.parametrize(
    ("before", "hazard"),
    [(LISTEN, "None"), (CONNECT, "connected to 127.0.0.1"), (THREAD, "2 threads")],
)
def test_fork_check_finds_threads_and_connections_but_allows_listeners(before, hazard):
    code = f"import socket, threading; {before}; print(forkcheck.hazard())"
    command = [sys.executable, "-c", f"from metadata_proxy.master import forkcheck; {code}"]
    assert hazard in subprocess.check_output(command, text=True)


def test_a_master_with_a_thread_refuses_to_fork(tmp_path):
    (tmp_path / "a.ini").write_text(f"[DEFAULT]\nstate_path = {tmp_path}\n")
    code = f"import threading; {THREAD}; from metadata_proxy.master.main import main; main()"
    command = [sys.executable, "-c", code, "--config-file", tmp_path / "a.ini"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1
    assert "refuses to fork, because it has 2 threads" in result.stderr
