"""What guests and health see while etcd is away. test_source.py has the ways in which it fails."""

from tests.support import wait
from tests.support.calico_deployment import ack, set_up, wait_offered
from tests.support.deployment import owner, past_503

BOTH = "metadata,dhcp"


def test_known_guests_are_served_from_memory_and_from_disk(site):
    site.start(BOTH)
    network = site.network("10.0.0.0/24", "2001:db8::/64")
    vm = set_up(site.boot(network, "10.0.0.5", "2001:db8::5"))
    assert owner(past_503(vm.fetch)) == vm.port["device_id"]
    site.wait_for_saved_claims(1)

    def assert_served():
        assert ack(vm)["address"] == "10.0.0.5"
        assert vm.resolve("10.0.0.1", "host-10-0-0-5") == ["10.0.0.5"]
        vm.ip("link set eth0 down", "link set eth0 up")
        wait.until(lambda: vm.show("-6", "route", "show", "default"), what="a default route")
        set_up(vm)

    with site.etcd.first.stopped():
        wait.until(lambda: "etcd" in site.failing(), 60, "/readyz to blame etcd")
        assert owner(vm.fetch()) == vm.port["device_id"]
        assert_served()
        assert site.agent.stop() == 0
        site.start(BOTH)
        wait_offered(vm, "10.0.0.5")
        assert_served()
        assert site.health("/livez")[0] == 200
        assert "etcd" in site.failing()
    site.wait_synced()
    assert owner(past_503(vm.fetch)) == vm.port["device_id"]
    assert ack(site.boot(network, "10.0.0.6"))["address"] == "10.0.0.6"


def test_an_agent_that_starts_before_etcd_is_not_ready_until_it_has_read(site):
    vm = site.host.plug(site.port(site.network("10.0.0.0/24"), "10.0.0.5"))
    with site.etcd.first.stopped():
        site.start()
        wait.until(lambda: "waiting for etcd's list" in str(site.failing()), 60, "the reason")
    site.wait_synced()
    assert ack(vm)["address"] == "10.0.0.5"


def test_a_wrong_host_or_region_is_not_ready(site):
    site.host.plug(site.port(site.network("10.0.0.0/24"), "10.0.0.5"))
    site.start(**{"calico.openstack_region": "east"})
    wait.until(lambda: "check `host` and openstack_region" in str(site.failing()), 60)


def test_a_host_whose_guests_have_no_usable_subnet_says_so(site):
    site.start()
    vm = site.boot(network := site.network(), "10.0.0.5")
    wait.until(lambda: "etcd has no subnet under" in str(site.failing()), what="/readyz")
    [found] = site.ctl("guests", "--services", "dhcp")["guests"]
    assert (found["state"], "subnet for 10.0.0.5" in found["problem"]) == ("failing", True)
    assert f"Port {vm.port['id']} gets no lease" in site.agent.output
    subnet = site.neutron.new_subnet(network, "10.0.0.0/24")
    site.etcd.write({site.neutron.subnet_key(subnet): "{"})
    wait.until(lambda: subnet["id"] in str(site.failing()), what="/readyz to name the subnet")
    site.neutron.update_subnet(subnet)
    wait_offered(vm, "10.0.0.5")
    site.wait_synced()


def test_a_host_that_cannot_answer_arp_for_the_gateway_is_not_ready(site):
    site.start()
    vm = set_up(site.boot(site.network("10.0.0.0/24"), "10.0.0.5"))
    site.wait_synced()
    site.host.ip("route delete default")
    wait.until(lambda: "no route to the gateway 10.0.0.1" in str(site.failing()), what="/readyz")
    site.host.ip("route add 10.0.0.0/8 via 192.0.2.1")
    site.wait_synced()
    assert vm.resolve("10.0.0.1", "host-10-0-0-5") == ["10.0.0.5"]
