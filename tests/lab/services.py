"""Starts and stops the lab's processes. Each service leads a session, recorded in a pid file."""

import contextlib
import getpass
import os
import signal
import socket
import subprocess
import time

from tests.lab import broker, config, processes
from tests.lab.layout import LISTENERS, LOOPBACK, QUORUM_VHOST, LabError

CORE = ("mariadb", "epmd", "rabbitmq", "fake-nova", "neutron-api", "neutron-rpc", "nova")
OVN = ("ovn-nb", "ovn-sb", "ovn-northd")
STOCK = ("stock-metadata", "stock-dhcp")
NAMES = (*OVN, *CORE, "quorum-rpc", "debug-nova", "caching-nova", *STOCK)
START_SECONDS = 240


def core(lab):
    """The services that are up whenever the lab is."""
    return (*OVN, "mariadb", "neutron-api", "nova") if lab.has_ovn else CORE


def config_args(lab, *names):
    return [f"--config-file={lab.etc / name}" for name in names]


def _command(lab, name):
    def gunicorn(application, environment=""):
        return [
            lab.nova_venv / "bin/gunicorn",
            f"--bind={lab.address(name)}",
            "--workers=1",
            "--threads=8",
            "--timeout=300",
            "--graceful-timeout=3",
            "--no-control-socket",
            f"lab_wsgi:load({application!r}, {environment})",
        ]

    def neutron(program, *files):
        return [program, *config_args(lab, "neutron.conf", *files)]

    unixctl = f"--unixctl={lab.run / name}.ctl"
    match name:
        case "ovn-nb" | "ovn-sb":
            remote = f"--remote=punix:{lab.run / name}.sock"
            return ["ovsdb-server", f"{lab.state / name}.db", remote, unixctl]
        case "ovn-northd":
            both = f"--ovnnb-db=unix:{lab.northbound}", f"--ovnsb-db=unix:{lab.southbound}"
            return ["ovn-northd", *both, unixctl]
        case "mariadb":
            return [
                "mariadbd",
                "--no-defaults",
                f"--user={getpass.getuser()}",
                f"--datadir={lab.mysql}",
                f"--bind-address={LOOPBACK}",
                f"--port={lab.port(name)}",
                f"--socket={lab.mysql_socket}",
                f"--init-file={lab.etc / 'init.sql'}",
                "--skip-name-resolve",
                "--max-connections=500",
                "--innodb-flush-log-at-trx-commit=0",
                "--innodb-buffer-pool-size=256M",
            ]
        case "epmd":
            return ["epmd"]
        case "rabbitmq":
            return [broker.BIN / "rabbitmq-server"]
        case "fake-nova":
            return ["haproxy", "-db", "-f", lab.etc / "haproxy.cfg"]
        case "neutron-api" if lab.has_ovn and (lab.venv / "bin/neutron-server").exists():
            # This release's WSGI application never connects to OVN, and its calls hang.
            return neutron("neutron-server", "server.ini")
        case "neutron-api" if (lab.venv / "bin/neutron-server").exists():
            # neutron-server would answer RPC too or, told not to, send no casts.
            where = f"--host={LOOPBACK}", f"--port={lab.port(name)}"
            return ["neutron-api", *where, "--", *config_args(lab, "neutron.conf", "server.ini")]
        case "neutron-api":
            return gunicorn("neutron.wsgi.api")
        case "nova":
            return gunicorn("nova.wsgi.metadata")
        case "debug-nova" | "caching-nova":
            files = f"nova-paste.ini;nova.conf;{name.removesuffix('-nova')}.ini"
            return gunicorn("nova.wsgi.metadata", f"OS_NOVA_CONFIG_FILES={files!r}")
        case "neutron-rpc":
            return neutron("neutron-rpc-server", "server.ini", "rpc-only.ini")
        case "quorum-rpc":
            return neutron("neutron-rpc-server", "server.ini", "quorum.ini")
        case "stock-metadata":
            return neutron("neutron-metadata-agent", "metadata_agent.ini", f"{name}.ini")
        case "stock-dhcp":
            return neutron("neutron-dhcp-agent", "dhcp_agent.ini", f"{name}.ini")
    raise LabError(f"no service is called {name}")


def _answers(port, request=None):
    with contextlib.suppress(OSError), socket.create_connection((LOOPBACK, port), 5) as peer:
        if request is None:
            return True
        peer.sendall(request)
        return b" 200 " in peer.recv(64)
    return False


