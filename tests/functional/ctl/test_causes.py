"""Whenever a fault in the deployment makes a guest fail, `status` or `check` names the fault."""

import contextlib
import http.server
import json
import re
import shutil
import subprocess
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

import pytest

from tests.functional.ctl.deployments import (
    DhcpAlone,
    DnsmasqMode,
    HostMode,
    MetadataService,
    wait_healthy,
)
from tests.lab import install
from tests.support import compute_host, wait
from tests.support.agent import WORKER
from tests.support.fake_nova import raw_reply


@pytest.fixture(scope="module", autouse=True)
def _tools():
    install.apt("dnsmasq-base", "haproxy", "openvswitch-switch", *compute_host.PACKAGES)


@dataclass(frozen=True)
class Cause:
    """A fault, the guest's `step` that it breaks, and a pattern that `command` must print.

    The fault is either in the starting `options`, or made by `plant`. That is a context manager,
    entered once the agent is healthy, which removes the fault on exit. An option's value may be a
    function of the deployment.
    """

    deployment: type
    step: str
    command: str
    named: str
    options: dict = field(default_factory=dict)
    plant: Callable | None = None


def fail(*_, **__):
    raise RuntimeError("the database is down")


def raising(method):
    return lambda d: d.site.neutron.hook(method, fail)


@contextlib.contextmanager
def nova_down(d):
    with contextlib.ExitStack() as outage:
        with d.namespace.inside():  # Nova's next socket is made here.
            outage.enter_context(d.site.nova.outage())
        yield


@contextlib.contextmanager
def secret_changed(d):
    right, d.site.nova.secret = d.site.nova.secret, "rotated on the controllers only"
    yield
    d.site.nova.secret = right


@contextlib.contextmanager
def nova_fails_for_every_instance(d):
    class Always(dict):
        def get(self, instance_id):
            return instance_id and (lambda _: raw_reply(500))

    d.site.nova.faults = Always()
    yield
    d.site.nova.faults = {}


def another_http_service(d):
    with d.namespace.inside():
        server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), AnyPage)
    threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    d.callback(d.enter_context(server).shutdown)
    return server.server_port


