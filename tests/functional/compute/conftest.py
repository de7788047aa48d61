import contextlib

import pytest

from tests.functional.compute.dns_peers import Upstream
from tests.lab import install
from tests.support import compute_host
from tests.support.host_deployment import HostSite


@pytest.fixture(scope="session", autouse=True)
def _tools():
    install.apt(*compute_host.PACKAGES)


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def upstream(stack):
    return stack.enter_context(Upstream())


@pytest.fixture
def site():
    """A compute host for one test. The test starts the agent itself."""
    with HostSite() as site:
        yield site


@pytest.fixture(scope="module")
def running(request):
    """A host and an agent for a whole module, configured by the module's OPTIONS."""
    with HostSite() as site:
        site.start(**getattr(request.module, "OPTIONS", {}))
        site.wait_synced()
        yield site
