"""Real Open vSwitch. Its userspace datapath reads a tap before nftables, so flows must drop."""

import os

import pytest

from tests.functional.host import wire
from tests.functional.site import owner
from tests.lab import install
from tests.support import wait
from tests.support.compute_host import METADATA_V6, SERVER_V4
from tests.support.dhcp_clients import Guest

ADDRESS = "10.0.0.5"


@pytest.fixture
def switch(site, monkeypatch):
    """Runs Open vSwitch's commands. The daemons end with the namespace."""
    install.apt("openvswitch-switch")
    (folder := site.folder / "ovs").mkdir()
    for name in "RUN", "LOG", "DB", "SYSCONF":
        monkeypatch.setitem(os.environ, f"OVS_{name}DIR", str(folder))
    run = site.host.run
    run("ovsdb-tool", "create", folder / "conf.db")
    run("ovsdb-server", f"--remote=punix:{folder}/db.sock", "--detach", "--pidfile")
    run("ovs-vsctl", "--no-wait", "init")
    run("ovs-vswitchd", "--disable-system", "--detach", "--pidfile")
    run("ovs-vsctl", "add-br", "br-int", "--", "set", "Bridge", "br-int", "datapath_type=netdev")
    return run


def test_guests_are_served_and_nothing_leaks(site, switch):
    def flows():
        return sorted(switch("ovs-ofctl", "--no-stats", "dump-flows", "br-int").splitlines())

    switch("ovs-ofctl", "add-flow", "br-int", "cookie=7,priority=9,tcp,tp_dst=25,actions=drop")
    theirs = flows()
    port = site.port(site.network("10.0.0.0/24", "2001:db8::/64"), ADDRESS, "2001:db8::5")
    vm = site.host.plug(port, bridged=False)
    neighbour = site.enter_context(Guest("02:00:00:00:00:01", site.host))
    for each in vm, neighbour:
        switch("ovs-vsctl", "add-port", "br-int", each.outer)
    ours, others = wire.ours(vm.mac, ADDRESS), wire.not_ours(vm.mac, ADDRESS)
    assert wire.passing(vm, neighbour, ours) == set(ours)

    site.start(sections="[ovs]\ndatapath_type = netdev")
    wait.until(lambda: not wire.passing(vm, neighbour, ours), what="the flows", interval=0.2)
    assert wire.passing(vm, neighbour, others) == set(others)
    assert vm.lease("udhcpc").address == ADDRESS
    with vm.wire.probe(vm.mac) as probe:
        assert list(probe.lease6()[1]["addresses"]) == ["2001:db8::5"]
    assert vm.configure().resolve(SERVER_V4, "host-10-0-0-5") == [ADDRESS]
    for server in SERVER_V4, METADATA_V6:
        assert owner(vm.fetch(server=server)) == port["device_id"]

    # The port gets another number, as when it is plugged again.
    switch("ovs-vsctl", "del-port", vm.outer)
    switch("ovs-vsctl", "add-port", "br-int", vm.outer)
    wait.until(lambda: not wire.passing(vm, neighbour, ours), what="new flows", interval=0.2)

    assert site.agent.stop() == 0
    assert flows() == theirs
    assert " ERROR " not in site.agent.output
