"""RabbitMQ, Neutron's RPC server and Nova go away under load, and come back.

The times are printed (`pytest -rP`), not judged; the `recovery` benchmark does that.
"""

import contextlib
import json
import re
import time

import pytest

from metadata_proxy.monitoring.health.checks import _REUSE_SECONDS
from tests.interop.node import Node, instance_of
from tests.lab import services
from tests.support import guest as guests
from tests.support import wait
from tests.support.agent import WORKER, out_of_descriptors

DEADLINE = 3
WORKERS = 2
GUESTS = 6
PATIENCE = 90
SERVICES = {"nova": "nova", "neutron": "neutron-rpc", "broker": "rabbitmq"}
GROWTH = {"threads": 60, "descriptors": 40, "MiB": 20}


@pytest.fixture(scope="module")
def node(lab, twins):
    """One agent lives through every outage."""
    with Node(lab) as node:
        node.start(
            {
                "metadata_workers": WORKERS,
                "metadata_request_deadline": DEADLINE,
                "health_bind": f"unix:{node.dir / 'health'}",
                "agent.report_interval": 1,
                "agent.log_agent_heartbeats": True,
            }
        )
        node.wait_until_served(twins.red)
        wait.until(node.reports, what="the first heartbeat")
        yield node


def health(node, route):
    answer = guests.send(node.dir / "health", guests.request(None, route))
    return answer.status, list(json.loads(answer.body)["failing"])


def usage(process):
    return {
        "threads": process.num_threads(),
        "descriptors": process.num_fds(),
        "MiB": process.memory_info().rss / 2**20,
    }


def assert_bounded(before):
    for process, was in before.items():
        now = usage(process)
        assert all(now[name] - was[name] <= most for name, most in GROWTH.items()), (was, now)


@contextlib.contextmanager
def stopped(lab, service):
    try:
        services.stop(lab, service)
        yield
    finally:
        # Neutron reconnects to a restarted broker in its own time, so wait for it too.
        services.start(lab, service, "neutron-rpc")


@contextlib.contextmanager
def frozen(lab, service):
    try:
        services.freeze(lab, service)
        yield
    finally:
        services.thaw(lab, service)


def seconds_until_each(conditions, since, timeout):
    seconds = {}

    def all_hold():
        for name, condition in conditions.items():
            if name not in seconds and condition():
                seconds[name] = round(time.monotonic() - since, 1)
        return len(seconds) == len(conditions)

    wait.until(all_hold, timeout, f"all of {', '.join(conditions)}", interval=0.1)
    return seconds


def outage_lines(log, part):
    """Each process's "began" and "ended", in order, by pid."""
    lines = {}
    for pid, event in re.findall(rf"^\S+ \S+ (\d+) .*Outage of {part} (began|ended)", log, re.M):
        lines.setdefault(int(pid), []).append(event)
    return lines


@pytest.mark.parametrize(
    ("part", "fault"),
    [
        ("nova", frozen),
        pytest.param("nova", stopped, marks=pytest.mark.long),
        pytest.param("neutron", frozen, marks=pytest.mark.long),
        pytest.param("neutron", stopped, marks=pytest.mark.long),
        pytest.param("broker", frozen, marks=pytest.mark.long),
        ("broker", stopped),
    ],
)
def test_outage_gives_503_is_reported_and_ends_without_a_restart(lab, node, twins, part, fault):
    agent, guest = node.agent, twins.red
    children, log_start = agent.children(), len(agent.output)

    def since(moment):
        return [answer for answer in load.outcomes if answer.started > moment]

    def lines():
        return outage_lines(agent.output[log_start:], part)

    def story():
        return "\n".join(re.findall(".*Outage of.*", agent.output[log_start:]))

    def all_served():
        latest = since(back)[-4 * GUESTS :]
        return [answer.status for answer in latest] == [200] * 4 * GUESTS

    with guests.Load(lambda: node.fetch(guest), GUESTS, pause=0.1, limit=280) as load:
        wait.until(lambda: len(load.outcomes) >= 4 * GUESTS, what="the load to start")
        wait.until(lambda: health(node, "/readyz") == (200, []), what="/readyz to pass")
        before = {process: usage(process) for process in [agent.master, *children]}

        with fault(lab, SERVICES[part]):
            gone = time.monotonic()
            signs = {
                "readyz": lambda: health(node, "/readyz") == (503, [part]),
                "refusals": lambda: len(since(gone)) >= 2 * GUESTS,
            }
            noticed = seconds_until_each(signs, gone, PATIENCE)
            assert health(node, "/livez") == (200, [])
            time.sleep(_REUSE_SECONDS)  # Until then, the agent repeats the result seen above.
            assert health(node, "/readyz") == (503, [part])
            assert {answer.status for answer in since(gone)} == {503}
            assert_bounded(before)
            assert set(map(tuple, wait.until(lines).values())) == {("began",)}, story()

        back, reports = time.monotonic(), node.reports()
        signs = {
            "service": all_served,
            "heartbeats": lambda: node.reports() > reports,
            "readyz": lambda: health(node, "/readyz") == (200, []),
        }
        recovered = seconds_until_each(signs, back, PATIENCE)
        wait.until(lambda: all(v[-1] == "ended" for v in lines().values()), what="the end logged")

    slowest = max(answer.seconds for answer in load.outcomes)
    print(f"{part} {fault.__name__}: {noticed=} {recovered=} {slowest=:.1f}")
    assert {instance_of(answer) for answer in load.outcomes} == {guest.instance_id, 503}
    assert {a.headers["Retry-After"] for a in load.outcomes if a.status == 503} == {"1"}
    assert agent.children() == children, "no process is replaced"
    assert_bounded(before)
    assert lines().keys() & {worker.pid for worker in agent.children(WORKER)}
    # A peer that works off its backlog can answer once and then miss the deadline again. That is
    # another outage, so it may be logged if guests were refused after the peer came back.
    refused_later = sum(answer.status == 503 for answer in since(back))
    for events in lines().values():
        assert events == ["began", "ended"] * (outages := len(events) // 2), story()
        assert outages <= 1 + refused_later, story()
    assert "Traceback" not in agent.output[log_start:]


@pytest.mark.long
def test_worker_reconnects_after_a_shortage_of_descriptors(lab, twins):
    def could_not_connect():
        return re.search("impl_rabbit.*Too many open files", node.agent.output)

    def is_served():
        return instance_of(node.fetch(twins.red)) == twins.red.instance_id

    with Node(lab) as node:
        # The worker must recover by itself, and not by being replaced.
        node.start({"metadata_workers": 1, "child_timeout": 4 * PATIENCE})
        node.wait_until_served(twins.red)
        worker = node.agent.child(WORKER)
        with stopped(lab, "rabbitmq"), out_of_descriptors(worker):
            wait.until(could_not_connect, PATIENCE, "the worker to try to reconnect")
        wait.until(is_served, PATIENCE, "the guest to be served", interval=0.1)
        assert node.agent.child(WORKER) == worker
