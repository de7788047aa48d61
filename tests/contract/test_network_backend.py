"""Every NetworkBackend keeps the contract that the interface documents, with real servers."""

import contextlib
import tempfile
import uuid
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest

from metadata_proxy.agents.network import namespace, network_plan, settings
from metadata_proxy.agents.network.builtin import settings as builtin_settings
from metadata_proxy.agents.network.builtin.driver import BuiltinDriver
from metadata_proxy.agents.network.builtin.guest_server import GuestServer
from metadata_proxy.agents.network.dnsmasq.driver import DnsmasqDriver
from metadata_proxy.config import options
from metadata_proxy.config.settings import load
from metadata_proxy.model.network import Network
from metadata_proxy.model.port import DHCP_OWNER, FixedIp, Port
from metadata_proxy.privileged import CONTEXT
from tests.functional.compute.dns_peers import in_thread
from tests.lab import install
from tests.support import wait
from tests.support.agent import running
from tests.support.dhcp_clients import Namespace, offered
from tests.support.dhcp_samples import MAC, subnet

HOST = "node"
SERVED, WITHOUT_ADDRESS = subnet(1, "10.0.0.0/24"), subnet(2, "10.0.1.0/24")
WITHOUT_DHCP = subnet(3, "10.0.2.0/24", dhcp=False)


def dnsmasq(conf, stack):
    install.apt("dnsmasq-base")
    return DnsmasqDriver(settings.parse(conf), HOST).create_backend


def builtin(conf, stack):
    install.apt("nftables")
    server = GuestServer(builtin_settings.parse(conf), HOST, keeper=mock.Mock())
    stack.callback(lambda: [each.close() for each in server.sockets.take_all()])
    stack.enter_context(in_thread(server.serve()))
    return BuiltinDriver(server).create_backend


with_daemons = pytest.mark.parametrize("harness", [dnsmasq], indirect=True)


class Harness:
    """One network with a DHCP port and a guest's port, and the backend that serves it."""

    def __init__(self, host, folder, create_backend):
        self.host, self.folder = host, folder
        self.network = Network(str(uuid.uuid4()), (SERVED, WITHOUT_ADDRESS, WITHOUT_DHCP))
        self.namespace = Namespace(network_plan.namespace(self.network.id))
        self.dhcp_port = replace(
            self.port("10.0.0.2"),
            mac="fa:16:3e:00:00:02",
            owner=DHCP_OWNER,
            device_id=network_plan.device_id(HOST, self.network.id),
        )
        self.tap = f"tap{self.dhcp_port.id[:11]}"
        self.backend = create_backend(self.network.id, ())

    def port(self, address):
        return Port(str(uuid.uuid4()), self.network.id, MAC, (FixedIp(SERVED.id, address),))

    def apply(self, *ports, verify=False):
        return self.backend.apply(self.network, {each.id: each for each in ports}, verify=verify)

    def serve(self, address="10.0.0.5"):
        return self.apply(self.dhcp_port, self.port(address))

    def offer(self, seconds=10):
        return offered(self.host.ask(self.tap, MAC, seconds=seconds))

    def on_disk(self):
        return namespace.on_disk(self.folder / "dhcp")


@pytest.fixture(params=[dnsmasq, builtin])
def harness(request, monkeypatch):
    # The privileged calls run in this process, whose thread is in a sealed namespace.
    monkeypatch.setattr(CONTEXT, "client_mode", False)
    with contextlib.ExitStack() as stack:
        name = stack.enter_context(tempfile.TemporaryDirectory(prefix="mp-"))
        host = stack.enter_context(Namespace())
        (folder := Path(name)).chmod(0o755)
        ini = folder / "agent.ini"
        ini.write_text(f"[DEFAULT]\nstate_path = {folder}\ninterface_driver = linuxbridge\n")
        argv = ["--config-file", str(ini), "--services", "dhcp"]
        conf = load(argv, "metadata-proxy", options.MASTER).conf
        harness = Harness(host, folder, request.param(conf, stack))
        try:
            with host.inside():
                yield harness
        finally:
            harness.namespace.remove()


