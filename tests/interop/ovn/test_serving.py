"""Guests boot on OVN's lease, and read the real Nova's data through the agent."""

from dataclasses import dataclass

import pytest

from tests.interop import wiring
from tests.interop.ovn import asking
from tests.lab import ovn_node, services
from tests.lab.cloud import PUBLIC_KEY, Guest
from tests.lab.ovn_node import OvnNode
from tests.support import wait
from tests.support.compute_host import Vm


@dataclass(frozen=True)
class Server:
    guest: Guest
    vm: Vm


@pytest.fixture(scope="module")
def serving(lab):
    with OvnNode(lab) as node:
        node.host.relay(lab.port("nova"))
        node.start_ours()
        yield node


@pytest.fixture(scope="module")
def servers(cloud, serving, project):
    """By name. Red and blue belong to two tenants, and have the same address."""
    one, other = (
        cloud.network("192.168.0.0/24", "fd00:1ab::/64", project=each) for each in (project, None)
    )
    places = {"red": (one, 10), "blue": (other, 10), "tapless": (one, 11), "mover": (one, 12)}
    guests = [
        cloud.port(network, name, f"192.168.0.{last}", serving.name)
        for name, (network, last) in places.items()
    ]
    cloud.boot(guests)
    found = {
        g.hostname: Server(g, serving.boot(g, has_tap=g.hostname != "tapless")) for g in guests
    }
    serving.wait_ready()
    return found


@pytest.mark.parametrize("family", ["ipv4", "ipv6"])
@pytest.mark.parametrize("name", ["red", "blue", "tapless"])
def test_cloud_init_reads_its_own_instances_data(servers, cloud_init, name, family):
    guest = servers[name].guest
    found = cloud_init.read(wiring.Namespace(name=servers[name].vm.name), family)
    assert found["metadata"]["instance-id"] == guest.instance_id
    assert found["metadata"]["project_id"] == guest.project_id
    assert found["metadata"]["public_keys"] == {"lab": PUBLIC_KEY}
    assert found["userdata"] == guest.user_data
    assert found["ec2-metadata"]["local-ipv4"] == guest.ip


@pytest.mark.parametrize("name", ["red", "tapless"])
def test_a_disabled_port_gets_nothing_until_it_is_enabled(cloud, serving, servers, name):
    guest, vm = servers[name].guest, servers[name].vm
    asking.assert_served(vm)
    cloud.update("port", guest.port_id, admin_state_up=False)
    try:
        wait.until(lambda: vm.mac not in serving.host.rules(), what="the guest's rules to go")
        for server in asking.SERVERS:
            assert isinstance(asking.ask(vm, server, timeout=1.5), OSError)
        asking.assert_served(servers["blue"].vm)
    finally:
        cloud.update("port", guest.port_id, admin_state_up=True)
    for server in asking.SERVERS:
        asking.wait_served(vm, server)


def test_a_migrating_guest_is_served_on_the_target_before_its_binding_moves(
    lab, cloud, serving, servers, node
):
    guest, before = servers["mover"].guest, servers["mover"].vm
    node.host.relay(lab.port("nova"))
    node.start_ours()
    node.wait_ready()
    bindings = f"ports/{guest.port_id}/bindings"

    def is_bound_to(host):
        query = "--bare", "--columns=_uuid", "find", "Chassis", f"name={host.name}"
        binding = "get", "Port_Binding", guest.port_id, "chassis"
        return services.ovn_ctl(lab, "sb", *binding) == services.ovn_ctl(lab, "sb", *query)

    cloud.call("POST", bindings, {"binding": {"host": node.name}})
    cloud.update("port", guest.port_id, **{"binding:profile": {"migrating_to": node.name}})
    # While its memory is copied, the guest has a tap on the target but sends nothing there.
    after = node.plug(before.port)
    node.host.wait_captured(after)
    asking.assert_served(before)

    asking.assert_served(ovn_node.use_lease(after, before.last_lease))
    assert is_bound_to(serving)

    cloud.call("PUT", f"{bindings}/{node.name}/activate")
    serving.unplug(before)
    cloud.call("DELETE", f"{bindings}/{serving.name}")
    cloud.update("port", guest.port_id, **{"binding:profile": {}})
    wait.until(lambda: asking.assert_served(after) or is_bound_to(node), 60, "the binding to move")
    asking.assert_served(after)


@pytest.mark.long
def test_a_gateway_node_serves_a_bare_metal_or_sriov_port(lab, cloud, cloud_init, node, project):
    node.host.relay(lab.port("nova"))
    node.start_ours()
    node.vsctl("set", "Open_vSwitch", ".", "external_ids:ovn-cms-options=enable-chassis-as-gw")
    gateway = {"host": node.name, "agent_type": "OVN Controller Gateway agent"}
    wait.until(lambda: cloud.agents(**gateway), what="the gateway", interval=0.2)
    physical = {"provider:network_type": "flat", "provider:physical_network": "physnet"}
    network = cloud.network("10.4.0.0/24", project=project, **physical)
    guest = cloud.port(network, "external", host="elsewhere", **{"binding:vnic_type": "direct"})
    try:
        cloud.boot([guest])
        vm = node.host.plug(node.port(guest), bridged=False)
        node.host.ip(f"link set {vm.outer} down", f"link set {vm.outer} name cable up")
        node.vsctl("add-port", "br-ex", "cable")
        ovn_node.take_lease(vm)
        for family in "ipv4", "ipv6":
            found = cloud_init.read(wiring.Namespace(name=vm.name), family)
            assert found["metadata"]["instance-id"] == guest.instance_id
    finally:  # A physical network can have only one flat network.
        cloud.call("DELETE", f"ports/{guest.port_id}")
        cloud.call("DELETE", f"networks/{network.network_id}")
