"""The files in etc/, checked by the tools that read them."""

import gzip
import json
import re
import signal
import subprocess

import pytest

from metadata_proxy.config import options
from metadata_proxy.config.settings import load
from tests.lab import install
from tests.support import guest, units, wait
from tests.support.agent import COMMAND, WORKER
from tests.support.units import DROP_IN, ETC, MASTER_UNIT, OVN_UNIT, REPORTER_UNIT, SOCKET_UNIT

SAMPLE = ETC / "metadata-proxy.conf.sample"
STOCK_UNIT = "neutron-metadata-agent.service"


@pytest.fixture(scope="module", autouse=True)
def _tools():
    install.apt("systemd", "logrotate", "strace", "procps")


def run(*command):
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode == 0, done.stdout
    return done.stdout


@pytest.mark.parametrize("external", [False, True])
def test_systemd_finds_no_fault_in_the_units(tmp_path, external):
    names = [MASTER_UNIT, SOCKET_UNIT, REPORTER_UNIT, OVN_UNIT, units.CALICO_UNIT]
    for name in names:
        (tmp_path / name).write_text(units.text(name))
    # Loaded beside ours, so that an ordering cycle through it would show.
    (tmp_path / STOCK_UNIT).write_text("[Service]\nExecStart=/bin/true\n")
    if external:
        (tmp_path / f"{MASTER_UNIT}.d").mkdir()
        (tmp_path / f"{MASTER_UNIT}.d" / DROP_IN).write_text(units.text(DROP_IN))
    assert run("systemd-analyze", "verify", *(tmp_path / n for n in [*names, STOCK_UNIT])) == ""


@pytest.mark.parametrize("name", [MASTER_UNIT, REPORTER_UNIT])
def test_systemd_rates_the_sandbox_as_tight(name):
    command = ["systemd-analyze", "security", "--offline=true", "--threshold=20", "--json=short"]
    findings = json.loads(run(*command, ETC / "systemd" / name).splitlines()[0])
    passed = {finding["json_field"] for finding in findings if finding["set"]}
    assert {"UserOrDynamicUser", "NoNewPrivileges", "ProtectSystem"} <= passed


def test_the_units_fit_the_defaults_and_each_other():
    conf = load(["--config-file", "/dev/null", "--config-dir", "/dev/null"], "metadata-proxy").conf
    master, listener, reporter = map(units.settings, [MASTER_UNIT, SOCKET_UNIT, REPORTER_UNIT])
    assert listener["ListenStream"] == [conf.metadata_proxy_socket]
    assert listener["Backlog"] == [str(conf.metadata_backlog)]
    assert conf.state_path in master["ReadWritePaths"]
    assert int(master["WatchdogSec"][0]) > 4 * conf.child_timeout
    assert master["Conflicts"] == listener["Conflicts"] == [STOCK_UNIT]
    for key in "User", "Environment", "EnvironmentFile", "ReadWritePaths", "SystemCallFilter":
        assert master[key] == reporter[key]


def system_calls(name):
    if not name.startswith("@"):
        return {name}
    lines = run("systemd-analyze", "syscall-filter", name).splitlines()[1:]
    members = [line.strip() for line in lines if line.strip() and "#" not in line]
    return set().union(*map(system_calls, members))


def traced_calls(trace):
    """Return the names of the system calls in strace's output.

    When a process exits, the kernel kills its other threads, and strace can misread the number
    of the call that such a thread was entering. It prints that as an unknown call that never
    returned. An unknown call that did return is real, and is kept.
    """
    entered = set(re.findall(r"^\d+ +(\w+)\(", trace, re.MULTILINE))
    returned = set(re.findall(r"^\d+ +(?:<\.\.\. )?(\w+).*\) += [^?]", trace, re.MULTILINE))
    return {name for name in entered if name in returned or not name.startswith("syscall_0x")}


def test_an_unknown_call_counts_only_if_it_returned():
    trace = """\
7 syscall_0x5458(0x1, 0x2 <unfinished ...>
8 syscall_0x1c4(0x1, 0x2 <unfinished ...>
9 pause( <unfinished ...>
8 <... syscall_0x1c4 resumed>)      = 0
6 syscall_0x1c5(0x1, 0x2)           = -1 ENOSYS (Function not implemented)
7 <... syscall_0x5458 resumed>)     = ?
"""
    assert traced_calls(trace) == {"syscall_0x1c4", "syscall_0x1c5", "pause"}


