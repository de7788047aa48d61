"""An operator swaps the stock DHCP agent for the built-in mode, and back."""

import contextlib

import pytest

from tests.interop.test_dhcp import dhcp_ports, machine
from tests.interop.test_dhcp_swap import OPTIONS, UNCHANGED
from tests.support import wait
from tests.support.renewing_client import RenewingClient


@pytest.mark.long
def test_a_swap_and_a_roll_back_cost_no_guest_its_lease(dhcp_node, cloud):
    def boot():
        guest = cloud.port(network, f"vm-{len(clients)}")
        node.wait_until_active(guest.port_id)
        inside = stack.enter_context(machine(node, guest))
        clients.append(stack.enter_context(RenewingClient(inside, guest.ip, guest.ipv6)))

    def identity():
        row, ports = node.row(), dhcp_ports(cloud, network_id)
        kept = {key: row[key] for key in UNCHANGED if key != "configurations"}
        return kept, [(port["id"], port["fixed_ips"]) for port in ports]

    node, clients = dhcp_node, []
    # This only registers the zone, so that the stock agent finds both subnets when it starts.
    node.start("ours", OPTIONS)
    node.kill()
    network = cloud.network("10.32.0.0/24", "fd00:32::/64", **node.zone)
    network_id = network.network_id
    node.start("stock", OPTIONS)
    node.wait_until_plugged(network_id)
    with contextlib.ExitStack() as stack:
        boot()
        wait.until(lambda: node.daemons(network_id, "haproxy"), what="the stock agent's haproxy")
        before = identity()
        node.kill()

        agent = node.start("ours", OPTIONS | {"dhcp_mode": "builtin"})
        assert node.daemons(network_id) + node.daemons(network_id, "haproxy") == []
        clients[0].assert_renews()
        boot()
        assert identity() == before
        assert agent.stop() == 0
        node.kill()

        node.start("stock", OPTIONS)
        boot()
        for client in clients:
            client.assert_renews()
        assert identity() == before
        for program in "dnsmasq", "haproxy":
            wait.until(lambda p=program: len(node.daemons(network_id, p)) == 1, what=program)
