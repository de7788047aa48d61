"""Health routes, metrics, the access line and Guru Meditation Reports."""

import fcntl
import json
import os
import re
import signal
import socket

from tests.support import guest, metrics, wait
from tests.support.agent import HEALTH, LOG_WRITER, REPORTER, WORKER, Agent, running
from tests.support.deployment import new_id

OPTIONS = {"metadata_workers": 2, "metadata_threads": 4}


def scrape(site):
    status, body = site.health("/metrics?checks=false")
    assert status == 200
    return metrics.parse(body)


def test_metrics_add_up_over_workers_and_outlive_them(shared):
    vm, before = shared.boot(), scrape(shared)
    for _ in range(2):
        for _ in range(10):
            vm.assert_served()
        guest.fetch(shared.socket, "10.0.0.9", network=vm.network)
        victims = shared.agent.children(WORKER)
        for victim in victims:
            victim.kill()
        shared.agent.child(WORKER, other_than=victims)
        wait.until(lambda: scrape(shared).get(("processes", "metadata", "ready")) == 2)
    shared.heartbeats(2)
    after = scrape(shared)
    lookups = len(shared.neutron.lookups_of(vm.network))  # A slow one is made a second time.
    assert lookups >= 22
    expected = {
        ("requests_total", "200"): 20,
        ("requests_total", "404"): 2,
        "lookup_seconds_count": 22,
        "nova_seconds_count": 20,
        "lookup_guests_sum": lookups,
        ("respawns_total", "metadata"): 4,
        "log_lines_dropped_total": 0,
    }
    assert {key: after[key] - before[key] for key in expected} == expected
    assert after["heartbeat_age_seconds", "metadata"] < 30


def test_healthcheck_follows_readiness(shared):
    wait.until(lambda: shared.health("/healthcheck") == (200, b"OK"), what="OK")
    assert shared.health("/healthcheck", "HEAD")[0] == 204
    with shared.nova.outage():
        wait.until(lambda: shared.health("/healthcheck")[0] == 503, what="it to fail")
        assert shared.health("/healthcheck")[1].startswith(b"nova: ")
    assert shared.health("/overview")[0] == 404


def test_frequent_probes_do_not_overload_neutron(shared):
    before = len(shared.neutron.lookups)
    with guest.Load(lambda: shared.ask_health("/readyz")[0], threads=8, pause=0) as load:
        wait.until(lambda: len(load.outcomes) > 1000, 60, "1,000 probes")
    assert len(shared.neutron.lookups) - before < 40


def test_health_answers_while_no_more_requests_may_run(site, background):
    site.start(metadata_threads=2, metadata_request_deadline=30)
    first, second = site.boot(), site.boot()
    with site.nova.holding(first.instance) as one, site.nova.holding(second.instance) as two:
        answers = [background.submit(vm.fetch) for vm in (first, second) * 3]
        wait.until(lambda: one.waiting and two.waiting, what="two requests to run")
        for route in "/livez", "/readyz", "/metrics":
            assert site.health(route)[0] == 200
        site.heartbeats(2)
    assert {answer.result().status for answer in answers} == {200}


