"""What Neutron's list of agents shows."""

import pytest

from tests.lab import services
from tests.lab.ovn_node import OURS, OVN_AGENT, PATIENCE, STOCK
from tests.support import agent, wait

ID, SB_CFG = "neutron:ovn-metadata-id", "neutron:ovn-metadata-sb-cfg"


def listed(node, agent_type="OVN Metadata agent"):
    """Whether each of the node's agents of this type is alive, by id."""
    rows = node.cloud.agents(host=node.name, agent_type=agent_type)
    return {row["id"]: row["alive"] for row in rows}


def wait_listed(node, expected):
    wait.until(lambda: listed(node) == expected, 90, f"the list {expected}", interval=0.5)


def key(node, name):
    words = "--if-exists", "get", "Chassis_Private", node.name, f'external_ids:"{name}"'
    return services.ovn_ctl(node.lab, "sb", *words).strip('"')


def test_we_are_alive_under_the_stock_agents_id_unless_the_worker_hangs(node):
    # The master would otherwise replace the worker before Neutron can miss it.
    node.configure({"child_timeout": 600, "agent.report_interval": 3})
    node.start_stock()
    [stock_id] = wait.until(lambda: listed(node), PATIENCE, "the stock agent", interval=0.5)
    node.sandbox.stop(STOCK)
    # We would keep an id that is there, and must also find it on a node that has none.
    keys = "Chassis_Private", node.name, "external_ids", f'"{ID}"', f'"{SB_CFG}"'
    services.ovn_ctl(node.lab, "sb", "remove", *keys)

    node.start_ours()
    assert wait.until(lambda: key(node, ID), what="our id", interval=0.2) == stock_id
    wait_listed(node, {stock_id: True})

    processes = node.sandbox.descendants(OURS)
    [worker] = (each for each in processes if "ovn-metadata worker" in agent.title(each))
    worker.suspend()
    wait_listed(node, {stock_id: False})
    assert listed(node, "OVN Controller agent") == {node.name: True}
    worker.resume()
    wait_listed(node, {stock_id: True})


@pytest.mark.long
def test_we_are_listed_once_the_ovn_agent_has_stopped(node):
    node.configure({"agent.extensions": "metadata", "agent.report_interval": 3})
    node.start_stock(OVN_AGENT)

    def has_answered():
        """Listing the agents makes Neutron ask who is alive. Neutron 24 never lists this one."""
        listed(node)
        return key(node, "neutron:ovn-neutron-agent-sb-cfg")

    wait.until(has_answered, PATIENCE, OVN_AGENT, interval=0.5)
    node.start_ours()
    node.sandbox.stop(OVN_AGENT)

    def has_replaced_it():
        left = [key(node, f"neutron:ovn-neutron-agent-{name}") for name in ("id", "sb-cfg")]
        return [*listed(node).values()] == [True] and not any(left)

    wait.until(has_replaced_it, 90, "our entry", interval=0.5)
    assert [*listed(node)] == [key(node, ID)]
