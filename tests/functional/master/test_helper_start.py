"""Starting the privileged helper through a root_helper that hangs."""

import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from metadata_proxy.privileged import helper


def test_a_sudo_that_hangs_and_may_not_be_killed_is_given_up(monkeypatch):
    def refuse(process):
        started.append(process)
        raise PermissionError

    started = []
    monkeypatch.setattr(helper, "_START_SECONDS", 0.1)
    monkeypatch.setattr(helper.os, "geteuid", lambda: 1000)
    monkeypatch.setattr(subprocess.Popen, "kill", refuse)
    with ThreadPoolExecutor(1) as pool:
        launching = pool.submit(helper.launch, "sh -c 'exec sleep 60'", ())
        try:
            with pytest.raises(helper.HelperStartError, match=r"pid \d+ did not end within"):
                launching.result(20)
        finally:
            for process in started:
                os.kill(process.pid, signal.SIGKILL)
                process.wait()
