from concurrent.futures import ThreadPoolExecutor

import pytest

pytest.register_assert_rewrite(
    *(f"tests.functional.{name}" for name in ("demo", "site", "dhcp.node", "host.site"))
)

from tests.functional.site import Site  # noqa: E402


@pytest.fixture
def site():
    """A cloud for one test, which starts its own agent."""
    with Site() as site:
        yield site


@pytest.fixture(scope="module")
def shared(request):
    """A cloud and an agent for a whole module, configured by the module's OPTIONS."""
    with Site() as site:
        site.start("--log-file", site.log_file, **getattr(request.module, "OPTIONS", {}))
        site.boot().wait_served()
        yield site


@pytest.fixture
def background():
    with ThreadPoolExecutor(256) as pool:
        yield pool
