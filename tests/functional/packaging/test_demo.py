"""The `metadata-proxy-demo` command. test_packaging.py runs its plain form, also without root."""

import json
import shlex
import signal
import subprocess

import psutil

from tests.lab import install
from tests.support import demo, wait
from tests.support.agent import COMMAND

DEMO = COMMAND.with_name("metadata-proxy-demo")


def master_of(process):
    return wait.until(psutil.Process(process.pid).children, what="the master")[0]


def test_keep_prints_curl_commands_that_work():
    install.apt("curl")
    with demo.started(DEMO, "--keep") as process:
        names = []
        for line in process.stdout:
            if line.lstrip().startswith("curl "):
                names.append(json.loads(subprocess.check_output(shlex.split(line)))["name"])
            if "Ctrl-C" in line:
                break
        assert names == ["alice-vm", "bob-vm"]
        process.send_signal(signal.SIGINT)
        assert process.wait(20) == 0


def test_ctrl_c_midway_cleans_up():
    with demo.started(DEMO) as process:
        master = master_of(process)
        wait.until(master.children, what="the master's children")
        process.send_signal(signal.SIGINT)
        output = process.communicate(timeout=20)[0]
    assert process.returncode == 130
    assert "Traceback" not in output


def test_a_failed_step_gives_a_failing_status():
    with demo.started(DEMO) as process:
        master_of(process).kill()
        output = process.communicate(timeout=20)[0]
    assert process.returncode == 1
    assert "The demo failed: the master exited" in output
