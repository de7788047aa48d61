"""Networks that Neutron moved while the agent was down, and how they differ from a wrong host."""

import json

import pytest

from metadata_proxy.agents.network import host_record, network_plan
from tests.support import wait
from tests.support.fake_neutron.dhcp_plugin import DHCP_OWNER, HOST


def record(node):
    return node.folder / "metadata-proxy.dhcp" / host_record.FILE


def served_then_stopped(node):
    node.start()
    network = node.network("10.0.0.0/24")
    port = node.port(network, "10.0.0.5")
    wait.until(record(node).exists, what="the saved name")
    wait.until(lambda: json.loads(record(node).read_text())["confirmed"] == HOST)
    assert node.agent.stop() == 0
    return network, port


def move(node, network, to):
    """Move a network as Neutron does: it sends no cast, and another agent takes the DHCP port."""
    [own] = node.neutron.ports(network, DHCP_OWNER)
    node.neutron.hosts[network] = to
    node.neutron.update_port(
        own["id"], device_id=network_plan.device_id(to, network), **{"binding:host_id": to}
    )


def test_networks_that_were_moved_away_are_torn_down(node):
    network, _ = served_then_stopped(node)
    assert json.loads(record(node).read_text())["format"] == 1
    move(node, network, "node-2")
    node.start()
    node.wait_gone(network)
    node.wait_synced()
    assert len(node.neutron.ports(network, DHCP_OWNER)) == 1, "it is the other agent's now"


@pytest.mark.parametrize("cause", ["failover", pytest.param("disabled", marks=pytest.mark.long)])
def test_moved_networks_are_torn_down_at_the_first_start_after_a_swap(node, cause):
    network, _ = served_then_stopped(node)
    record(node).unlink()
    if cause == "failover":
        move(node, network, "node-2")
        node.neutron.replies.append("revived")
    else:
        node.neutron.hosts[network] = None
    node.start()
    node.wait_gone(network)
    node.wait_synced()


@pytest.mark.long
@pytest.mark.parametrize("host", ["node-9", f"{HOST}.example.org"])
def test_wrong_host_at_a_swap_keeps_the_networks_at_every_start(node, host):
    network, port = served_then_stopped(node)
    record(node).write_text("{damaged")
    for replies in [], ["revived"]:
        node.neutron.replies += replies
        node.start(host=host)
        wait.until(lambda: f"host = {host} may be wrong" in node.agent.output)
        assert node.states() == {network: "held"}
        assert node.agent.stop() == 0
    node.assert_offered(port)
    assert len(node.neutron.ports(network, DHCP_OWNER)) == 1
