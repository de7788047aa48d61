"""The units' commands against systemd's protocols: readiness, watchdog, sockets and reloads."""

import os
import signal
import socket
import time

import pytest

from metadata_proxy import __version__
from tests.lab import install
from tests.support import guest, units, wait
from tests.support.agent import COMMAND, REPORTER, WORKER, Agent, title
from tests.support.deployment import new_id, owner
from tests.support.dhcp_clients import Namespace
from tests.support.units import DROP_IN, MASTER_UNIT, REPORTER_UNIT, Notifications

INTERVAL = 0.5
RELOADED = ["READY=1", "RELOADING=1", "READY=1"]


@pytest.fixture(scope="module", autouse=True)
def _tools():
    install.apt("systemd")


@pytest.fixture
def notes(site):
    return site.enter_context(Notifications(site.folder / "notify"))


def activate(site, listener, notes):
    """systemd-socket-activate gives its socket away, so the test keeps one, as systemd does."""
    number = listener.fileno()
    script = f'LISTEN_PID=$$ LISTEN_FDS=1 exec "$@" 3<&{number} {number}<&-'
    prefix = ["bash", "-c", script, "-", "systemd-socket-activate", f"-ENOTIFY_SOCKET={notes.name}"]
    agent = Agent("--config-file", site.config, prefix=prefix, pass_fds=[number])
    return site.enter_context(agent)


def test_a_restart_under_load_refuses_no_connection(site, notes):
    site.configure(metadata_workers=2)
    vm = site.boot()
    listener = site.enter_context(socket.socket(socket.AF_UNIX))
    listener.bind(str(site.socket))
    listener.listen(128)
    site.socket.chmod(0o660)
    with guest.Load(lambda: vm.fetch(timeout=90)) as load:
        for start in 1, 2, 3:
            agent = activate(site, listener, notes)
            notes.wait_ready(start)
            enough = len(load.outcomes) + 30
            wait.until(lambda enough=enough: len(load.outcomes) > enough, what="answers")
            if start < 3:
                assert agent.stop() == 0
    assert {owner(answer) for answer in load.outcomes} == {vm.instance.id}
    assert notes.states() == ["READY=1", "STOPPING=1"] * 2 + ["READY=1"]
    assert site.socket.stat().st_mode & 0o777 == 0o660


def test_a_socket_that_no_option_names_is_a_bad_config(site):
    site.configure()
    other = site.folder / "other"
    prefix = ["systemd-socket-activate", "--listen", other]
    agent = site.enter_context(Agent("--config-file", site.config, prefix=prefix))
    wait.until(lambda: "Listening on" in agent.output, what="the socket")
    with guest.connect(other):
        status = agent.popen.wait(60)
    assert [str(status)] == units.settings(MASTER_UNIT)["RestartPreventExitStatus"]
    assert "ListenStream" in agent.output


def test_ready_waits_for_the_workers(site, notes):
    """Workers are held, before they accept, by a module that stops them as they drop privileges."""
    (site.folder / "sitecustomize.py").write_text(
        "import os, signal, sys\n"
        "def hold(event, args):\n"
        "    if event == 'ctypes.dlsym' and args[1] == 'capset':\n"
        "        if b'metadata worker' in open('/proc/self/cmdline', 'rb').read():\n"
        "            os.kill(os.getpid(), signal.SIGSTOP)\n"
        "sys.addaudithook(hold)\n"
    )
    site.configure(metadata_workers=2, child_timeout=120)
    agent = units.start(site, MASTER_UNIT, prefix=[*notes.prefix, f"PYTHONPATH={site.folder}"])
    first = agent.child(WORKER)
    second = agent.child(WORKER, other_than=[first])
    wait.until(lambda: first.status() == second.status() == "stopped", what="held workers")
    agent.child(REPORTER)
    assert (notes.states(), notes.pats(), notes.status()) == ([], 0, "metadata: 0 of 2 workers")
    first.resume()
    wait.until(lambda: notes.status() == "metadata: 1 of 2 workers", what="the status")
    assert notes.states() == []
    second.resume()
    notes.wait_ready()
    site.boot().assert_served()


def test_the_watchdog_stops_while_every_worker_is_frozen(site):
    notes = site.enter_context(Notifications(f"@{new_id()}"))
    site.configure(metadata_workers=2, child_timeout=120)
    agent = units.start(site, MASTER_UNIT, prefix=notes.prefix)
    notes.wait_ready()
    first, second = agent.children(WORKER)
    first.suspend()
    wait.until(lambda: notes.status() == "metadata: 1 of 2 workers", what="the status")
    notes.wait_pat()
    second.suspend()
    wait.until(lambda: notes.status() == "metadata: 0 of 2 workers", what="the status")
    pats = notes.pats()
    time.sleep(2 * notes.WATCHDOG_SECONDS)
    assert notes.pats() == pats
    first.resume()
    notes.wait_pat()


