"""An operator swaps the stock DHCP agent for ours, and back."""

import socket

from tests.support import dhcp_probe, wait

OPTIONS = {"enable_isolated_metadata": True, "agent.report_interval": 1}
UNCHANGED = ("id", "agent_type", "binary", "topic", "host", "availability_zone", "configurations")


def test_ours_adopts_what_stock_started_and_stock_takes_it_back(dhcp_node, cloud):
    node = dhcp_node
    node.start("stock", OPTIONS)
    network = cloud.network("10.30.0.0/24", **node.zone)
    network_id, wire = network.network_id, node.wire(network.network_id)
    guests = []

    def boot_another():
        guests.append(guest := cloud.port(network, f"vm-{len(guests)}"))
        node.wait_until_active(guest.port_id)
        with wire.probe(guest.mac, seconds=30) as probe:
            assert probe.lease4()[1]["address"] == guest.ip

    def assert_all_keep_their_leases():
        for guest in guests:
            with wire.probe(guest.mac) as probe:
                reply = probe.ask4(dhcp_probe.REQUEST, {50: socket.inet_aton(guest.ip)})
            assert (reply[53][0], reply["address"]) == (dhcp_probe.ACK, guest.ip)

    def dhcp_ports():
        found = cloud.call("GET", f"ports?network_id={network_id}&device_owner=network:dhcp")
        return [(port["id"], port["fixed_ips"]) for port in found["ports"]]

    def row(started_after=""):
        def counted():
            found = node.row()
            is_new = found["started_at"] > started_after
            return is_new and found["configurations"]["ports"] == len(guests) + 1 and found

        return wait.until(counted, what="a report with every port", interval=0.2)

    boot_another()
    wait.until(lambda: node.daemons(network_id, "haproxy"), what="the stock agent's haproxy")
    stock, ports, pids = row(), dhcp_ports(), node.daemons(network_id)
    node.kill()

    agent = node.start("ours", OPTIONS)
    ours = row(started_after=stock["started_at"])
    assert {key: ours[key] for key in UNCHANGED} == {key: stock[key] for key in UNCHANGED}
    assert_all_keep_their_leases()
    boot_another()
    assert agent.stop() == 0
    assert node.daemons(network_id) == pids
    wait.until(lambda: len(node.daemons(network_id, "haproxy")) == 1, what="one haproxy")
    node.kill()

    # So that it is our own processes and files that stock has to take over.
    node.wipe()
    node.start("ours", OPTIONS)
    node.wait_until_plugged(network_id)
    node.kill()

    node.start("stock", OPTIONS)
    boot_another()
    assert_all_keep_their_leases()
    assert dhcp_ports() == ports
    for program in ("dnsmasq", "haproxy"):
        wait.until(lambda p=program: len(node.daemons(network_id, p)) == 1, what=f"one {program}")