def test_apply_returns_only_the_subnets_that_are_served(harness):
    assert harness.apply(harness.port("10.0.0.5")) == set(), "there is no DHCP port yet"
    assert harness.serve() == {SERVED.id}
    assert harness.offer() == "10.0.0.5"


def test_change_is_served_when_apply_returns(harness):
    for address in "10.0.0.5", "10.0.0.6":
        harness.serve(address)
        assert harness.offer() == address


def test_a_deleted_port_is_not_served_when_apply_returns(harness):
    harness.serve()
    assert harness.apply(harness.dhcp_port) == {SERVED.id}
    assert harness.offer(seconds=0.3) is None


def test_server_without_its_device_is_unhealthy_until_the_next_apply(harness):
    backend = harness.backend
    assert backend.silent_server(with_proxy=False) is None
    harness.serve()
    assert (backend.is_healthy(), backend.silent_server(with_proxy=False)) == (True, "")
    assert backend.watched_devices() == [(harness.namespace.name, f"ns-{harness.tap[3:]}")]
    harness.host.ip(f"link delete {harness.tap}")
    assert not backend.is_healthy()
    assert backend.silent_server(with_proxy=False)
    assert harness.serve() == {SERVED.id}
    assert (backend.is_healthy(), harness.offer()) == (True, "10.0.0.5")


def test_server_without_its_address_is_unhealthy_until_it_is_verified(harness):
    harness.serve()
    harness.namespace.ip(f"address flush dev ns-{harness.tap[3:]} scope global")
    assert not harness.backend.is_healthy()
    harness.apply(harness.dhcp_port, harness.port("10.0.0.5"), verify=True)
    assert harness.backend.is_healthy()
    assert "10.0.0.2" in str(harness.namespace.show("address"))
    assert harness.offer() == "10.0.0.5"


def test_a_port_that_only_got_an_offer_has_no_lease(harness):
    port = harness.port("10.0.0.5")
    ports = {each.id: each for each in (harness.dhcp_port, port)}
    harness.apply(*ports.values())
    assert harness.offer() == "10.0.0.5"
    assert harness.backend.last_leases(harness.network, ports)[port.id].last_result is None
    assert harness.backend.newly_leased() == []


@with_daemons
def test_dead_server_is_unhealthy_until_it_is_revived(harness):
    harness.serve()
    assert harness.backend.is_healthy()
    [server] = [p for p in harness.namespace.processes() if p.pid in harness.backend.pids()]
    server.kill()
    wait.until(lambda: not running(server), what="the server to exit")
    assert not harness.backend.is_healthy()
    harness.backend.revive()
    assert harness.offer() == "10.0.0.5"


@with_daemons
def test_forced_restart_happens_at_the_next_apply(harness):
    harness.serve()
    backend, before = harness.backend, harness.backend.pids()
    backend.begin_pass(review=False, force_restart=True)
    assert backend.finish_restart() is None
    backend.begin_pass(review=False, force_restart=True)
    harness.serve()
    assert (backend.is_restart_deferred(), backend.finish_restart()) == (False, "")
    assert backend.pids() != before
    assert harness.offer() == "10.0.0.5"


def test_stop_leaves_only_the_record_on_disk_and_remove_leaves_nothing(harness):
    harness.serve()
    servers = harness.namespace.processes()
    assert [each.pid for each in servers] == harness.backend.pids()
    harness.backend.stop()
    harness.backend.stop()
    assert not any(map(running, servers))
    assert not harness.namespace.path.exists()
    assert not any(name.startswith("tap") for name in harness.host.devices())
    assert harness.on_disk() == {harness.network.id: {0}}
    harness.backend.remove()
    assert harness.on_disk() == {}
    assert not harness.backend.is_present()
