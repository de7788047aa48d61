"""An operator swaps the stock DHCP agent for ours, and back."""

import socket
import uuid

import pytest

from tests.lab import services
from tests.lab.dhcp_node import namespace
from tests.support import dhcp_probe, wait

OPTIONS = {"enable_isolated_metadata": True, "agent.report_interval": 1}
UNCHANGED = ("id", "agent_type", "binary", "topic", "host", "availability_zone", "configurations")


def test_agent_adopts_the_stock_agents_daemons_and_hands_them_back(dhcp_node, cloud):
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

    # Start afresh, so that the stock agent has to take over processes and files made by ours.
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


def swap_in_and_back(node, options, check):
    """Swap a running stock agent for ours and back, calling `check` with each one's kind."""
    check("stock")
    stock, node.agent = node.agent, None
    with stock:
        refused = node.launch("ours", options)
        assert refused.popen.wait(60) == 1
        assert f"neutron-dhcp-agent is running as pid {stock.pid}" in refused.output
        node.kill()
    for kind in "ours", "stock":
        node.start(kind, options)
        check(kind)
        node.kill()


@pytest.mark.long
def test_a_metadata_network_has_one_haproxy_whichever_agent_runs(dhcp_node, cloud):
    node, options = dhcp_node, OPTIONS | {"enable_metadata_network": True}
    node.start("stock", options)
    router = cloud.router()
    network_id = cloud.network("169.254.169.240/28", router=router, **node.zone).network_id
    node.wait_until_plugged(network_id)
    # The stock agent learns of the router only when it starts.
    node.kill()
    node.start("stock", options)

    def check(kind):
        name = router["id"] if kind == "stock" else network_id
        pid_file = node.dir / f"external/pids/{name}.pid.haproxy"

        def is_alone():
            pids = node.daemons(network_id, "haproxy")
            return pid_file.exists() and [*map(str, pids)] == pid_file.read_text().split()

        wait.until(is_alone, what=f"the haproxy of {kind}, and no other")
        config = (node.dir / f"ns-metadata-proxy/{name}.conf").read_text()
        assert f"X-Neutron-Router-ID {router['id']}" in config

    swap_in_and_back(node, options, check)


@pytest.mark.long
def test_a_flat_segment_has_one_dnsmasq_whichever_agent_runs(lab, dhcp_node, cloud):
    node, project = dhcp_node, {"project_id": uuid.uuid4().hex}
    node.start("stock", OPTIONS)
    network_id = cloud.create("network", **project, **node.zone)["id"]
    owned = {"network_id": network_id, **project}
    segment = cloud.create("segment", **owned, network_type="flat", physical_network=node.host)
    # An L2 agent's report would make this row.
    row = segment["id"], node.host
    services.sql(lab, f"INSERT INTO segmenthostmappings (segment_id, host) VALUES {row}")
    cloud.create("subnet", **owned, segment_id=segment["id"], ip_version=4, cidr="10.61.0.0/24")
    pids = []

    def check(kind):
        bound = {"device_owner": "compute:nova", "binding:host_id": node.host}
        port = cloud.create("port", **owned, **bound)
        node.wait_until_active(port["id"])
        address = port["fixed_ips"][0]["ip_address"]
        wire = node.wire(network_id)
        wait.until(lambda: wire.offered(port["mac_address"]) == address, what="an offer")
        pids.append(int((node.dir / f"dhcp/None/{network_id}/pid").read_text()))
        assert node.daemons(network_id) == pids[-1:]

    swap_in_and_back(node, OPTIONS, check)
    assert pids[0] == pids[1], "ours adopts it"


@pytest.mark.long
def test_a_disabled_agent_tears_down_what_stock_left(dhcp_node, cloud):
    node = dhcp_node
    node.start("stock", OPTIONS)
    network_id = cloud.network("10.31.0.0/24", **node.zone).network_id
    node.wait_until_plugged(network_id)
    wait.until(lambda: node.daemons(network_id), what="dnsmasq")
    node.kill()
    cloud.call("PUT", f"agents/{node.row()['id']}", {"agent": {"admin_state_up": False}})
    node.start("ours", OPTIONS)
    wait.until(lambda: node.ctl("networks")["networks"] == [], what="the teardown")
    assert not namespace(network_id).exists()
