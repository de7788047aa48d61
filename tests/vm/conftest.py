"""Real machines, on the lab of the interop tests. Needs root."""

import pytest

pytest.register_assert_rewrite("tests.vm.host", "tests.vm.machine")

from tests.interop.conftest import cloud, lab  # noqa: E402, F401
from tests.vm.host import installed  # noqa: E402


@pytest.fixture(scope="session")
def installed_host(lab):  # noqa: F811
    with installed(lab) as host:
        yield host


@pytest.fixture
def host(installed_host):
    """The one VM that all tests share. pytest shows its journal when a test fails."""
    since = installed_host.run("date +%s")
    yield installed_host
    print(installed_host.run(f"journalctl --since @{since} | grep -v 'GET /' | tail -n 120"))