def test_every_reload_is_announced_and_ends_in_ready(site, notes):
    site.configure(metadata_proxy_shared_secret="wrong")
    agent = units.start(site, MASTER_UNIT, prefix=notes.prefix)
    notes.wait_ready()
    vm = site.boot()
    assert vm.fetch().status == 403

    site.configure(metadata_workers="many")
    before = time.monotonic_ns() // 1000
    agent.signal(signal.SIGHUP)
    wait.until(lambda: "reload refused" in notes.status(), what="the refusal")
    assert "metadata_workers" in notes.status()
    assert notes.states() == RELOADED
    (stamp,) = (int(n[15:]) for n in notes.lines() if n.startswith("MONOTONIC_USEC="))
    assert before <= stamp <= time.monotonic_ns() // 1000

    site.configure(metadata_workers=2)
    agent.signal(signal.SIGHUP)
    notes.wait_ready(3)
    assert notes.states() == RELOADED + RELOADED[1:]
    wait.until(lambda: notes.status() == "metadata: 2 of 2 workers", what="the status")
    wait.until(lambda: vm.fetch().status == 200, what="the new secret")


def test_reporter_runs_as_its_own_systemd_unit(site, notes):
    site.configure(report_interval=INTERVAL)
    master = units.start(site, MASTER_UNIT, DROP_IN)
    reporter = units.start(site, REPORTER_UNIT, prefix=notes.prefix)
    notes.wait_ready()
    site.assert_one_heartbeat_each(INTERVAL)
    assert master.children(REPORTER) == []
    notes.wait_pat()

    reporter.signal(signal.SIGUSR1)
    for times, bad in enumerate([{"child_timeout": "soon"}, {"state_path": "/nonexistent"}], 2):
        site.configure(report_interval=2 * INTERVAL, **bad)
        reporter.signal(signal.SIGHUP)
        notes.wait_ready(times)
        assert next(iter(bad)) in notes.status()
    site.assert_one_heartbeat_each(INTERVAL)

    site.configure(report_interval=2 * INTERVAL)
    for process in master, reporter:
        process.signal(signal.SIGHUP)
    notes.wait_ready(4)
    assert notes.states() == ["READY=1"] + 3 * RELOADED[1:]
    assert "refused" not in notes.status()
    site.assert_one_heartbeat_each(2 * INTERVAL)
    notes.wait_pat()
    assert sum("start_flag" in report.state for report in site.neutron.reports) == 1
    assert reporter.stop() == 0


def test_of_two_reporters_one_reports_and_the_other_takes_over(site):
    site.configure(report_interval=INTERVAL)
    master = units.start(site, MASTER_UNIT)
    site.assert_one_heartbeat_each(INTERVAL)
    alone = units.start(site, REPORTER_UNIT)
    wait.until(lambda: "another reporter" in alone.output, 60, "the second reporter to stand by")
    site.assert_one_heartbeat_each(INTERVAL)
    master.master.suspend()  # So that it starts no replacement yet.
    master.child(REPORTER).kill()
    wait.until(lambda: "Neutron accepts" in alone.output, what="the second reporter to take over")
    master.master.resume()
    wait.until(lambda: "another reporter" in master.output, 60, "the new child to stand by")
    site.assert_one_heartbeat_each(INTERVAL)


def test_standalone_reporter_finds_the_masters_default_config_files(site):
    folder = site.folder / ".neutron/metadata-proxy.conf.d"
    folder.mkdir(parents=True)
    (folder / "bad.conf").write_text("[DEFAULT]\nchild_timeout = soon\n")
    site.configure()
    for unit in MASTER_UNIT, REPORTER_UNIT:
        process = units.start(site, unit, prefix=["env", f"HOME={site.folder}"])
        assert process.popen.wait(60) == os.EX_CONFIG
        assert "bad.conf, line 2" in process.output


def test_symlink_with_a_stock_agents_name_runs_that_service(site):
    link = site.folder / "neutron-metadata-agent"
    link.symlink_to(COMMAND)
    folder = site.folder / ".neutron/neutron-metadata-agent.conf.d"
    folder.mkdir(parents=True)
    (folder / "agent.conf").write_text("[agent]\nlog_agent_heartbeats = true\n")
    site.configure()
    argv = ["--config-file", site.config, "--log-dir", site.folder]
    agent = site.enter_context(Agent(*argv, command=link, prefix=["env", f"HOME={site.folder}"]))
    state = site.heartbeats(1)[0].state
    assert (state["binary"], state["configurations"]["log_agent_heartbeats"]) == (link.name, True)
    site.boot().assert_served()
    assert link.name in title(agent.child(WORKER))
    assert [log.name for log in site.folder.glob("*.log")] == [f"{link.name}.log"]
    assert not COMMAND.with_name(link.name).exists()


@pytest.mark.parametrize(
    ("services", "ending"), [("metadata", "metadata, and listens on {}"), ("dhcp", "dhcp")]
)
def test_the_first_line_names_a_socket_only_if_there_is_one(site, services, ending):
    site.configure()
    sealed = site.enter_context(Namespace())
    argv = "--config-file", site.config, "--services", services
    agent = site.enter_context(Agent(*argv, prefix=sealed.prefix))
    wait.until(lambda: f"metadata-proxy {__version__} " in agent.output, what="the line")
    assert f"{__version__} runs {ending.format(site.socket)}\n" in agent.output