def _ready(lab, name):
    if name in ("neutron-api", "nova", "debug-nova", "caching-nova"):
        return _answers(lab.port(name), b"GET / HTTP/1.0\r\n\r\n")
    if name in LISTENERS:
        return _answers(lab.port(name))
    if name == "ovn-northd":
        return "lock acquired" in log(lab, name)
    if name in OVN:
        with socket.socket(socket.AF_UNIX) as probe:
            return probe.connect_ex(f"{lab.run / name}.sock") == 0
    if vhost := {"neutron-rpc": "/", "quorum-rpc": QUORUM_VHOST}.get(name):
        queues = ("q-plugin", "q-reports-plugin")
        return all(broker.is_consumed(lab, queue, vhost) for queue in queues)
    if name == "stock-metadata":
        return lab.metadata_socket.exists()
    return "DHCP agent started" in log(lab, name)


def log(lab, name):
    """What the service has written since it last started."""
    return (lab.log / f"{name}.log").read_text(errors="replace")


def sql(lab, statements):
    """Run SQL on Neutron's database. No agent is notified."""
    client = ["mariadb", "--no-defaults", "-BN", f"--socket={lab.mysql_socket}", "neutron"]
    return subprocess.check_output(client, input=statements, text=True, timeout=120)


def ovn_ctl(lab, database, *argv):
    """Run ovn-nbctl or ovn-sbctl, for the database "nb" or "sb"."""
    where = f"--db=unix:{lab.run}/ovn-{database}.sock", "--timeout=600"
    return subprocess.check_output([f"ovn-{database}ctl", *where, *argv], text=True).strip()


def failure(lab, name, what):
    return LabError(f"{what}; {lab.log / name}.log ends:\n{log(lab, name)[-3000:]}")


def spawn(lab, argv, log_name):
    with open(lab.log / f"{log_name}.log", "ab") as output:
        return subprocess.Popen(
            argv,
            env=lab.environment(),
            cwd=lab.dir,
            start_new_session=True,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )


def pid_of(lab, name):
    """The service's pid, or None. The recorded start time guards against a reused pid."""
    try:
        pid, started = (lab.run / f"{name}.pid").read_text().split()
    except FileNotFoundError:
        return None
    return int(pid) if processes.start_time(pid) == started else None


def launch(lab, *names):
    """Start the services that are not running, without waiting for them."""
    for name in names:
        if pid_of(lab, name):
            continue
        if name in LISTENERS and _answers(lab.port(name)):
            raise LabError(f"port {lab.port(name)} is taken: set LAB_PORT_BASE")
        with contextlib.suppress(FileNotFoundError):
            (lab.log / f"{name}.log").replace(lab.log / f"{name}.log.1")
        if name == "stock-metadata":
            lab.metadata_socket.unlink(missing_ok=True)
        if name == "quorum-rpc":
            broker.add_vhost(lab, QUORUM_VHOST)
        pid = spawn(lab, _command(lab, name), name).pid
        (lab.run / f"{name}.pid").write_text(f"{pid} {processes.start_time(pid)}")


def start(lab, *names):
    """Start the services and wait until they serve. Also waits for ones already running."""
    launch(lab, *names)
    end = time.monotonic() + START_SECONDS
    for name in names:
        while not _ready(lab, name):
            if not pid_of(lab, name) or time.monotonic() > end:
                raise failure(lab, name, f"{name} did not start")
            time.sleep(0.1)


def restart_stock(lab, name, options):
    """Run a stock agent with `options` (see `config.write_ini`) on top of the lab's files."""
    stop(lab, name)
    config.write_ini(lab.etc / f"{name}.ini", options)
    start(lab, name)


def restart_neutron(lab, options=None):
    """Run the API and the RPC server with `options` on top of the usual ones."""
    for name in "neutron-api", "neutron-rpc":
        stop(lab, name)
    config.write_server(lab, options)
    start(lab, "neutron-api", "neutron-rpc")


def _signal_group(leader, number):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(leader, number)


def stop(lab, name):
    if leader := pid_of(lab, name):
        _signal_group(leader, signal.SIGCONT)
        os.kill(leader, signal.SIGTERM)
        # The servers that keep data get time to write it. The others have nothing to lose.
        end = time.monotonic() + (60 if name in ("mariadb", "rabbitmq") else 3)
        while pid_of(lab, name) and time.monotonic() < end:
            time.sleep(0.05)
        while members := processes.session(leader):
            for member in members:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(member.pid, signal.SIGKILL)
            time.sleep(0.05)
    (lab.run / f"{name}.pid").unlink(missing_ok=True)


def _running_pid(lab, name):
    if leader := pid_of(lab, name):
        return leader
    raise LabError(f"{name} is not running")


def freeze(lab, name):
    """Suspend a service, so that it keeps its sockets open and answers nothing."""
    _signal_group(_running_pid(lab, name), signal.SIGSTOP)


def thaw(lab, name):
    _signal_group(_running_pid(lab, name), signal.SIGCONT)
