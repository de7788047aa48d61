"""An operator switches from dnsmasq mode and back, while real clients renew their leases."""

import contextlib
import subprocess

import pytest

from tests.functional.builtin.life_cycle import (
    BUILTIN,
    V4,
    V6,
    WITH_METADATA,
    neutron_away,
    reload_and_wait,
    wait_offered,
    wait_saved,
)
from tests.functional.compute.test_handover import set_option
from tests.functional.network.test_metadata import boot, fetch
from tests.support import wait
from tests.support.dhcp_clients import DEVICE
from tests.support.network_node import bridge
from tests.support.renewing_client import RenewingClient
from tests.support.running_client import RunningClient


def test_a_switch_and_a_switch_back_cost_no_guest_its_lease(node, manager):
    def client(number):
        addresses = f"10.0.0.{number}", f"fd00:1::{number}"
        guest = node.guest(node.port(network, *addresses))
        return node.enter_context(RenewingClient(guest, *addresses))

    def switch(mode):
        set_option(node, "dhcp_mode", mode)
        assert manager.stop("restart") == 0
        manager.start(**WITH_METADATA, dhcp_mode=mode)
        node.wait_synced()

    def assert_served():
        for each in clients:
            each.assert_renews()
        udhcpc.wait_for_renewals()
        assert fetch(guest) == instance
        assert guest.resolve(node.server_address(network), "host-10-0-0-5") == ["10.0.0.5"]

    def files():
        return sorted(path.name for path in node.folder.rglob("*") if network in str(path))

    manager.start(**WITH_METADATA)
    network = node.network(V4, V6)
    guest, instance = boot(node, network, "10.0.0.4")
    udhcpc = RunningClient(node.guest(node.port(network, "10.0.0.3")), "udhcpc", DEVICE)
    clients = [client(5)]
    node.enter_context(udhcpc)
    # This guest does not renew in the built-in mode, so only dnsmasq's record of it exists.
    sleeper, leaver = client(6), node.port(network, "fd00:1::9")
    with node.wire(bridge(network)).probe(leaver["mac_address"]) as probe:
        assert [*probe.lease6()[1]["addresses"]] == ["fd00:1::9"]

    switch("builtin")
    assert node.daemons(network) == set()
    assert_served()
    expected = sorted([network, "interface", "leases", "network.json"])
    wait.until(lambda: files() == expected, what="dnsmasq's and haproxy's files to go")
    node.neutron.remove_port(leaver)
    heir = node.port(network, "fd00:1::9")
    clients.append(client(7))
    reload_and_wait(node)
    clients.append(client(8))

    switch("dnsmasq")
    assert len(node.daemons(network)) == 2
    clients.append(sleeper)
    assert_served()
    with node.wire(bridge(network)).probe(heir["mac_address"]) as probe:
        assert [*probe.lease6()[0]["addresses"]] == ["fd00:1::9"]


@pytest.mark.long
def test_dnsmasq_serves_until_neutron_answers_and_an_old_file_is_ignored(node):
    node.start(**BUILTIN)
    gone = node.port(network := node.network(V4), "10.0.0.5")
    wait_saved(node, gone)
    assert node.agent.stop() == 0
    node.neutron.remove_port(gone)
    node.start()
    port = node.port(network, "10.0.0.5")
    dnsmasq = node.daemon(network)
    assert node.agent.stop() == 0
    with neutron_away(node):
        node.start(**BUILTIN)
        wait.until(lambda: node.metric("dhcp_syncs_total", "failed") > 1)
        assert node.daemons(network) == {dnsmasq}
        node.assert_offered(port)
        assert node.ask(gone, seconds=0.5) is None
    node.wait_synced()
    assert node.daemons(network) == set()
    node.assert_offered(port)


@pytest.mark.long
def test_a_switch_needs_no_writable_disk(node):
    (disk := node.folder / "dhcp").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "none", disk], check=True)
    node.callback(subprocess.run, ["umount", "--lazy", disk], check=True)
    node.start()
    port = node.port(network := node.network(V4, V6), "10.0.0.5", "fd00:1::5")
    client = node.enter_context(RenewingClient(node.guest(port), "10.0.0.5", "fd00:1::5"))
    assert node.agent.stop() == 0
    # dnsmasq holds its lease file open, so only a new mount can be read-only.
    subprocess.run(["mount", "--bind", "-o", "ro", disk, disk], check=True)
    with contextlib.ExitStack() as read_only:
        read_only.callback(subprocess.run, ["umount", "--lazy", disk], check=True)
        node.start(**BUILTIN)
        node.wait_synced()
        assert node.daemons(network) == set()
        client.assert_renews()
    wait_saved(node, port)
    wait_offered(node, port)
    assert not node.file(network, "host").exists()
