"""Stale, duplicate and bad values in etcd, with metadata served by the agent."""

import json

import pytest

from tests.support import wait
from tests.support.calico_deployment import ack, set_up, wait_offered
from tests.support.compute_host import METADATA_V6
from tests.support.deployment import assert_try_again, owner, past_503
from tests.support.running_client import RunningClient

OPTIONS = {"services": "metadata,dhcp", "metadata_request_deadline": 2}


def next_instance(site, port, name="second"):
    """Attach the port to a new instance, and leave the old endpoint behind as Calico does."""
    instance = site.nova.add_instance(name)
    whose = {"device_id": instance.id, "project_id": instance.project_id}
    return site.neutron.write_port(port, dns_assignment=[{"fqdn": f"{name}.test."}], **whose)


def boot(site, number):
    network = site.network(f"10.{number}.0.0/24")
    vm = set_up(site.boot(network, f"10.{number}.0.5", fqdn="first.test."))
    assert owner(past_503(vm.fetch)) == vm.port["device_id"]
    return vm


def test_a_guest_reads_its_own_metadata_over_ipv4_and_ipv6(running):
    vm = running.boot(running.network("10.1.0.0/24", "2001:db8::/64"), "10.1.0.5", "2001:db8::5")
    with RunningClient(vm, "dhclient", "eth0"):
        assert owner(past_503(vm.fetch)) == vm.port["device_id"]
        assert owner(vm.fetch(server=METADATA_V6)) == vm.port["device_id"]


def test_guests_with_one_address_on_two_networks_get_their_own(running):
    vms = [running.boot(running.network("10.2.0.0/24"), "10.2.0.5").configure() for _ in range(2)]
    assert [owner(past_503(vm.fetch)) for vm in vms] == [vm.port["device_id"] for vm in vms]


@pytest.mark.parametrize("stale", ["older", "rewritten"])
def test_a_new_tap_with_two_endpoints_gets_no_metadata_until_one_is_left(running, stale):
    number = 3 + (stale == "older")
    old = running.port(running.network(f"10.{number}.0.0/24"), f"10.{number}.0.5")
    new = next_instance(running, old)
    if stale == "rewritten":
        running.neutron.write_port(old)
    vm = set_up(running.plug(new))
    assert ack(vm)[12] == (b"second" if stale == "older" else b"host-10-3-0-5")
    assert_try_again(vm.fetch())
    running.neutron.delete_port(old)
    assert owner(past_503(vm.fetch)) == new["device_id"]
    assert ack(vm)[12] == b"second"


def test_a_guest_gets_nothing_of_its_ports_next_instance(running):
    vm = boot(running, 5)
    new = next_instance(running, vm.port)
    wait_offered(vm, None)
    assert vm.fetch().status == 404
    running.neutron.delete_port(vm.port)
    vm.unplug()
    successor = set_up(running.plug(new))
    assert owner(past_503(successor.fetch)) == new["device_id"]


def test_a_tap_with_two_endpoints_is_never_given_to_a_later_instance(running):
    stale = running.port(running.network("10.10.0.0/24"), "10.10.0.5")
    vm = set_up(running.plug(next_instance(running, stale)))
    assert ack(vm)[12] == b"second"
    next_instance(running, stale, "third")
    wait_offered(vm, None)
    syncs = running.metric("dhcp_syncs_total", "done")
    running.etcd.write(dict.fromkeys(map(running.neutron.endpoint_key, (stale, vm.port))))
    wait.until(lambda: running.metric("dhcp_syncs_total", "done") > syncs, what="a read")
    assert (vm.fetch().status, vm.wire.offered(vm.mac, 1)) == (404, None)


def test_a_guest_keeps_its_data_if_its_endpoint_is_the_newest(running):
    vm = boot(running, 6)
    next_instance(running, vm.port)
    wait_offered(vm, None)
    running.neutron.write_port(vm.port)
    wait_offered(vm, "10.6.0.5")
    assert (owner(past_503(vm.fetch)), ack(vm)[12]) == (vm.port["device_id"], b"first")


def test_two_ports_that_name_one_tap_are_not_served(running):
    vm = boot(running, 7)
    twin_id = vm.port["id"][:14] + "4000-8000-000000000000"
    twin = running.port(vm.port["network_id"], "10.7.0.6", id=twin_id, mac_address=vm.mac)
    wait_offered(vm, None)
    running.neutron.delete_port(twin)
    wait_offered(vm, "10.7.0.5")


def test_a_tap_that_appears_in_an_outage_is_not_claimed_from_memory(site):
    site.start(**OPTIONS)
    old = site.port(site.network("10.0.0.0/24"), "10.0.0.5")
    site.wait_saved(old)
    with site.cut_off():
        site.neutron.delete_port(old)
        vm = set_up(site.plug(new := next_instance(site, old)))
        assert_try_again(vm.fetch())
    assert owner(past_503(vm.fetch)) == new["device_id"]


def test_bad_values_cost_only_their_own_keys(running):
    vm, driver = boot(running, 8), running.neutron
    network = vm.port["network_id"]
    bad = [b"\xff", b"", b"[]", b"{}", b'{"spec": 1, "metadata": null}', b"[" * 100_000]
    values = {driver.endpoint_key(driver.new_port(network)): each for each in bad}
    values |= {driver.subnet_key({"id": f"bad-{n}"}): each for n, each in enumerate(bad)}
    elsewhere = driver.new_port(network, "10.8.0.7")
    moved = elsewhere | {"binding:host_id": "node-2"}
    values[driver.endpoint_key(elsewhere)] = driver.endpoint_value(moved)
    running.etcd.write(values)
    stranger, later = running.host.plug(elsewhere), running.boot(network, "10.8.0.6")
    assert (ack(vm)["address"], ack(later)["address"]) == ("10.8.0.5", "10.8.0.6")
    wait_offered(stranger, None)
    assert "its node is 'node-2'" in running.agent.output
    running.etcd.write(dict.fromkeys(values))


def test_a_subnet_that_goes_bad_keeps_its_last_good_value(running):
    vm = boot(running, 9)
    [subnet] = running.neutron.subnets_of(vm.port["network_id"])
    running.etcd.write({running.neutron.subnet_key(subnet): json.dumps({"cidr": "x"})})
    wait.until(lambda: subnet["id"] in running.agent.output, what="the warning")
    assert ack(vm)["address"] == "10.9.0.5"
    running.neutron.update_subnet(subnet)
