"""A search finds a daemon at every step of its start."""

import contextlib
import os
import subprocess
import sys
import uuid
from unittest import mock

import pytest

from metadata_proxy.privileged import CONTEXT, daemons
from tests.support import wait

# For each byte that it reads, it forks, the parent exits, and the child prints its PID.
FORKING = """
import os
print(os.getpid(), flush=True)
while os.read(0, 1):
    if os.fork():
        os._exit(0)
    print(os.getpid(), flush=True)
"""
# It executes itself again for as long as the test's process lives.
EXECUTING = '[ $PPID = "$3" ] && exec /bin/sh -c "$0" "$0" "$@"'


@pytest.fixture
def marker(monkeypatch):
    monkeypatch.setattr(CONTEXT, "client_mode", False)
    return f"--pid-file=/{uuid.uuid4()}"


@pytest.mark.parametrize("forks", [1, 2])
def test_a_daemon_that_forks_during_the_search_is_found(marker, forks):
    def list_then_fork(path):
        names = listdir(path)
        if len(pids) <= forks:
            daemon.stdin.write(b".")
            pids.append(int(daemon.stdout.readline()))
            wait.until(lambda: not daemons._arguments(pids[-2]), what="the parent to exit")
        return names

    listdir, command = os.listdir, [sys.executable, "-c", FORKING, "dnsmasq", marker]
    with subprocess.Popen(command, 0, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as daemon:
        pids = [int(daemon.stdout.readline())]
        with mock.patch("os.listdir", list_then_fork):
            assert daemons.search("dnsmasq", marker) == [pids[forks]]


def test_a_process_is_found_while_it_executes_another_program(marker):
    with contextlib.ExitStack() as stack:
        command = ["/bin/sh", "-c", EXECUTING, EXECUTING, "dnsmasq", marker, str(os.getpid())]
        wrapper = stack.enter_context(subprocess.Popen(command))
        stack.callback(wrapper.kill)
        stack.enter_context(mock.patch("os.listdir", return_value=[str(wrapper.pid)]))
        assert all(daemons.search("dnsmasq", marker) == [wrapper.pid] for _ in range(5000))


def test_a_process_that_has_ended_is_neither_found_nor_waited_for(marker):
    with subprocess.Popen(["/bin/sh", "-c", "", "dnsmasq", marker]) as ended:
        os.waitid(os.P_PID, ended.pid, os.WEXITED | os.WNOWAIT)
        listing = mock.patch("os.listdir", return_value=[str(ended.pid)])
        with listing, mock.patch("time.sleep", side_effect=AssertionError):
            assert daemons.search("dnsmasq", marker) == []
