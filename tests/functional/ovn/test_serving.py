"""Guests with and without a tap get their own metadata under real OVN."""

import pytest

from tests.support import wait
from tests.support.compute_host import METADATA_V6, SERVER_V4
from tests.support.deployment import owner


def assert_served(vm):
    for server in SERVER_V4, METADATA_V6:
        assert owner(vm.fetch(server=server)) == vm.port["device_id"]


def test_guests_with_one_address_on_two_networks_get_their_own_data(running):
    vms = [running.boot(running.network("10.0.0.0/24"), "10.0.0.5") for _ in range(2)]
    for vm in vms:
        assert_served(vm)


def test_a_port_without_a_tap_is_served_through_the_localport(running):
    network = running.network("10.0.0.0/24")
    ports = [running.port(network, f"10.0.0.{last}") for last in (5, 6)]
    vms = [running.plug(port, f"vhu{port['id'][:11]}") for port in ports]
    for vm in vms:
        assert_served(vm)


def test_a_disabled_port_gets_nothing_until_it_is_enabled(running):
    vm = running.boot(running.network("10.0.0.0/24"), "10.0.0.5")
    running.northbound.update_port(vm.port, admin_state_up=False)
    wait.until(lambda: vm.mac not in running.host.rules(), what="the rules to go")
    with pytest.raises(OSError):  # noqa: PT011 - a timeout, or no answer to ARP
        vm.fetch(timeout=1)
    running.northbound.update_port(vm.port, admin_state_up=True)
    running.wait_redirected(vm)
    assert_served(vm)


def test_the_reporter_writes_the_stock_agents_keys(running):
    keys = wait.until(running.keys, what="the keys")
    assert keys["neutron:ovn-bridge"] == "br-int"
    running.central.nbctl("--wait=sb", "sync")
    nb_cfg = running.central.sbctl("get", "SB_Global", ".", "nb_cfg")
    wait.until(lambda: running.keys()["neutron:ovn-metadata-sb-cfg"] == nb_cfg)
