"""Brings a whole lab up and down."""

import contextlib
import fcntl
import os
import shutil
import signal
import subprocess
from pathlib import Path

from tests.lab import config, install, services
from tests.lab.layout import DATA_DIRS, LabError


@contextlib.contextmanager
def _job(lab, *argv):
    """Run a set-up command while the block runs, then wait for it to succeed."""
    with services.spawn(lab, argv, argv[0]) as process:
        try:
            yield
            if process.wait(600):
                raise services.failure(lab, argv[0], f"{argv[0]} failed")
        finally:
            process.kill()


def _run(lab, *argv):
    with _job(lab, *argv):
        pass


def _create_databases(lab):
    services.stop(lab, "mariadb")
    shutil.rmtree(lab.mysql)  # An interrupted migration cannot be resumed.
    _run(lab, "mariadb-install-db", "--no-defaults", "--skip-test-db", f"--datadir={lab.mysql}")
    services.start(lab, "mariadb")
    neutron = ["neutron-db-manage", *services.config_args(lab, "neutron.conf", "server.ini")]
    nova = ["nova-manage", *services.config_args(lab, "nova.conf")]
    with _job(lab, *neutron, "upgrade", "heads"):
        _run(lab, *nova, "api_db", "sync")
        _run(lab, *nova, "cell_v2", "map_cell0")
        _run(lab, *nova, "db", "sync")
        _run(lab, *nova, "cell_v2", "create_cell", "--name=cell1")


def _start_ovn(lab):
    for name in "ovn-nb", "ovn-sb":
        if not (database := lab.state / f"{name}.db").exists():
            _run(lab, "ovsdb-tool", "create", database, f"/usr/share/ovn/{name}.ovsschema")
        services.start(lab, name)
    services.launch(lab, "ovn-northd")


def up(lab):
    """Install what is missing and start the control plane."""
    if os.geteuid() != 0:
        raise LabError("the lab installs packages and makes network namespaces: run it as root")
    install.everything(lab)
    config.write_all(lab)
    if lab.has_ovn:
        _start_ovn(lab)
    else:
        services.start(lab, "epmd")
        services.launch(lab, "rabbitmq", "fake-nova")
    migrated = lab.mysql / "migrated"
    if not migrated.exists():
        _create_databases(lab)
        migrated.touch()
    services.start(lab, "mariadb", *(services.OVN if lab.has_ovn else ["rabbitmq"]))
    services.start(lab, *services.core(lab))


def down(lab):
    """Stop everything, even if one step fails. Databases and logs stay."""
    with contextlib.ExitStack() as steps:
        steps.callback(remove_dhcp_leftovers, lab)
        for name in services.NAMES:
            steps.callback(services.stop, lab, name)


def wipe(lab):
    """Delete a stopped lab's config, databases and logs. What was installed stays."""
    # The secret marks the directory as a lab's: LAB_DIR could name one with an etc/ of its own.
    if (lab.etc / "secret").exists():
        for name in DATA_DIRS:
            shutil.rmtree(lab.dir / name, ignore_errors=True)


def remove_dhcp_leftovers(lab):
    """dnsmasq and namespaces outlive a DHCP agent by design; remove this lab's."""
    for pid_file in [*lab.state.glob("dhcp/*/pid"), *lab.state.glob("external/pids/*")]:
        with contextlib.suppress(OSError, ValueError):
            pid = int(pid_file.read_text())
            if bytes(lab.state) in Path(f"/proc/{pid}/cmdline").read_bytes():
                os.kill(pid, signal.SIGKILL)
    for namespace in [*(f"qdhcp-{path.name}" for path in lab.state.glob("dhcp/*")), lab.fabric]:
        if Path("/run/netns", namespace).exists():
            subprocess.run(["ip", "netns", "delete", namespace], env=lab.environment(), check=True)
    shutil.rmtree(lab.state / "dhcp", ignore_errors=True)


def for_run(lab):
    """A fresh lab or, with LAB_KEEP=1, one that is used as it is found and left running."""
    if os.environ.get("LAB_KEEP") != "1":
        return fresh(lab)
    if not all(services.pid_of(lab, name) for name in services.core(lab)):
        up(lab)
    return _kept(lab)


@contextlib.contextmanager
def _kept(lab):
    """Yield a lab that stays up. SIGTERM must unwind, since agents lead their own sessions."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield lab
    finally:
        signal.signal(signal.SIGTERM, previous)


@contextlib.contextmanager
def fresh(lab):
    """A lab with empty databases for the length of the block. Its logs stay until the next."""
    lab.dir.mkdir(parents=True, exist_ok=True)
    with open(lab.dir / "in-use.lock", "a") as lock, contextlib.ExitStack() as stack:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise LabError(f"another run uses {lab.dir}: set LAB_DIR and LAB_PORT_BASE") from None
        if any(services.pid_of(lab, name) for name in services.NAMES):
            command = f"python -m tests.lab {'--ovn ' * lab.has_ovn}down"
            raise LabError(f"the lab in {lab.dir} is up: run `{command}`")
        # Services lead their own sessions, so only unwinding this block stops them.
        previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
        stack.callback(signal.signal, signal.SIGTERM, previous)
        stack.callback(down, lab)
        wipe(lab)
        up(lab)
        yield lab
