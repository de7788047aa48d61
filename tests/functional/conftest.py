from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.deployment import Deployment


@pytest.fixture
def site():
    """A cloud for one test, which starts its own agent."""
    with Deployment() as site:
        yield site


@pytest.fixture(scope="module")
def shared(request):
    """A cloud and an agent for a whole module, configured by the module's OPTIONS."""
    with Deployment() as site:
        site.start("--log-file", site.log_file, **getattr(request.module, "OPTIONS", {}))
        site.boot().wait_served()
        yield site


@pytest.fixture
def background():
    with ThreadPoolExecutor(256) as pool:
        yield pool
