"""The agent's processes against real RabbitMQ."""

import socket
from pathlib import Path

import pytest

from metadata_proxy.config.settings import load
from metadata_proxy.sources.neutron import port_finder
from metadata_proxy.sources.neutron.client import RpcClient
from tests.interop.node import instance_of
from tests.lab import broker, config, services
from tests.lab.layout import LOOPBACK
from tests.support import guest as guests
from tests.support import wait
from tests.support.agent import REPORTER, running

WORKERS = 4
REPORT_OFTEN = {"agent.report_interval": 0.1, "agent.log_agent_heartbeats": True}


def assert_each_answers(node, workers, guest):
    for worker in workers:
        assert instance_of(node.fetch_from(worker, guest)) == guest.instance_id
        assert running(worker), "the answer came from this worker's replacement"


def wait_for_report(node):
    before = node.reports()
    wait.until(lambda: node.reports() > before, 60, "a report to reach Neutron")


@pytest.mark.parametrize("forks", [40, pytest.param(200, marks=pytest.mark.long)])
def test_workers_forked_between_reports_all_answer(node, twins, forks):
    # The fixture's longer deadline would hide a new worker that stalls, so use the default.
    agent = node.start({"metadata_workers": WORKERS, "metadata_request_deadline": 8} | REPORT_OFTEN)
    node.wait_until_served(twins.red)
    reporter, workers = agent.child(REPORTER), node.workers(WORKERS)
    for _ in range(forks // WORKERS):
        wait_for_report(node)
        for worker in workers:
            worker.kill()
        workers = node.workers(WORKERS, other_than=workers)
        assert_each_answers(node, workers, twins.red)
        assert agent.master.num_threads() == 1
        assert agent.master.net_connections("tcp") == []
    assert agent.children(REPORTER) == [reporter]


@pytest.mark.long
def test_with_the_queue_manager_every_process_has_its_own_reply_queue(lab, node, twins, request):
    def remove_counters():
        for path in Path("/dev/shm").glob(f"{node.host}_*"):
            path.unlink()

    def readers():
        queues = broker.consumers(lab).items()
        return {name: count for name, count in queues if node.host in name and count}

    request.addfinalizer(remove_counters)
    queue_manager = {
        "oslo_messaging_rabbit.use_queue_manager": True,
        "oslo_messaging_rabbit.hostname": node.host,
    }
    node.start({"metadata_workers": WORKERS, **REPORT_OFTEN, **queue_manager})
    node.wait_until_served(twins.red)
    wait_for_report(node)
    workers = node.workers(WORKERS)
    assert_each_answers(node, workers, twins.red)
    before = readers()
    assert list(before.values()) == [1] * (WORKERS + 1), "four workers and the reporter"

    workers[0].kill()
    assert_each_answers(node, node.workers(WORKERS, other_than=workers[:1]), twins.red)
    with guests.Load(lambda: instance_of(node.fetch(twins.red)), threads=8) as load:
        wait.until(lambda: len(load.outcomes) >= 100, 60, "100 answers")
        wait_for_report(node)
    assert set(load.outcomes) == {twins.red.instance_id}
    after = readers()
    assert list(after.values()) == [1] * (WORKERS + 1)
    assert len(before.keys() & after.keys()) >= WORKERS, "the survivors keep their queues"


@pytest.mark.long
def test_agent_starts_while_the_broker_is_down_and_serves_once_it_is_up(lab, cloud, node, twins):
    options = {"metadata_workers": 1, "metadata_request_deadline": 2, "agent.report_interval": 1}
    services.stop(lab, "rabbitmq")
    try:
        agent = node.start(options)
        wait.until(lambda: node.fetch(twins.red).status, what="any answer")
        refusal = node.fetch(twins.red)
        assert (refusal.status, refusal.headers["Retry-After"]) == (503, "1")
        children = [*node.workers(1), agent.child(REPORTER)]
    finally:
        services.start(lab, "rabbitmq", "neutron-rpc")
    node.wait_until_served(twins.red)
    [row] = wait.until(lambda: cloud.agents(host=node.host), 60, "the agent entry", interval=0.2)
    assert row["alive"] is True
    assert all(map(running, children)), "they recover without being replaced"


def test_a_dead_member_of_the_cluster_fails_no_call(lab, tmp_path):
    """Each new connection starts at a random member."""
    with socket.socket() as unused:
        unused.bind((LOOPBACK, 0))
        dead = f"lab:x@{LOOPBACK}:{unused.getsockname()[1]},"
        options = {
            "transport_url": lab.transport_url.replace("//", f"//{dead}"),
            "oslo_messaging_rabbit.kombu_reconnect_delay": 0,
        }
        argv = [f"--config-file={config.write_ini(tmp_path / 'a.ini', options)}"]
        for _ in range(8):
            client = RpcClient(load(argv, "metadata-proxy").conf, "test")
            try:
                assert port_finder.get_ports(client, {"name": ["absent"]}, 30) == []
            finally:
                client.transport.cleanup()
