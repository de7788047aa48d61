import contextlib
import os

import pytest

from tests.functional.compute.dns_peers import Upstream
from tests.functional.compute.open_vswitch import add_bridge
from tests.lab import install
from tests.support import compute_host
from tests.support.host_deployment import HostDeployment
from tests.support.service_manager import ServiceManager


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
    with HostDeployment() as site:
        yield site


@pytest.fixture(scope="module")
def running(request):
    """A host and an agent for a whole module, configured by the module's OPTIONS."""
    with HostDeployment() as site:
        site.start(**getattr(request.module, "OPTIONS", {}))
        site.wait_synced()
        yield site


@pytest.fixture
def switch(site, monkeypatch):
    """Start Open vSwitch, and return a function that runs its commands.

    The daemons end with the host's namespace.
    """
    install.apt("openvswitch-switch")
    (folder := site.folder / "ovs").mkdir()
    for name in "RUN", "LOG", "DB", "SYSCONF":
        monkeypatch.setitem(os.environ, f"OVS_{name}DIR", str(folder))
    run = site.host.run
    run("ovsdb-tool", "create", folder / "conf.db")
    run("ovsdb-server", f"--remote=punix:{folder}/db.sock", "--detach", "--pidfile")
    run("ovs-vsctl", "--no-wait", "init")
    run("ovs-vswitchd", "--disable-system", "--detach", "--pidfile")
    add_bridge(run, "br-int")
    return run


@pytest.fixture
def manager(site):
    """A stand-in for systemd, which starts and restarts the site's agent."""
    return site.enter_context(ServiceManager(site))
