"""The inventory that a sync builds from Neutron's records. The real calls run without a broker."""

import pytest

from metadata_proxy.demo import transport
from metadata_proxy.model.inventory import Inventory
from metadata_proxy.model.port_source import PortQuery
from metadata_proxy.sources.neutron import inventory
from metadata_proxy.sources.neutron.client import Rejected
from metadata_proxy.sources.neutron.port_finder import NeutronPortFinder
from tests.support.fake_neutron.compute_ports import HOST, PROVIDER, Neutron

VLAN = {"provider:network_type": "vlan", "provider:physical_network": "physnet1"}
TUNNEL = {"provider:network_type": "vxlan", "provider:physical_network": None}


class Cloud(Neutron):
    def call(self, method, arguments, seconds, request_id=""):
        return self.serve(method.name, arguments)

    def fetch(self, last=None, **options):
        return inventory.fetch(
            self, inventory.InventoryScope(HOST, **options), 1, last or Inventory()
        )

    def guest(self, network=None, **subnet_fields):
        network_id = self.add_network(**network or {})
        subnet = self.add_subnet(network_id, "10.0.0.0/24", **subnet_fields)
        return self.create_port(network_id, "10.0.0.5", device_id="vm"), subnet


@pytest.fixture
def cloud(tmp_path):
    with (made := Cloud(transport.url(tmp_path))).quiet():
        yield made


@pytest.mark.parametrize(
    ("network", "routed"),
    [
        (TUNNEL, False),
        (TUNNEL | {"shared": True}, False),
        (VLAN, False),
        (VLAN | {"shared": True}, True),
        (VLAN | {"router:external": True}, True),
        (PROVIDER, True),
        ({"segments": [VLAN, VLAN | {"provider:physical_network": "rack2"}]}, True),
        ({"segments": [TUNNEL, VLAN]}, False),
    ],
)
def test_without_a_router_only_a_providers_network_is_routed(cloud, network, routed):
    _, subnet = cloud.guest(network)
    cloud.guest(network, gateway_ip=None)
    assert cloud.fetch(routed_only=True).routed_subnets == ({subnet["id"]} if routed else set())


@pytest.mark.parametrize("network", [TUNNEL, PROVIDER])
@pytest.mark.parametrize(
    ("router", "routed"),
    [
        ({}, False),
        ({"external": True}, True),
        ({"external": True, "admin_state_up": False}, False),
        ({"external": True, "device_owner": "network:router_interface_distributed"}, True),
        ({"external": True, "device_owner": "network:ha_router_replicated_interface"}, True),
    ],
)
def test_a_router_must_have_an_external_gateway(cloud, network, router, routed):
    _, subnet = cloud.guest(network)
    cloud.add_router(subnet["network_id"], "10.0.0.1", **router)
    cloud.add_router(subnet["network_id"], "10.0.0.254", external=True)
    assert cloud.fetch(routed_only=True).routed_subnets == ({subnet["id"]} if routed else set())


def test_routers_cost_a_call_only_when_dns_depends_on_them(cloud):
    _, subnet = cloud.guest()
    cloud.add_router(subnet["network_id"], "10.0.0.1", external=True)
    dhcp = cloud.add_dhcp_port(subnet["network_id"], "10.0.0.2")
    assert [port.id for port in cloud.fetch().gateways] == [dhcp["id"]]
    assert len(cloud.calls) == 4
    cloud.fetch(routed_only=True)
    assert len(cloud.calls) == 4 + 5


@pytest.mark.parametrize(
    "damage",
    [
        {"mac_address": "fa-16-3e-00-00-03"},
        {"mac_address": None},
        {"fixed_ips": [{"subnet_id": "s", "ip_address": "10.0.0.256"}]},
        {"fixed_ips": None},
        {"dns_assignment": [{}]},
        {"extra_dhcp_opts": [{"opt_name": "mtu", "opt_value": "1", "ip_version": "four"}]},
    ],
)
def test_an_unusable_port_is_left_out_and_logged_once(cloud, damage, caplog):
    good, subnet = cloud.guest()
    network_id = subnet["network_id"]
    bad = cloud.create_port(network_id, "10.0.0.6"), cloud.add_dhcp_port(network_id, "10.0.0.2")
    last = cloud.fetch()
    for port in bad:
        cloud.change_port(port, **damage)
    found = cloud.fetch(last=last)
    assert (list(found.ports), found.gateways) == ([good["id"]], ())
    assert [each.id for each in found.unusable] == [port["id"] for port in bad]
    names = (
        NeutronPortFinder(cloud).find_ports(PortQuery(frozenset([network_id])), 1).result().ports
    )
    assert [port.id for port in names] == [good["id"]]
    assert [caplog.text.count(port["id"]) for port in bad] == [1, 1]


@pytest.mark.parametrize("damage", [{"gateway_ip": "fe80::1%eth0"}, {"cidr": None}])
def test_an_unusable_subnet_keeps_its_last_good_state(cloud, damage):
    (_, bad), (_, good) = cloud.guest(), cloud.guest()
    last = cloud.fetch()
    cloud.change_subnet(bad, **damage)
    cloud.change_subnet(good, gateway_ip="10.0.0.254")
    found = cloud.fetch(last=last)
    assert found.networks[bad["network_id"]] == last.networks[bad["network_id"]]
    assert found.networks[good["network_id"]].subnets[0].gateway == "10.0.0.254"
    assert [each.network_id for each in found.unusable] == [bad["network_id"]]
    assert cloud.fetch().networks[bad["network_id"]].subnets == ()


def test_an_unusable_network_keeps_its_last_good_state(cloud):
    network_id = cloud.guest()[0]["network_id"]
    last = cloud.fetch()
    cloud.change_network(network_id, mtu="large")
    assert cloud.fetch(last=last).networks == last.networks
    assert not cloud.fetch().networks[network_id].up


@pytest.mark.parametrize("reply", [None, {}, "ports"])
def test_a_reply_that_is_no_list_fails_the_sync(cloud, reply):
    cloud.get_ports = lambda filters: reply
    with pytest.raises(Rejected):
        cloud.fetch()
