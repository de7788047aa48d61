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
from tests.support import compute_host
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


@dataclass(frozen=True)
class Running:
    """`client(guest, by, paths)` makes a guest's load. `leader` leads the proxy's session."""

    leader: int
    client: Callable


def _on_socket(path, leader):
    def client(guest, by, paths):
        return Client(str(path), [guests.request(guest.ip, p, **guest.via(by)) for p in paths])

    return Running(leader, client)


def _options(lab, nova, workers):
    return {"nova_metadata_port": lab.port(nova), "metadata_workers": workers}


def _agent(lab, options, *argv, **more):
    overrides = config.write_ini(lab.etc / "benchmark.ini", options)
    files = services.config_args(lab, "neutron.conf", "metadata_agent.ini", overrides.name)
    return Agent(*files, f"--log-file={lab.log / 'metadata-proxy.log'}", *argv, **more)


@contextlib.contextmanager
def ours(lab, nova="fake-nova", workers=1, **options):
    with _agent(lab, _options(lab, nova, workers) | options) as agent:
        yield _on_socket(lab.metadata_socket, agent.pid)
        agent.stop()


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


@contextlib.contextmanager
def on_host(lab, fleet):
    """Host mode, with each guest behind a tap. The instant Nova runs in the host's namespace."""
    install.apt(*compute_host.PACKAGES)
    with contextlib.ExitStack() as stack:
        host = stack.enter_context(compute_host.ComputeHost())
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        host.relay(lab.port("rabbitmq"))
        text = _INSTANT_NOVA.format(address=lab.address("fake-nova"), body="x" * 512)
        (folder / "nova.cfg").write_text(text)
        nova = subprocess.Popen([*host.prefix, "haproxy", "-db", "-f", folder / "nova.cfg"])
        stack.enter_context(nova)
        stack.callback(nova.kill)
        vms = {}
        for guest in fleet:
            port = {"id": guest.port_id, "network_id": guest.network_id, "mac_address": guest.mac}
            vms[guest] = host.plug(port).configure(guest.ip)
        own = {"host": fleet[0].host, "dhcp_mode": "host", "state_path": folder}
        options = _options(lab, "fake-nova", 1) | own | {"metadata_proxy_socket": folder / "socket"}
        agent = _agent(lab, options, "--services=metadata,dhcp", prefix=host.prefix)
        stack.enter_context(agent)
        host.wait_captured(*vms.values(), timeout=60)

        def client(guest, by, paths):
            requests = [guests.request(None, path) for path in paths]
            return Client((compute_host.SERVER_V4, 80), requests, vms[guest].inside)

        yield Running(agent.pid, client)
        agent.stop()
