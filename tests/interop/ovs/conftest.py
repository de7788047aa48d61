"""One set of nodes with Neutron's own L2 and L3 agents, for every test in this folder."""

import pytest

pytest.register_assert_rewrite(
    *(f"tests.interop.ovs.{name}" for name in ("busy_guests", "runbook", "servers"))
)

from tests.interop.ovs import servers  # noqa: E402
from tests.lab.ovs_node import OvsNodes  # noqa: E402


@pytest.fixture(scope="package")
def nodes(lab):
    with OvsNodes(lab) as nodes:
        servers.start_central(nodes.network)
        nodes.network.wait_for_row("DHCP agent")
        yield nodes


@pytest.fixture(scope="module")
def nova(cloud, nodes):
    with servers.Nova(cloud, nodes) as nova:
        yield nova
