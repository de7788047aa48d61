import pytest

from tests.lab import install
from tests.support import compute_host, etcd, running_client
from tests.support.calico_deployment import CalicoDeployment


@pytest.fixture(scope="session", autouse=True)
def _tools():
    install.apt(*compute_host.PACKAGES, *running_client.PACKAGES, *etcd.PACKAGES)


@pytest.fixture
def site():
    """A Calico host for one test. The test starts the agent itself."""
    with CalicoDeployment() as site:
        yield site


@pytest.fixture(scope="module")
def running(request):
    """A Calico host and an agent for a whole module, configured by the module's OPTIONS."""
    with CalicoDeployment() as site:
        site.start(**getattr(request.module, "OPTIONS", {}))
        site.wait_synced()
        yield site