def test_a_worker_with_a_stuck_request_is_replaced(site, monkeypatch):
    (site.folder / "sitecustomize.py").write_text(
        "import asyncio\n"
        "from metadata_proxy.protocols.metadata.nova_client import NovaClient\n"
        "ask = NovaClient.ask\n"
        "NovaClient.ask = lambda nova, request, *rest: (\n"
        "    asyncio.sleep(600) if request.instance_id == 'stuck' else ask(nova, request, *rest))\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(site.folder))
    agent = site.start(metadata_request_deadline=2, child_timeout=3)
    worker = agent.child(WORKER)
    site.boot().wait_served()
    assert site.boot(device_id="stuck").fetch().status == 503
    agent.child(WORKER, other_than=[worker])
    site.boot().wait_served()
    wait.until(lambda: "a request is stuck" in agent.output)


def test_a_worker_whose_event_loop_is_blocked_is_replaced(site, monkeypatch):
    (site.folder / "sitecustomize.py").write_text(
        "import hmac, threading\n"
        "sign = hmac.new\n"
        "hmac.new = lambda key, text, *rest: (\n"
        "    threading.Event().wait() if text == b'stuck' else sign(key, text, *rest))\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(site.folder))
    agent = site.start(child_timeout=3)
    site.boot().wait_served()
    worker = agent.child(WORKER)
    assert site.boot(device_id="stuck").fetch().status == 0
    agent.child(WORKER, other_than=[worker])
    site.boot().wait_served()


def test_the_health_listener_can_be_a_unix_socket(site):
    site.configure()
    path = site.folder / "health"
    site.launch(f"--health-bind=unix:{path}")
    answer = wait.until(lambda: (a := guest.fetch(path, None, "/livez")).status == 200 and a)
    assert json.loads(answer.body) == {"ok": True, "failing": {}}


def test_one_access_line_per_request_with_the_id_that_nova_gets(shared):
    vm, unknown = shared.boot(), new_id()
    vm.assert_served()
    guest.fetch(shared.socket, "10.0.0.5", network=unknown)
    wait.until(lambda: unknown in shared.log(), what="the access lines")
    (served,) = [line for line in shared.log().splitlines() if vm.network in line]
    (seen,) = shared.nova.requests_of(vm.instance)
    assert seen.headers["X-OpenStack-Request-ID"] in served.partition("]")[0]
    assert re.search(
        rf'\] 10.0.0.5 "GET {guest.META_DATA}" status=200 bytes=\d+ time=[\d.]+ '
        rf"network={vm.network} instance={vm.instance.id} lookup=req-\S+$",
        served,
    )
    assert f'network={unknown} why="no port has 10.0.0.5"' in shared.log()


def test_an_outage_logs_its_start_and_end_once(site):
    agent = site.start(metadata_request_deadline=2)
    vm = site.boot()
    vm.wait_served()
    with site.nova.outage():
        assert [vm.fetch().status for _ in range(2)] == [503] * 2
    vm.wait_served()
    wait.until(lambda: "Outage of nova ended" in agent.output, what="the end to be logged")
    assert agent.output.count("Outage of nova") == 2


def test_sigusr2_gives_a_report_from_any_process(shared):
    agent = shared.agent
    shared.heartbeats(1)
    processes = [agent.master, *map(agent.child, (WORKER, HEALTH, LOG_WRITER, REPORTER))]
    for count, process in enumerate(processes, 1):
        process.send_signal(signal.SIGUSR2)
        wait.until(lambda n=count: agent.output.count("metadata_proxy_shared_secret = ***") == n)
    assert agent.output.count("Guru Meditation") == len(processes)
    assert shared.nova.secret not in agent.output
    assert all(map(running, processes))
    assert agent.master.num_threads() == 1


def test_sigusr2_blocks_nobody_when_stderr_is_not_read(site):
    os.mkfifo(fifo := site.folder / "stderr")
    site.callback(os.close, pipe := os.open(fifo, os.O_RDWR))
    fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, 4096)
    site.configure(log_file=site.log_file, child_timeout=120)
    prefix = ["sh", "-c", 'exec "$@" 2>"$0"', fifo]
    agent = site.enter_context(Agent("--config-file", site.config, prefix=prefix))
    site.heartbeats(1)
    for count, process in enumerate([agent.master, *map(agent.child, (WORKER, REPORTER))], 1):
        process.send_signal(signal.SIGUSR2)
        wait.until(lambda n=count: site.log().count("is stalled") == n, what="it to give up")
    site.boot().assert_served()
    site.heartbeats(2)
    assert agent.stop() == 0


def test_sigusr2_writes_to_the_reports_folder(site):
    site.configure()
    with site.config.open("a") as config:
        config.write(f"[oslo_reports]\nlog_dir = {site.folder}\n")
    agent = site.launch()
    site.heartbeats(1)
    agent.signal(signal.SIGUSR2)
    name = f"metadata-proxy-{agent.pid}_gurumeditation_*"
    wait.until(lambda: any("secret = ***" in path.read_text() for path in site.folder.glob(name)))
    assert "Guru Meditation" not in agent.output


def test_a_full_log_disk_stops_nothing_and_is_counted(site):
    agent = site.start("--log-file", "/dev/full")
    for _ in range(10):
        site.boot().assert_served()
    site.heartbeats(2)
    wait.until(lambda: scrape(site)["log_lines_dropped_total"] >= 10, what="the count")
    assert "Traceback" not in agent.output


def test_a_crash_looping_reporter_and_log_writer_cost_no_request(site):
    agent = site.start()
    vm, victims = site.boot(), []
    with guest.Load(vm.fetch) as load:
        for role in (REPORTER, LOG_WRITER) * 3:
            victims.append(agent.child(role, other_than=victims))
            victims[-1].kill()
    assert {answer.status for answer in load.outcomes} == {200}


def test_socket_that_another_process_listens_on_is_not_taken_over(site):
    site.configure()
    with socket.socket(socket.AF_UNIX) as stranger:
        stranger.bind(str(site.socket))
        stranger.listen()
        inode, agent = site.socket.stat().st_ino, site.launch()
        assert agent.popen.wait(30) == 1
        assert "another agent is listening" in agent.output
        assert site.socket.stat().st_ino == inode
