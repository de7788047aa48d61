"""The demo's second part, and when it is skipped. test_packaging.py runs it without root."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from metadata_proxy.demo import sandbox
from tests.lab import install
from tests.support import demo
from tests.support.agent import COMMAND, running

DEMO = COMMAND.with_name("metadata-proxy-demo")
MODULE = "metadata_proxy.demo.builtin_mode"


@pytest.fixture(scope="module", autouse=True)
def _tools():
    install.apt("iproute2", "nftables")


def path_with(folder, program, script):
    (folder / program).write_text(f"#!/bin/sh\n{script}\n")
    (folder / program).chmod(0o755)
    return f"{folder}:{os.environ['PATH']}"


def test_without_user_namespaces_the_second_part_is_skipped():
    # The limit belongs to the outer user namespace, so the machine's own is untouched.
    forbid = 'echo 0 > /proc/sys/user/max_user_namespaces && exec "$0"'
    status, output = demo.finish("unshare", "--map-root-user", "sh", "-c", forbid, DEMO)
    *first, skipped, last = output.splitlines()
    assert status == 0, output
    assert all(expected in "".join(first) for expected in demo.FIRST_PART)
    assert skipped.startswith(f"{demo.SKIPPED}this user may not make namespaces (unshare: ")
    assert last.endswith("Every other step passed.")


@pytest.mark.parametrize(("program", "what"), [("ip", "network devices"), ("nft", "nftables")])
def test_a_refusal_is_an_obstacle(tmp_path, monkeypatch, program, what):
    refuse = "echo Operation not >&2; echo permitted >&2; exit 1"
    monkeypatch.setenv("PATH", path_with(tmp_path, program, refuse))
    assert sandbox.obstacle().endswith(f"{what} (Operation not permitted)")


def test_a_missing_program_is_an_obstacle(tmp_path, monkeypatch):
    for program in "unshare", "mount", "ip":
        path_with(tmp_path, program, "")
    monkeypatch.setattr(sandbox.system, "search_path", lambda: str(tmp_path))
    assert sandbox.obstacle() == "nft is not installed (Debian's package is nftables)"


def test_an_ordinary_users_path_is_no_obstacle(monkeypatch):
    monkeypatch.setenv("PATH", "/usr/bin:/bin")
    assert sandbox.obstacle() is None


def test_the_second_part_refuses_to_run_outside_its_sandbox():
    command = ["unshare", "--map-root-user", "--net", sys.executable, "-m", MODULE]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, "runs only in the namespaces" in done.stderr) == (1, True), done


def test_without_busybox_the_demos_own_client_takes_the_lease(tmp_path):
    only_second = f"from metadata_proxy.demo import sandbox; sandbox.run({MODULE!r})"
    path = path_with(tmp_path, "busybox", "echo sh")
    status, output = demo.finish(sys.executable, "-c", only_second, env={"PATH": path})
    assert status == 0, output
    for expected in *demo.SECOND_PART, "the demo's own DHCP client":
        assert expected in output


@pytest.mark.long
def test_with_busybox_udhcpc_takes_the_lease():
    install.apt("busybox")
    assert "udhcpc" in demo.assert_passes(DEMO)


@pytest.mark.long
def test_a_failure_of_the_second_part_is_no_skip(tmp_path):
    path = path_with(tmp_path, "busybox", '[ "$1" = --list ] && echo udhcpc')
    status, output = demo.finish(DEMO, env={"PATH": path})
    assert status == 1, output
    assert "The agent's log:" in output
    assert output.splitlines()[-1].startswith("The demo failed: udhcpc got no lease")


@pytest.mark.long
@pytest.mark.parametrize("after", ["Started an agent", "It leases"])
def test_ctrl_c_in_the_second_part_cleans_up(after):
    with demo.started(DEMO) as process:
        assert any(after in line for line in process.stdout)
        inside = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.SIGINT)
        assert process.wait(20) == 130
        assert inside
        assert not any(map(running, inside))
        assert process.stdout.read().endswith("Interrupted; cleaned up.\n")
