"""One lab for the whole session: installed, started and stopped here. Needs root.

With LAB_KEEP=1 a running lab is reused, and left running.
"""

from dataclasses import dataclass

import pytest

pytest.register_assert_rewrite("tests.interop.node", "tests.interop.wiring")

from tests.interop.cloud_init import CloudInit  # noqa: E402
from tests.interop.node import Node  # noqa: E402
from tests.lab import control  # noqa: E402
from tests.lab.cloud import Cloud, Guest  # noqa: E402
from tests.lab.dhcp_node import DhcpNode  # noqa: E402
from tests.lab.layout import Lab  # noqa: E402

# The lab shares its processors with other tests, and can take longer than the default deadline.
# `fetch` gives up after 30 s, so the agent must answer before that. cloud-init waits only 10 s.
PATIENT = {"metadata_request_deadline": 28}


@dataclass(frozen=True)
class Twins:
    """Guests of two tenants, each behind its own router, with the same IPv4 and IPv6 subnets."""

    red: Guest
    blue: Guest


@pytest.fixture(scope="session")
def lab():
    with control.for_run(Lab.from_environment()) as lab:
        yield lab


@pytest.fixture(scope="session")
def cloud(lab):
    return Cloud(lab)


@pytest.fixture(scope="session")
def cloud_init(lab):
    return CloudInit(lab)


@pytest.fixture(scope="session")
def twins(cloud):
    guests = []
    for name in ("red", "blue"):
        network = cloud.network("192.168.0.0/24", "fd00:1ab::/64", cloud.router())
        guests.append(cloud.port(network, name, ip="192.168.0.10"))
    cloud.boot(guests)
    return Twins(*guests)


@pytest.fixture
def node(lab):
    """A node on which the test starts its own agent."""
    with Node(lab, PATIENT) as node:
        yield node


@pytest.fixture
def dhcp_node(lab):
    with DhcpNode(lab) as node:
        yield node


@pytest.fixture(scope="module")
def serving(lab, twins):
    """A node whose agent serves a whole module."""
    with Node(lab, PATIENT) as node:
        node.start()
        node.wait_until_served(twins.red)
        yield node
