import pytest

from tests.lab import install
from tests.support import ovn
from tests.support.ovn_deployment import OvnDeployment


@pytest.fixture(scope="session", autouse=True)
def _tools():
    install.apt(*ovn.PACKAGES)


@pytest.fixture
def site():
    """An OVN cloud for one test. The test starts the agent itself."""
    with OvnDeployment() as site:
        yield site


@pytest.fixture(scope="module")
def running(request):
    """An OVN cloud and an agent for a whole module, configured by the module's OPTIONS."""
    with OvnDeployment() as site:
        site.start(**getattr(request.module, "OPTIONS", {}))
        site.wait_synced()
        yield site