class AnyPage(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(raw_reply(200, b"<html>It works</html>"))


@contextlib.contextmanager
def frozen_worker(d):
    (worker := d.site.agent.child(WORKER)).suspend()
    yield
    worker.resume()


@contextlib.contextmanager
def folder_in_the_sockets_place(d):
    def replace():
        d.site.socket.unlink(missing_ok=True)
        with contextlib.suppress(FileExistsError):  # The master recreated the socket first.
            d.site.socket.mkdir()
        return d.site.socket.is_dir()

    wait.until(replace)
    yield
    d.site.socket.rmdir()


def config_file(text):
    def write(d):
        (path := d.site.folder / "dnsmasq.conf").write_text(text)
        return path

    return {"dnsmasq_config_file": write}


def cannot_start(program):
    """Make a program fail to start. Its config test still passes, so only a start shows this."""

    @contextlib.contextmanager
    def plant(d):
        is_test = '[[ " $* " =~ " --test "|" --version "|" -c "|" -v " ]]'
        only_tests = f'{is_test} && exec {shutil.which(program)} "$@"'
        stub = d.stub(program, f"{only_tests}\necho no inotify instance is left >&2; exit 1")
        yield
        stub.unlink()

    return plant


class WithOldDnsmasq(DnsmasqMode):
    def start(self):
        real = shutil.which("dnsmasq")
        self.stub("dnsmasq", f'[ $1 = --version ] && echo Dnsmasq version 2.79 || exec {real} "$@"')
        super().start()


@contextlib.contextmanager
def unwritable_files(d):
    (folder := d.site.folder / "dhcp").mkdir(exist_ok=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", "ro", "none", folder], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


@contextlib.contextmanager
def failing_program(d, program):
    stub = d.stub(program, "echo the kernel refuses >&2; exit 1")
    yield
    stub.unlink()


@contextlib.contextmanager
def forwarder_silent(d):
    drop = f"udp dport {d.forwarder.port} drop; tcp dport {d.forwarder.port} drop"
    rules = f"table ip firewall {{ chain input {{ type filter hook input priority 0; {drop}; }}; }}"
    d.namespace.run("nft", rules)
    yield
    d.namespace.run("nft", "delete table ip firewall")


NO_SWITCH = "[ovs]\novsdb_connection = tcp:127.0.0.1:9\novsdb_timeout = 1"
WRONG_SECRET = {"metadata_proxy_shared_secret": "a typing error"}
M, D, H = MetadataService, DnsmasqMode, HostMode
CAUSES = {
    "a wrong secret": Cause(M, "metadata", "status", "secret", WRONG_SECRET),
    "a secret that Nova has changed": Cause(
        M, "metadata", "status", "secret", plant=secret_changed
    ),
    "Nova is down": Cause(M, "metadata", "status", "nova.*refused", plant=nova_down),
    "Nova fails for every instance": Cause(
        M, "metadata", "status", "nova.*500", plant=nova_fails_for_every_instance
    ),
    "another service on Nova's port": Cause(
        M,
        "metadata",
        "status",
        "not Nova's metadata API",
        {"nova_metadata_port": another_http_service},
    ),
    "TLS to a Nova without it": Cause(
        M, "metadata", "status", "nova.*SSL", {"nova_metadata_protocol": "https"}
    ),
    "a name for Nova that does not resolve": Cause(
        M, "metadata", "status", "nova.*nova.invalid", {"nova_metadata_host": "nova.invalid"}
    ),
    "Neutron's database is down": Cause(
        M,
        "metadata",
        "status",
        "neutron.*database is down",
        plant=lambda d: d.site.neutron.fault(fail),
    ),
    "a wrong control_exchange": Cause(
        M, "metadata", "status", "neutron.*no reply", {"control_exchange": "openstack"}
    ),
    "no broker": Cause(
        M, "metadata", "status", "broker", {"transport_url": "rabbit://a:b@127.0.0.1:9/"}
    ),
    "a frozen worker": Cause(
        M,
        "metadata",
        "status",
        "metadata.*no worker answers",
        {"child_timeout": 120},
        frozen_worker,
    ),
    "a folder in the socket's place": Cause(
        M, "metadata", "status", "socket", plant=folder_in_the_sockets_place
    ),
    "no dnsmasq_config_file": Cause(
        D, "lease", "check", "missing.conf", {"dnsmasq_config_file": "/missing.conf"}
    ),
    "a typing error in that file": Cause(
        D, "lease", "check", "bad option", config_file("bogus-option=1\n")
    ),
    "dnsmasq is told to answer nobody": Cause(
        D, "active", "check", "port=0", config_file("port=0\ndhcp-ignore=tag:!known\n")
    ),
    "an old dnsmasq": Cause(WithOldDnsmasq, "lease", "check", r"2\.79.*2\.81|2\.81.*2\.79"),
    "dnsmasq cannot start": Cause(
        D, "lease", "status", "dnsmasq.*inotify", plant=cannot_start("dnsmasq")
    ),
    "haproxy cannot start": Cause(
        D, "metadata", "status", "haproxy.*inotify", plant=cannot_start("haproxy")
    ),
    "no device can be made": Cause(
        D, "lease", "status", "ip .*kernel refuses", plant=lambda d: failing_program(d, "ip")
    ),
    "dnsmasq's files cannot be written": Cause(
        D, "lease", "status", "Read-only.*/dhcp/", plant=unwritable_files
    ),
    "no Open vSwitch at ovsdb_connection": Cause(
        D,
        "lease",
        "status",
        "127.0.0.1:9",
        {"interface_driver": "openvswitch", "sections": NO_SWITCH},
    ),
    "Neutron makes no DHCP port": Cause(
        D,
        "lease",
        "status",
        "create_dhcp_port.*database is down",
        plant=raising("create_dhcp_port"),
    ),
    "Neutron takes no report": Cause(
        D, "active", "status", "cannot report ports", plant=raising("dhcp_ready_on_ports")
    ),
    "a wrong secret behind haproxy": Cause(D, "metadata", "status", "secret", WRONG_SECRET),
    "no metadata agent behind haproxy": Cause(
        DhcpAlone, "metadata", "check", "metadata_proxy_socket"
    ),
    "a wrong host": Cause(
        H, "lease", "status", "host = node-1.example.org", {"host": "node-1.example.org"}
    ),
    "nft fails": Cause(
        H, "lease", "status", "nft.*kernel refuses", plant=lambda d: failing_program(d, "nft")
    ),
    "syncs fail": Cause(
        H, "lease", "status", "bulk_pull.*database is down", plant=raising("bulk_pull")
    ),
    "a wrong secret in host mode": Cause(H, "metadata", "status", "secret", WRONG_SECRET),
    "the forwarder is silent": Cause(H, "dns", "status", "forwarder", plant=forwarder_silent),
    "no forwarder": Cause(H, "dns", "check", "dnsmasq_dns_servers", {"dnsmasq_dns_servers": ""}),
    "dhcp_mode in a misspelt section": Cause(
        H,
        "lease",
        "check",
        "DEFUALT",
        {
            "dhcp_mode": "dnsmasq",
            "interface_driver": "null",
            "sections": "[DEFUALT]\ndhcp_mode = host",
        },
    ),
}


def complaints(deployment, command):
    """Return the problems that the command reports. For `status`, `/readyz` must fail too."""
    if not (found := deployment.ctl(command)):
        return ""
    if command == "check":
        return json.dumps([f for f in found["findings"] if f["level"] in ("warning", "error")])
    is_failing = not found["ok"] and deployment.site.health("/readyz")[0] == 503
    return str(found["failing"]) if is_failing else ""


@pytest.mark.parametrize("name", CAUSES)
def test_a_guest_fails_and_the_cause_is_named(name):
    cause = CAUSES[name]
    with cause.deployment() as deployment:
        deployment.start(
            **{k: v(deployment) if callable(v) else v for k, v in cause.options.items()}
        )
        if cause.plant:
            wait_healthy(deployment)
        succeeds, said = getattr(deployment, cause.step), []

        def fails_and_is_named():
            has_failed = not succeeds()
            said.append((has_failed, complaints(deployment, cause.command)))
            return has_failed and re.search(cause.named, said[-1][1])

        with cause.plant(deployment) if cause.plant else contextlib.nullcontext():
            deployment.boot()
            with contextlib.suppress(AssertionError):
                wait.until(fails_and_is_named, 60, interval=0.3)
            assert said[-1][0], "the guest does not fail"
            assert re.search(cause.named, said[-1][1])
            assert not succeeds()
        if cause.plant:
            wait.until(succeeds, 60, "the guest to be served again", interval=0.3)
            wait_healthy(deployment)


@pytest.mark.parametrize("kind", [M, D, H])
def test_without_a_cause_every_step_succeeds_and_none_is_named(kind):
    with kind() as deployment:
        deployment.start()
        deployment.boot()
        causes = [each for each in CAUSES.values() if each.deployment is kind]
        for step in {each.step for each in causes}:
            wait.until(getattr(deployment, step), 60, step, interval=0.3)
        wait_healthy(deployment)
        said = complaints(deployment, "check")
        assert [c.named for c in causes if c.command == "check" and re.search(c.named, said)] == []
