"""The metadata proxies that are compared. Each yields a Running."""

import contextlib
import hmac
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tests.benchmarks.load import Client
from tests.lab import config, install, services
from tests.lab.layout import LOOPBACK
from tests.support import compute_host, earlier_release
from tests.support import guest as guests
from tests.support.agent import Agent

_INSTANT_NOVA = """\
defaults
    mode http
    timeout client 60s
frontend nova
    bind {address}
    http-request return status 200 content-type text/plain string "{body}"
"""
# The headers of cloud-init's requests, besides Host and Connection.
_HEADERS = [
    ("user-agent", "Cloud-Init/22.4.2"),
    ("accept-encoding", "gzip, deflate"),
    ("accept", "*/*"),
]


@dataclass(frozen=True)
class Running:
    """`client(guest, by, paths)` makes a guest's load. `leader` leads the proxy's session.

    `log` is the file with its access log, if the benchmark is to count the lines.
    """

    leader: int
    client: Callable
    log: Path | None = None


def _on_socket(path, leader, log=None):
    def client(guest, by, paths):
        parts = guest.via(by) | {"headers": _HEADERS}
        return Client(str(path), [guests.request(guest.ip, p, **parts) for p in paths])

    return Running(leader, client, log)


def _options(lab, nova, workers):
    return {"nova_metadata_port": lab.port(nova), "metadata_workers": workers}


@contextlib.contextmanager
def _agent(lab, options, *argv, prefix=(), commit=None):
    """Yield an agent of this checkout or of `commit`, with its own folder, socket and log."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="mp-")))
        if commit:
            prefix = [*prefix, *stack.enter_context(earlier_release.unpacked(commit))]
        own = {"state_path": folder, "metadata_proxy_socket": folder / "socket"}
        overrides = config.write_ini(folder / "benchmark.ini", options | own)
        files = services.config_args(lab, "neutron.conf", "metadata_agent.ini")
        argv = *files, "--config-file", overrides, f"--log-file={folder / 'log'}", *argv
        agent = stack.enter_context(Agent(*argv, prefix=prefix))
        yield agent, folder
        agent.stop()


@contextlib.contextmanager
def ours(lab, nova="fake-nova", workers=1, commit=None, **options):
    with _agent(lab, _options(lab, nova, workers) | options, commit=commit) as (agent, folder):
        yield _on_socket(folder / "socket", agent.pid, folder / "log")


@contextlib.contextmanager
def stock(lab, nova="fake-nova", workers=1):
    """Run the stock agent. Its workers are threads, so one worker serves one request at a time."""
    try:
        services.restart_stock(lab, "stock-metadata", _options(lab, nova, workers))
        yield _on_socket(lab.metadata_socket, services.pid_of(lab, "stock-metadata"))
    finally:
        services.stop(lab, "stock-metadata")


@contextlib.contextmanager
def haproxy(lab):
    yield _on_socket(lab.passthrough_socket, services.pid_of(lab, "fake-nova"))


@contextlib.contextmanager
def none(lab, nova):
    """Run no proxy: the guests sign their own requests, which shows Nova's share of a boot."""

    def client(guest, by, paths):
        signature = hmac.new(lab.secret.encode(), guest.instance_id.encode(), "sha256").hexdigest()
        head = (
            f"HTTP/1.0\r\nX-Instance-ID: {guest.instance_id}\r\nX-Tenant-ID: {guest.project_id}\r\n"
            f"X-Instance-ID-Signature: {signature}\r\nX-Forwarded-For: {guest.ip}\r\n\r\n"
        )
        return Client((LOOPBACK, lab.port(nova)), [f"GET {path} {head}".encode() for path in paths])

    yield Running(services.pid_of(lab, nova), client)


def in_vm(vm, paths):
    """The load of a guest that asks the metadata address itself."""
    requests = [guests.request(None, path, headers=_HEADERS) for path in paths]
    return Client((compute_host.SERVER_V4, 80), requests, vm.inside)


@contextlib.contextmanager
def instant_nova(lab, host):
    """Run the stand-in for Nova on its usual port, but in the namespace `host`."""
    with tempfile.NamedTemporaryFile("w") as file:
        file.write(_INSTANT_NOVA.format(address=lab.address("fake-nova"), body="x" * 512))
        file.flush()
        with subprocess.Popen([*host.prefix, "haproxy", "-db", "-f", file.name]) as nova:
            try:
                yield
            finally:
                nova.kill()


@contextlib.contextmanager
def on_host(lab, fleet, commit=None):
    """Host mode, with each guest behind a tap. The instant Nova runs in the host's namespace."""
    install.apt(*compute_host.PACKAGES)
    with contextlib.ExitStack() as stack:
        host = stack.enter_context(compute_host.ComputeHost())
        host.relay(lab.port("rabbitmq"))
        stack.enter_context(instant_nova(lab, host))
        vms = {}
        for guest in fleet:
            port = {"id": guest.port_id, "network_id": guest.network_id, "mac_address": guest.mac}
            vms[guest] = host.plug(port).configure(guest.ip)
        options = _options(lab, "fake-nova", 1) | {"host": fleet[0].host, "dhcp_mode": "host"}
        agent, files = stack.enter_context(
            _agent(lab, options, "--services=metadata,dhcp", prefix=host.prefix, commit=commit)
        )
        host.wait_captured(*vms.values(), timeout=60)

        yield Running(agent.pid, lambda guest, by, paths: in_vm(vms[guest], paths), files / "log")
