"""Running guests through an upgrade from an earlier commit's agent, on the state that it saved."""

import json

import pytest

from metadata_proxy.demo import transport
from tests.lab.running_guest import RunningGuest
from tests.support import earlier_release, wait
from tests.support.compute_host import METADATA_V6, SERVER_V4, SERVER_V6
from tests.support.deployment import owner, past_503

LEASES = {"dhcp_lease_duration": 120, "dhcp_renewal_time": 3}
ADDRESS = "10.0.0.5"


@pytest.fixture(scope="module")
def earlier():
    with earlier_release.unpacked() as prefix:
        yield prefix


def assert_served(running, name="host-10-0-0-5"):
    vm = running.vm
    assert vm.resolve(running.leases()[-1].resolvers[0], name) == [ADDRESS]
    assert owner(past_503(vm.fetch)) == vm.port["device_id"]
    # Clients that keep their first resolver still use the addresses from the earlier leases.
    for resolver in SERVER_V4, SERVER_V6:
        assert vm.resolve(resolver, name) == [ADDRESS]
    assert owner(vm.fetch(server=METADATA_V6)) == vm.port["device_id"]


@pytest.fixture
def guests(site, earlier):
    """Two tenants' guests with one address; only the first one's subnet has a DHCP port."""
    agent = site.start(prefix=earlier, **LEASES)
    networks = [site.network("10.0.0.0/24", "2001:db8::/64") for _ in range(2)]
    reserved = {"device_owner": "network:dhcp", "device_id": "reserved_dhcp_port"}
    site.neutron.create_port(networks[0], "10.0.0.2", **reserved, **{"binding:host_id": "other"})
    vms = [site.boot(each, ADDRESS, "2001:db8::5") for each in networks]
    guests = [site.enter_context(RunningGuest(vm)) for vm in vms]
    for running in guests:
        lease = running.leases()[0]
        assert (lease.server, lease.resolvers) == (SERVER_V4, [SERVER_V4])
        assert_served(running)
    site.wait_for_saved_claims(2)
    assert json.loads(site.saved.read_text())["version"] == 1
    return agent, guests


@pytest.mark.parametrize("ending", ["stopped", "killed"])
def test_guests_keep_their_leases_names_and_identities(site, guests, ending):
    agent, running = guests
    if ending == "stopped":
        assert agent.stop() == 0
    agent.close()
    site.start(**LEASES)
    site.wait_synced()
    for each in running:
        assert_served(each)
        each.renewed()
        # A rebind would mean that the server which the lease names had not answered.
        assert {lease.reason for lease in each.leases()[1:]} == {"RENEW"}
        assert_served(each)
    assert "Cannot use" not in site.agent.output


def test_the_saved_state_serves_them_without_neutron(site, guests):
    agent, running = guests
    assert agent.stop() == 0
    (nobody_there := site.folder / "empty").mkdir()
    site.start(transport_url=transport.url(nobody_there), **LEASES)
    for each in running:
        assert each.renewed().reason == "RENEW"
        assert_served(each)


def test_a_tap_keeps_its_instance_if_the_port_moves_during_the_upgrade(site, guests):
    agent, (moved, other) = guests
    assert agent.stop() == 0
    successor = site.nova.add_instance("successor")
    whose = {"device_id": successor.id, "project_id": successor.project_id}
    site.neutron.change_port(moved.vm.port, **whose)
    site.start(**LEASES)
    site.wait_synced()
    assert_served(other)

    def is_refused():
        """Until the first sync reports the move, the guest still reads its own data."""
        answer = past_503(moved.vm.fetch)
        assert answer.status == 404 or owner(answer) == moved.vm.port["device_id"]
        return answer.status == 404

    wait.until(is_refused, 60, "a 404", interval=0.1)


@pytest.mark.long
def test_the_earlier_agent_replaces_the_rules_of_a_killed_current_one(site, earlier):
    agent = site.start()
    vm = site.boot(site.network("10.0.0.0/24"), ADDRESS)
    assert vm.wire.offered(vm.mac, seconds=30) == ADDRESS
    agent.close()
    assert "chain over_limit" in site.host.rules()
    site.start(prefix=earlier)
    assert vm.wire.offered(vm.mac, seconds=60) == ADDRESS
    assert "chain over_limit" not in site.host.rules()