def test_the_agent_does_nothing_that_its_sandbox_forbids(site):
    """Only a running systemd can apply the sandbox, so compare it with a trace of a whole life."""
    unit, trace = units.settings(MASTER_UNIT), site.folder / "trace"
    site.configure(log_dir=site.folder, nova_metadata_host="localhost")
    notes = site.enter_context(units.Notifications(site.folder / "notify"))
    # Python and stevedore write caches if they can, and do without if they cannot.
    prefix = [*notes.prefix, "PYTHONDONTWRITEBYTECODE=1", f"XDG_CACHE_HOME={site.folder}"]
    prefix += ["setpriv", "--no-new-privs"]
    prefix += ["--bounding-set=-all", "strace", "-DfqqI2", "-o", trace]
    agent = units.start(site, MASTER_UNIT, prefix=prefix)
    notes.wait_ready()
    site.boot().assert_served()
    wait.until(lambda: site.neutron.reports, 120, "a heartbeat")
    agent.child(WORKER).send_signal(signal.SIGUSR2)
    wait.until(lambda: "Guru Meditation" in agent.output, what="the report")
    agent.signal(signal.SIGHUP)
    notes.wait_ready(2)
    assert agent.stop() == 0
    text = trace.read_text()

    calls = traced_calls(text)
    assert {"capset", "execve", "memfd_create"} <= calls
    assert calls - set().union(*map(system_calls, unit["SystemCallFilter"])) == set()
    families = set(re.findall(r" socket(?:pair)?\((AF_\w+)", text))
    assert {"AF_UNIX", "AF_INET"} <= families <= set(unit["RestrictAddressFamilies"])
    assert "PROT_WRITE|PROT_EXEC" not in text
    assert not re.search(r"mprotect\(.*PROT_EXEC|CLONE_NEW", text)
    written = re.findall(r' openat\(AT_FDCWD, "([^"]+)", O_(?:WRONLY|RDWR)', text)
    written += re.findall(r' (?:mkdir|unlink|chmod)\("([^"]+)"', text)
    assert str(site.folder / "metadata-proxy.log") in written
    allowed = (str(site.folder), "/dev/shm", "/dev/null", "/proc/self/")
    assert [path for path in written if not path.startswith(allowed)] == []


def test_the_sample_config_is_current(tmp_path):
    generator, fresh = COMMAND.with_name("oslo-config-generator"), tmp_path / "sample"
    run(generator, "--config-file", ETC / "oslo-config-generator.conf", "--output-file", fresh)
    assert SAMPLE.read_text() == fresh.read_text(), "see etc/oslo-config-generator.conf"


def test_the_sample_config_loads_and_shows_the_defaults(tmp_path):
    def read(path):
        argv = ["--config-file", str(path), "--config-dir", "/dev/null"]
        settings = load(argv, "metadata-proxy", options.MASTER)
        assert settings.warnings == ()
        return {
            option.dest: (settings.conf[group] if group else settings.conf)[option.dest]
            for group, members in options.list_opts()
            for option in members
        }

    # A value in angle brackets is a description.
    text, count = re.subn(r"^#(\w+ =(?! <))", r"\1", SAMPLE.read_text(), flags=re.MULTILINE)
    assert count > 15
    (tmp_path / "all.conf").write_text(text)
    assert read(tmp_path / "all.conf") == read(SAMPLE)


def test_the_options_page_names_every_option():
    page = (ETC.parent / "docs/options.md").read_text()
    names = [option.dest for _, members in options.list_opts() for option in members]
    assert [name for name in names if f"`{name}`" not in page] == []


def test_logrotate_loses_no_line_under_load(site):
    site.start(log_dir=site.folder)
    log, rules, vm = site.folder / "metadata-proxy.log", site.folder / "rules", site.boot()
    text = (ETC / "logrotate/metadata-proxy").read_text()
    rules.write_text(text.replace("/var/log/neutron", str(site.folder)).replace("neutron", "root"))
    rules.chmod(0o644)

    def lines():
        packed = [gzip.decompress(path.read_bytes()) for path in site.folder.glob("*.gz")]
        plain = [path.read_bytes() for path in (log, log.with_suffix(".log.1")) if path.exists()]
        return sum(vm.network in line for line in b"".join(packed + plain).decode().splitlines())

    with guest.Load(vm.fetch, threads=2) as load:
        for _ in range(3):
            wait.until(lambda: log.exists() and vm.network in log.read_text(), what="a new log")
            assert run("logrotate", "--force", "--state", site.folder / "state", rules) == ""
    assert len(list(site.folder.glob("*.gz"))) == 2
    wait.until(lambda: lines() == len(load.outcomes), what="one line per request")


@pytest.mark.parametrize("name", [MASTER_UNIT, "metadata-proxy-dhcp.service"])
def test_the_units_start_after_neutrons_cleanup(name):
    cleanups = {f"neutron-{what}-cleanup.service" for what in ("ovs", "netns", "linuxbridge")}
    assert cleanups <= set(units.settings(name)["After"])


@pytest.mark.parametrize(
    ("running", "removes"), [("none", True), (OVN_UNIT, False), (units.CALICO_UNIT, False)]
)
def test_the_dhcp_units_stop_leaves_another_services_rules(tmp_path, running, removes):
    is_active = f"for unit; do [ $unit = {running} ] && echo active || echo inactive; done"
    stubs = {"systemctl": is_active, "nft": 'echo "$@"', "ovs-vsctl": ""}
    for name, script in (stubs | {"grep": 'exec /bin/grep "$@"'}).items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    argv = units.stop_post("metadata-proxy-dhcp.service")
    output = run("env", f"PATH={tmp_path}", "SERVICE_RESULT=success", "EXIT_STATUS=0", *argv)
    assert output == "delete table netdev metadata_proxy\n" * removes
