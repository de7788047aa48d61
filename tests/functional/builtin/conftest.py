import pytest

from tests.lab import install
from tests.support import dhcp_clients
from tests.support.network_node import Node
from tests.support.service_manager import ServiceManager

pytest.register_assert_rewrite("tests.functional.builtin.life_cycle")


@pytest.fixture(scope="session", autouse=True)
def _tools():
    install.apt("dnsmasq-base", "haproxy", "nftables", *dhcp_clients.PACKAGES)


@pytest.fixture
def node():
    """A node for one test, which starts its own agent."""
    with Node() as node:
        yield node


@pytest.fixture
def manager(node):
    """A stand-in for systemd, which starts and restarts the node's agent."""
    return node.enter_context(ServiceManager(node))


@pytest.fixture(scope="module")
def running(request):
    """A node and an agent for a whole module, configured by the module's OPTIONS."""
    with Node() as node:
        # If Neutron called the agent "new", the agent would sync again in the middle of a test.
        node.neutron.knows_agents = True
        node.start(dhcp_mode="builtin", **getattr(request.module, "OPTIONS", {}))
        node.wait_synced()
        yield node
