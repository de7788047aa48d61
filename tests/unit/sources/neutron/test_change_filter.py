"""Which of Neutron's pushes cause a sync, and of which kind."""

from unittest import mock

import pytest

from metadata_proxy.model.inventory import Inventory
from metadata_proxy.model.port import FixedIp
from metadata_proxy.sources.neutron import inventory as inventories
from metadata_proxy.sources.neutron.change_filter import ChangeFilter
from metadata_proxy.sources.neutron.fanout import DATA
from tests.support import host_samples as samples
from tests.support.host_samples import NETWORK, SUBNET, numbered_id, port

ELSEWHERE = numbered_id(2000)
GUEST = port(5)
DHCP = port(2, "dhcp-1", owner="network:dhcp", fixed_ips=(FixedIp(SUBNET.id, "2001:db8::2"),))
ROUTER = port(1, "router", owner="network:router_interface")
GATEWAY = port(9, "router", owner="network:router_gateway", network_id=ELSEWHERE)

LOCAL = inventories.gateway_owners(with_gateways=False, routed_only=False)
VIA_ROUTERS = inventories.gateway_owners(with_gateways=True, routed_only=False)
ROUTED = [*inventories.gateway_owners(with_gateways=False, routed_only=True), GATEWAY.owner]


def pushed(port, host="network-node", **changes):
    addresses = changes.pop("addresses", [ip.address for ip in port.fixed_ips])
    return {
        "id": port.id,
        "network_id": port.network_id,
        "project_id": port.project_id,
        "device_owner": port.owner,
        "device_id": port.device_id,
        "mac_address": port.mac,
        "admin_state_up": True,
        "status": "DOWN",
        "fixed_ips": [{DATA: {"ip_address": each}} for each in addresses],
        "bindings": [{DATA: {"host": host}}],
    } | changes


class Listening:
    def __init__(self, owners=LOCAL, *gateways, **fields):
        self.inventory = samples.inventory(GUEST, gateways=gateways, **fields)
        self.sync = mock.Mock()
        self.hints = ChangeFilter(
            None, samples.HOST, owners, lambda: self.inventory, self.sync, mock.Mock()
        )

    def after(self, data, kind="Port"):
        self.sync.reset_mock()
        self.hints.on_event(kind, data)
        return self.asked()

    def asked(self):
        return ",".join(name for name, *_ in self.sync.method_calls)


@pytest.mark.parametrize(
    "data",
    [
        pushed(GUEST, samples.HOST, admin_state_up=False),
        pushed(GUEST, samples.HOST, allowed_address_pairs=[{DATA: {"ip_address": "10.0.0.9"}}]),
        pushed(GUEST, samples.HOST, security={DATA: {"port_security_enabled": False}}),
        pushed(GUEST, "another-host"),
        pushed(port(6, network_id=ELSEWHERE), samples.HOST),
        {"id": GUEST.id},
    ],
)
def test_a_change_to_a_port_of_ours_syncs_at_once_at_its_projects_cost(data):
    host = Listening()
    assert host.after(data) == "request"
    host.sync.request.assert_called_once_with(data.get("project_id", ""))


@pytest.mark.parametrize("owners", [LOCAL, VIA_ROUTERS, ROUTED])
@pytest.mark.parametrize(
    "data",
    [
        pushed(port(7)),
        pushed(port(7, owner="network:floatingip")),
        pushed(port(7, "another", owner="network:router_gateway")),
        pushed(port(7, owner="network:router_centralized_snat"), samples.HOST),
        pushed(port(7, owner="network:dhcp", network_id=ELSEWHERE), samples.HOST),
        pushed(DHCP, status="ACTIVE"),
        pushed(DHCP, device_id="reserved_dhcp_port"),
        pushed(DHCP, addresses=["2001:DB8:0::2"], mac_address=DHCP.mac.upper()),
        {"id": numbered_id(7)},
    ],
)
def test_what_changes_no_offer_is_dropped(owners, data):
    assert Listening(owners, DHCP).after(data) == ""


@pytest.mark.parametrize(
    ("kind", "data"),
    [
        ("Port", pushed(port(3, owner="network:dhcp"))),
        ("Port", pushed(DHCP, addresses=["10.0.0.3"])),
        ("Port", pushed(DHCP, mac_address="fa:16:3e:ff:ff:ff")),
        ("Port", pushed(DHCP, device_owner="")),
        ("Port", {"id": DHCP.id}),
        ("Subnet", {"id": SUBNET.id}),
        ("Subnet", {"id": numbered_id(1002), "network_id": NETWORK.id}),
        ("Network", {"id": NETWORK.id}),
    ],
)
def test_a_change_that_many_hosts_see_is_spread(kind, data):
    assert Listening(LOCAL, DHCP).after(data, kind) == "shared_change"


@pytest.mark.parametrize("kind", ["Subnet", "Network"])
def test_other_networks_are_dropped(kind):
    assert Listening().after({"id": ELSEWHERE, "network_id": ELSEWHERE}, kind) == ""


def test_routers_matter_only_where_they_are_fetched():
    asked = [Listening(owners).after(pushed(ROUTER)) for owners in (LOCAL, VIA_ROUTERS, ROUTED)]
    assert asked == ["", "shared_change", "shared_change"]
    assert Listening(VIA_ROUTERS, ROUTER).after(pushed(GATEWAY)) == ""
    assert Listening(ROUTED, ROUTER).after(pushed(GATEWAY)) == "shared_change"
    host = Listening(ROUTED, ROUTER, router_gateways=[GATEWAY])
    assert host.after(pushed(GATEWAY)) == host.after(pushed(ROUTER)) == ""
    assert host.after({"id": GATEWAY.id}) == "shared_change"
    assert host.after(pushed(ROUTER, device_id="another")) == "shared_change"


def test_an_event_during_a_fetch_is_judged_again_by_what_that_brings():
    host = Listening()
    host.inventory = Inventory()
    with host.hints.fetching():
        assert host.after({"id": DHCP.id}) == host.after({"id": numbered_id(7)}) == ""
        host.inventory = samples.inventory(GUEST, gateways=[DHCP])
    assert host.asked() == "shared_change"
