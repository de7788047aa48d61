"""Syslog, the journal and log files. The system's sockets are hidden behind the test's own."""

import signal
import struct

import pytest

from tests.lab import install
from tests.support import guest, units, wait
from tests.support.agent import LOG_WRITER, WORKER
from tests.support.units import DROP_IN, MASTER_UNIT, REPORTER_UNIT, Inbox

MOUNTS = """set -e
for name in null urandom; do touch "$0/dev/$name"; mount --bind "/dev/$name" "$0/dev/$name"; done
mount -n --rbind "$0/dev" /dev
mount -n --bind "$0/run" /run
exec "$@"
"""


@pytest.fixture
def private(site):
    """A prefix under which /dev and /run are the site's folders."""
    install.apt("mount")
    for name in "dev/shm", "run/systemd/journal":
        (site.folder / name).mkdir(parents=True)
    return ["unshare", "--mount", "--propagation=private", "sh", "-c", MOUNTS, site.folder]


@pytest.fixture
def journal(site, private):
    return site.enter_context(Inbox(site.folder / "run/systemd/journal/socket"))


def fields(datagram):
    """An entry in the binary form of journald's native protocol."""
    entry = {}
    while datagram:
        name, _, rest = datagram.partition(b"\n")
        (length,) = struct.unpack_from("<Q", rest)
        assert rest[8 + length : 9 + length] == b"\n"
        entry[name.decode()], datagram = rest[8 : 8 + length].decode(), rest[9 + length :]
    return entry


def first_with(inbox, text):
    return wait.until(
        lambda: next((each for each in inbox.datagrams() if text.encode() in each), None), 60, text
    )


def test_use_syslog_sends_lines_to_syslog(site, private):
    syslog = site.enter_context(Inbox(site.folder / "dev/log"))
    site.configure(use_syslog=True, syslog_log_facility="LOG_LOCAL3")
    agent = units.start(site, MASTER_UNIT, prefix=private)
    first_with(syslog, "Ready")
    vm = site.boot()
    vm.assert_served()
    line = first_with(syslog, vm.network).decode()
    assert line.startswith(f"<{19 * 8 + 6}>")  # local3.info
    assert " metadata-proxy: " in line
    assert f" {agent.child(WORKER).pid} INFO " in line


def test_use_journal_sends_entries_to_the_journal(site, private, journal):
    site.configure(use_journal=True)
    agent = units.start(site, MASTER_UNIT, prefix=private)
    first_with(journal, "Ready")
    vm = site.boot()
    vm.assert_served()
    entry = fields(first_with(journal, vm.network))
    assert vm.network in entry["MESSAGE"]
    assert (entry["PRIORITY"], entry["SYSLOG_IDENTIFIER"]) == ("6", "metadata-proxy")
    assert entry["REQUEST_ID"].startswith("req-")
    agent.child(WORKER).kill()
    assert fields(first_with(journal, "replacing it"))["PRIORITY"] == "4"
    assert vm.network not in agent.output


def test_standalone_reporter_logs_to_the_journal(site, private, journal):
    site.configure(use_journal=True)
    units.start(site, REPORTER_UNIT, prefix=private)
    entry = fields(first_with(journal, "No heartbeats"))
    assert entry["SYSLOG_IDENTIFIER"] == "metadata-proxy-reporter"


def test_a_missing_or_stalled_journal_stops_no_guest(site, private):
    site.configure(use_journal=True)
    units.start(site, MASTER_UNIT, prefix=private)
    site.heartbeats(1)
    vm = site.boot()
    vm.assert_served()
    journal = site.enter_context(Inbox(site.folder / "run/systemd/journal/socket"))
    # Nothing reads the socket yet, and the kernel queues at most 512 datagrams by default.
    with guest.Load(vm.assert_served, pause=0) as load:
        wait.until(lambda: len(load.outcomes) > 600, 90, "answers")
    later = site.boot()
    wait.until(
        lambda: later.fetch() and any(later.network.encode() in d for d in journal.datagrams()),
        what="the journal to catch up",
    )


def test_each_program_has_its_own_file_in_log_dir(site):
    site.configure(log_dir=site.folder)
    units.start(site, MASTER_UNIT, DROP_IN)
    units.start(site, REPORTER_UNIT)
    site.heartbeats(2)
    names = {path.name for path in site.folder.glob("*.log")}
    assert names == {"metadata-proxy.log", "metadata-proxy-reporter.log"}


def test_sigusr1_reopens_a_log_that_does_not_watch_its_file(site):
    logging_conf = site.folder / "logging.conf"
    logging_conf.write_text(
        "[loggers]\nkeys = root\n[handlers]\nkeys = file\n[formatters]\nkeys =\n"
        "[logger_root]\nlevel = INFO\nhandlers = file\n"
        f"[handler_file]\nclass = FileHandler\nargs = ('{site.log_file}',)\n"
    )
    agent = site.start(log_config_append=logging_conf)
    wait.until(lambda: "Ready" in site.log(), what="the first log")
    old = agent.child(LOG_WRITER)
    site.log_file.rename(site.folder / "old.log")
    agent.signal(signal.SIGUSR1)
    agent.child(LOG_WRITER, other_than=[old])
    vm = site.boot()
    vm.assert_served()
    wait.until(lambda: vm.network in site.log(), what="a line in the new log")


@pytest.mark.parametrize("named", [["neutron"], ["neutron", "metadata_proxy"]])
def test_a_logging_file_made_for_neutron_routes_our_lines_unless_it_names_them(site, named):
    keys = ",".join(named)
    text = f"[loggers]\nkeys = root,{keys}\n[handlers]\nkeys = {keys}\n[formatters]\nkeys =\n"
    text += "[logger_root]\nlevel = WARNING\nhandlers =\n"
    logs = [site.folder / f"{name}.log" for name in named]
    for name, log in zip(named, logs, strict=True):
        text += f"[logger_{name}]\nqualname = {name}\nlevel = INFO\nhandlers = {name}\n"
        text += f"[handler_{name}]\nclass = FileHandler\nargs = ('{log}',)\n"
    (site.folder / "logging.conf").write_text(text)
    agent = site.start(log_config_append=site.folder / "logging.conf")
    vm = site.boot()
    vm.assert_served()
    wait.until(lambda: logs[0].exists() and "Neutron accepts" in logs[0].read_text())
    assert agent.stop() == 0
    assert [log for log in logs if vm.network in log.read_text()] == logs[-1:]


def test_a_logging_file_whose_handler_cannot_open_falls_back_to_stderr(site):
    (site.folder / "logging.conf").write_text(
        "[loggers]\nkeys = root\n[handlers]\nkeys = file\n[formatters]\nkeys =\n"
        "[logger_root]\nlevel = INFO\nhandlers = file\n"
        f"[handler_file]\nclass = FileHandler\nargs = ('{site.folder}/missing/agent.log',)\n"
    )
    agent = site.start(log_config_append=site.folder / "logging.conf")
    vm = site.boot()
    vm.assert_served()
    wait.until(lambda: vm.network in agent.output, what="the line on stderr")
    assert "Cannot open the log" in agent.output
    assert "missing/agent.log" in agent.output
