"""A fork while a report is in flight: it hangs a shared process, and not the product.

The broker here accepts connections and says nothing. That holds the first report inside
oslo.messaging's lock on the reply queue, so the fork always comes at the worst moment.
"""

import contextlib
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import wait
from tests.support.agent import REPORTER, WORKER
from tests.support.deployment import assert_try_again

CONTROL = Path(__file__).with_name("fork_control.py")


@pytest.fixture
def broker():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(30)
        yield listener


def url(broker):
    return f"rabbit://user:password@127.0.0.1:{broker.getsockname()[1]}/"


def connected(process, broker):
    return any(tcp.raddr == broker.getsockname() for tcp in process.net_connections("tcp"))


def fork_and_read_stack(broker, mode):
    command = [sys.executable, "-P", CONTROL, url(broker), mode]
    with contextlib.ExitStack() as stack:
        control = stack.enter_context(
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        )
        if mode == "thread":
            stack.enter_context(broker.accept()[0])
        print(file=control.stdin, flush=True)
        lines = []
        for line in control.stdout:
            lines.append(line)
            if "in main" in line:
                break
    return "".join(lines)


def test_control_a_child_forked_beside_a_reporting_thread_hangs(broker):
    stack = fork_and_read_stack(broker, "thread")
    innermost = next(line for line in stack.splitlines() if "File" in line)
    assert innermost.endswith("in _get_reply_q"), stack


def test_control_without_the_thread_the_child_reaches_the_broker(broker):
    assert "in ensure_connection" in fork_and_read_stack(broker, "no-thread")
    broker.accept()[0].close()


def test_workers_forked_while_a_report_is_in_flight_reach_the_broker(site, broker, background):
    agent = site.start(transport_url=url(broker), metadata_request_deadline=1)
    vm, reporter = site.boot(), agent.child(REPORTER)
    for _ in range(3):
        wait.until(lambda: connected(reporter, broker), what="a report in flight")
        victim = agent.child(WORKER)
        victim.kill()
        worker = agent.child(WORKER, other_than=[victim])
        answer = background.submit(vm.fetch)
        wait.until(lambda new=worker: connected(new, broker), 10, "the worker's own connection")
        assert_try_again(answer.result())
        assert agent.master.num_threads() == 1
        assert not connected(agent.master, broker)
