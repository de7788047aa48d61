"""Real machines, on the labs of the interop tests. Needs root."""

import pytest

pytest.register_assert_rewrite("tests.vm.host", "tests.vm.machine")

from tests.interop.conftest import cloud, lab  # noqa: E402, F401
from tests.lab import control  # noqa: E402
from tests.lab.layout import Lab  # noqa: E402
from tests.support import manual  # noqa: E402
from tests.vm.host import STOCK_AGENTS, UNITS, booted  # noqa: E402


@pytest.fixture(scope="session")
def ovn_lab():
    with control.for_run(Lab.from_environment(has_ovn=True)) as started:
        yield started


@pytest.fixture(scope="session")
def booted_host(lab):  # noqa: F811
    with booted(lab) as host:
        yield host


@pytest.fixture(scope="session")
def states_around_install(booted_host):
    """Install the package. Returns the units' states before and after that."""

    def states():
        names = "ActiveState", "InvocationID"
        units = STOCK_AGENTS + UNITS
        return {unit: [booted_host.show(unit, name) for name in names] for unit in units}

    before = states()
    booted_host.follow("Install the Debian package")
    return before, states()


@pytest.fixture(scope="session")
def installed_host(booted_host, states_around_install):
    return booted_host


@pytest.fixture
def host(installed_host):
    """The one VM that all tests share. pytest shows its journal when a test fails."""
    since = installed_host.run("date +%s")
    yield installed_host
    print(installed_host.run(f"journalctl --since @{since} | grep -v 'GET /' | tail -n 120"))


@pytest.fixture
def compute_host(host):
    """The host with nothing running, and configured for host mode as the manual says."""
    ini, defaults = "/etc/neutron/dhcp_agent.ini", "/etc/default/metadata-proxy-dhcp"
    host.stop_everything()
    host.run(f"printf '[DEFAULT]\\ndhcp_mode = host\\n' >>{ini}")
    host.write(defaults, manual.block("On a compute host", "ini"))
    yield host
    host.stop_everything()
    host.run(f"rm {defaults}; sed -i '/^dhcp_mode/d' {ini}")
