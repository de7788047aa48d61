"""Which of Neutron's fanout notifications cause a sync, and of which kind."""

from unittest import mock

import pytest

from metadata_proxy.model.inventory import Inventory
from metadata_proxy.model.port import FixedIp
from metadata_proxy.sources.neutron.change_filter import ChangeFilter
from metadata_proxy.sources.neutron.inventory import InventoryScope
from metadata_proxy.sources.neutron.parsing import DATA, parse_event
from tests.support import host_samples as samples
from tests.support.host_samples import NETWORK, SUBNET, numbered_id, port

ELSEWHERE = numbered_id(2000)
GUEST = port(5)
DHCP = port(2, "dhcp-1", owner="network:dhcp", fixed_ips=(FixedIp(SUBNET.id, "2001:db8::2"),))
ROUTER = port(1, "router", owner="network:router_interface")
GATEWAY = port(9, "router", owner="network:router_gateway", network_id=ELSEWHERE)

LOCAL = InventoryScope(samples.HOST)
VIA_ROUTERS = InventoryScope(samples.HOST, with_gateways=True)
ROUTED = InventoryScope(samples.HOST, routed_only=True)


def fanout(port, host="network-node", **changes):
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
    def __init__(self, scope=LOCAL, *gateways, **fields):
        self.inventory = samples.inventory(GUEST, gateways=gateways, **fields)
        self.sync = mock.Mock()
        observer = mock.Mock(inventory=lambda: self.inventory)
        self.filter = ChangeFilter(None, scope, lambda: observer, self.sync)

    def after(self, data, kind="Port"):
        self.sync.reset_mock()
        self.filter.on_event(parse_event(kind, data))
        return self.asked()

    def asked(self):
        return ",".join(name for name, *_ in self.sync.method_calls)


@pytest.mark.parametrize(
    "data",
    [
        fanout(GUEST, samples.HOST, admin_state_up=False),
        fanout(GUEST, samples.HOST, allowed_address_pairs=[{DATA: {"ip_address": "10.0.0.9"}}]),
        fanout(GUEST, samples.HOST, security={DATA: {"port_security_enabled": False}}),
        fanout(GUEST, "another-host"),
        fanout(port(6, network_id=ELSEWHERE), samples.HOST),
        {"id": GUEST.id},
    ],
)
def test_change_to_a_local_port_syncs_at_once_within_its_projects_limit(data):
    host = Listening()
    assert host.after(data) == "request"
    host.sync.request.assert_called_once_with(data.get("project_id", ""))


@pytest.mark.parametrize("scope", [LOCAL, VIA_ROUTERS, ROUTED])
@pytest.mark.parametrize(
    "data",
    [
        fanout(port(7)),
        fanout(port(7, owner="network:floatingip")),
        fanout(port(7, "another", owner="network:router_gateway")),
        fanout(port(7, owner="network:router_centralized_snat"), samples.HOST),
        fanout(port(7, owner="network:dhcp", network_id=ELSEWHERE), samples.HOST),
        fanout(DHCP, status="ACTIVE"),
        fanout(DHCP, device_id="reserved_dhcp_port"),
        fanout(DHCP, addresses=["2001:DB8:0::2"], mac_address=DHCP.mac.upper()),
        {"id": numbered_id(7)},
    ],
)
def test_what_changes_no_offer_is_dropped(scope, data):
    assert Listening(scope, DHCP).after(data) == ""


@pytest.mark.parametrize(
    ("kind", "data"),
    [
        ("Port", fanout(port(3, owner="network:dhcp"))),
        ("Port", fanout(DHCP, addresses=["10.0.0.3"])),
        ("Port", fanout(DHCP, mac_address="fa:16:3e:ff:ff:ff")),
        ("Port", fanout(DHCP, device_owner="")),
        ("Port", {"id": DHCP.id}),
        ("Subnet", {"id": SUBNET.id}),
        ("Subnet", {"id": numbered_id(1002), "network_id": NETWORK.id}),
        ("Network", {"id": NETWORK.id}),
    ],
)
def test_a_change_that_many_hosts_see_is_spread(kind, data):
    assert Listening(LOCAL, DHCP).after(data, kind) == "request_for_shared_change"


@pytest.mark.parametrize("kind", ["Subnet", "Network"])
def test_other_networks_are_dropped(kind):
    assert Listening().after({"id": ELSEWHERE, "network_id": ELSEWHERE}, kind) == ""


def test_routers_matter_only_where_they_are_fetched():
    asked = [Listening(scope).after(fanout(ROUTER)) for scope in (LOCAL, VIA_ROUTERS, ROUTED)]
    assert asked == ["", "request_for_shared_change", "request_for_shared_change"]
    assert Listening(VIA_ROUTERS, ROUTER).after(fanout(GATEWAY)) == ""
    assert Listening(ROUTED, ROUTER).after(fanout(GATEWAY)) == "request_for_shared_change"
    host = Listening(ROUTED, ROUTER, router_gateways=[GATEWAY])
    assert host.after(fanout(GATEWAY)) == host.after(fanout(ROUTER)) == ""
    assert host.after({"id": GATEWAY.id}) == "request_for_shared_change"
    assert host.after(fanout(ROUTER, device_id="another")) == "request_for_shared_change"


def test_event_during_a_sync_is_judged_again_against_the_new_inventory():
    host = Listening()
    host.inventory = Inventory()
    with host.filter.during_sync():
        assert host.after({"id": DHCP.id}) == host.after({"id": numbered_id(7)}) == ""
        host.inventory = samples.inventory(GUEST, gateways=[DHCP])
    assert host.asked() == "request_for_shared_change"
