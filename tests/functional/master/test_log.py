"""One log from every process, which keeps secrets out and cannot block the agent."""

import contextlib
import fcntl
import os
import re

from tests.support import guest, wait
from tests.support.agent import HEALTH, LOG_WRITER, REPORTER, WORKER
from tests.support.deployment import PASSWORD, USER_DATA, new_id

OPTIONS = {"debug": True, "metadata_workers": 2}


def logged_pids(text):
    return {int(pid) for pid in re.findall(r"^[\d-]+ [\d:.]+ (\d+) [A-Z]+ ", text, re.MULTILINE)}


def assert_logs_a_request(site, read=None):
    vm = site.boot()
    read = read or site.log
    wait.until(lambda: vm.fetch().status == 200 and vm.network in read(), what="a log line")


def test_every_process_logs_through_the_one_writer(shared):
    agent = shared.agent
    shared.heartbeats(1)
    senders = [agent.master, *agent.children(WORKER), agent.child(HEALTH), agent.child(REPORTER)]
    pids = {process.pid for process in senders}
    wait.until(lambda: pids <= logged_pids(shared.log()), what=f"lines from {pids}")
    holders = [
        process
        for process in agent.session()
        if str(shared.log_file) in (file.path for file in process.open_files())
    ]
    assert holders == agent.children(LOG_WRITER)


def test_debug_logs_hold_no_secrets(shared):
    data = b"private user data" + bytes(range(256))
    vm = shared.boot(user_data=data)
    assert vm.fetch(USER_DATA).body == data
    assert vm.fetch(PASSWORD, method="POST", body=b"private password\xff").status == 200
    failures = iter([b"nonsense\r\n"])
    shared.nova.faults[vm.instance.id] = lambda _: next(failures, None)
    vm.assert_served()
    assert_logs_a_request(shared)
    text = shared.log() + shared.agent.output
    assert " DEBUG " in text
    signature = shared.nova.signature(vm.instance.id)
    for secret in shared.nova.secret, signature, "private user data", "private password":
        assert secret not in text


def test_a_guest_cannot_forge_log_lines(shared):
    shared.boot().fetch("/a%0Aforged%1B[2J")
    guest.fetch(shared.socket, "10.0.0.5", "/\x1b[2J\nforged", network=new_id())
    assert_logs_a_request(shared)
    assert "\nforged" not in shared.log()
    assert "\x1b" not in shared.log()


def test_the_log_survives_workers_killed_while_logging(shared):
    agent, vm, victims = shared.agent, shared.boot(), []
    with guest.Load(vm.fetch, pause=0):
        for _ in range(10):
            victim = agent.child(WORKER, other_than=victims)
            wait.until(lambda pid=victim.pid: pid in logged_pids(shared.log()), what="its lines")
            victim.kill()
            victims.append(victim)
    assert_logs_a_request(shared)


def test_the_log_survives_its_writer_and_rotation(shared):
    writer = shared.agent.child(LOG_WRITER)
    writer.kill()
    shared.agent.child(LOG_WRITER, other_than=[writer])
    assert_logs_a_request(shared)
    rotated = shared.log_file.rename(shared.folder / "agent.log.1")
    assert_logs_a_request(shared)
    shared.log_file.write_text(rotated.read_text() + shared.log())


def test_a_stalled_log_file_stalls_nothing_else(site):
    os.mkfifo(site.log_file)
    pipe = os.open(site.log_file, os.O_RDWR | os.O_NONBLOCK)
    site.callback(os.close, pipe)
    fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, 4096)
    agent = site.start("--log-file", site.log_file, debug=True)

    # Far more text than the pipe and the senders' buffer can hold.
    for number in range(1500):
        router = f"none{number}"  # One router's lines alone would be suppressed.
        assert guest.fetch(site.socket, "10.0.0.5", "/" + "x" * 4000, router=router).status == 404
    worker = agent.child(WORKER)
    worker.kill()
    agent.child(WORKER, other_than=[worker])
    site.boot().assert_served()
    site.heartbeats(2)
    assert site.health("/readyz")[0] == 200

    received = bytearray()

    def drain():
        with contextlib.suppress(BlockingIOError):
            while True:
                received.extend(os.read(pipe, 2**16))

    with guest.Load(drain, threads=1, pause=0.001):
        assert_logs_a_request(site, lambda: received.decode(errors="replace"))
        wait.until(lambda: b"dropped" in received.lower(), what="a count of the lost lines")
    for _ in range(20):
        guest.fetch(site.socket, "10.0.0.5", "/" + "x" * 4000, router="none")
    assert agent.stop(timeout=10) == 0
    assert agent.session() == []


def test_a_request_id_is_on_that_requests_line_only(site):
    agent = site.start("--log-file", site.log_file)
    assert_logs_a_request(site)
    assert agent.stop() == 0
    with_id = [line for line in site.log().splitlines() if " req-" in line]
    assert "Stopped" in site.log()
    assert with_id
    assert [line for line in with_id if "metadata.access" not in line] == []
