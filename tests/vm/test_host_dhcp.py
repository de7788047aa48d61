"""metadata-proxy-dhcp.service under real systemd, sudo, rootwrap and Open vSwitch."""

import pytest

from tests.lab import ready
from tests.support.agent import DHCP_WORKER, HELPER, MASTER
from tests.vm.host import PATIENCE

pytestmark = pytest.mark.timeout(900)

UNIT, STOCK = "metadata-proxy-dhcp", "neutron-dhcp-agent"
SYNCED = "First sync: done"
INI = "/etc/neutron/dhcp_agent.ini"


@pytest.fixture(scope="module")
def guest(installed_host, lab, cloud):
    """Create a guest. The agent must run first, so that Neutron knows the host's zone."""
    host = installed_host
    if host.state(UNIT) != "active":
        host.follow("Swap DHCP in")
    host.wait_heartbeat("DHCP agent")
    network = cloud.network("10.43.0.0/24", availability_zone_hints=[host.name])
    guest = cloud.port(network, "client", host=host.name)
    cloud.boot([guest])
    assert ready.wait_until_active(lab, [guest.port_id], PATIENCE) == 0
    return guest


@pytest.fixture
def ours(host, guest):
    """Start our agent, and put the guest's port on the switch."""
    if host.state(UNIT) != "active":
        host.follow("Swap DHCP in")
    host.wait_logged(UNIT, SYNCED)
    with host.client(guest, "outer"):
        host.join_dhcp_port("outer", guest)
        yield host


def daemons(host, guest):
    """Return the daemons of the guest's network. Neutron may schedule other networks here."""
    found = {pid: t for pid, (_, t) in host.processes(UNIT).items() if guest.network_id in t}
    assert sorted(title.split()[0] for title in found.values()) == ["dnsmasq", "haproxy"]
    return set(found)


def own_processes(host):
    titles = {pid: title for pid, (_, title) in host.processes(UNIT).items()}
    return {pid for pid, title in titles.items() if title.split()[0] not in ("dnsmasq", "haproxy")}


def test_a_swap_serves_a_guest_from_a_namespace_that_the_host_sees(ours, guest):
    assert ours.state(STOCK) == "inactive"
    assert ours.lease() == guest.ip
    seen = ours.run(f"ip netns pids qdhcp-{guest.network_id}").split()
    assert set(map(int, seen)) == daemons(ours, guest)
    roots = [title for user, title in ours.processes(UNIT).values() if user == "root"]
    assert roots == [HELPER]
    assert ours.errors(UNIT) == []


@pytest.mark.parametrize("verb", ["reload", "restart"])
def test_dnsmasq_outlives_the_agents_processes(ours, guest, verb):
    before, old = daemons(ours, guest), ours.pids(UNIT, DHCP_WORKER) | ours.pids(UNIT, HELPER)
    syncs = ours.journal(UNIT).count(SYNCED) if verb == "reload" else 0
    ours.run(f"systemctl {verb} {UNIT}")
    ours.until(lambda: ours.journal(UNIT).count(SYNCED) > syncs, "the new worker to sync")
    assert daemons(ours, guest) == before
    assert not old & ours.processes(UNIT).keys()
    assert ours.lease() == guest.ip


def test_the_watchdog_replaces_a_frozen_master_and_spares_dnsmasq(ours, guest):
    kept, [master] = daemons(ours, guest), ours.pids(UNIT, MASTER)
    old = own_processes(ours)
    ours.run(f"kill -STOP {master}")
    ours.until(lambda: ours.pids(UNIT, MASTER) - {master}, "a new master")
    ours.wait_logged(UNIT, SYNCED)
    assert daemons(ours, guest) == kept
    assert not old & ours.processes(UNIT).keys()
    assert ours.lease() == guest.ip


def test_a_stop_leaves_only_the_daemons_and_they_serve(ours, guest):
    kept = daemons(ours, guest)
    ours.run(f"systemctl stop {UNIT}")
    assert (ours.state(UNIT), ours.show(UNIT, "Result")) == ("inactive", "success")
    ours.until(lambda: not own_processes(ours), "the helper to end")
    assert daemons(ours, guest) == kept
    assert ours.lease() == guest.ip


def test_both_services_come_back_after_a_reboot(host, guest):
    for heading in "Swap DHCP in", "Swap in":
        host.follow(heading)
    host.reboot()
    assert host.state(STOCK) == host.state("neutron-metadata-agent") == "inactive"
    host.wait_logged(UNIT, SYNCED)
    with host.client(guest, "outer"):
        host.join_dhcp_port("outer", guest)
        assert host.lease() == guest.ip
        assert host.instance_of_client() == guest.instance_id


def test_a_roll_back_hands_the_running_daemons_to_the_stock_agent(ours, guest):
    kept = daemons(ours, guest)
    ours.follow("Roll DHCP back")
    assert ours.state(STOCK) == "active"
    assert (ours.state(UNIT), ours.show(UNIT, "UnitFileState")) == ("inactive", "disabled")
    assert daemons(ours, guest) == kept


def test_host_mode_serves_a_guest(compute_host, cloud):
    host = compute_host
    guest = cloud.port(cloud.network("10.44.0.0/24"), "local", host=host.name)
    cloud.boot([guest])
    host.follow("On a compute host")
    with host.client(guest):
        assert host.lease() == guest.ip
        assert host.instance_of_client() == guest.instance_id
        host.run(f"systemctl restart {UNIT}")
        assert host.lease() == guest.ip
        assert host.instance_of_client() == guest.instance_id
    [worker] = host.pids(UNIT, DHCP_WORKER)
    host.run(f"kill -STOP {worker}; systemctl stop {UNIT}")
    assert "metadata_proxy" not in host.run("nft list tables")


def assert_nothing_is_left(host):
    assert host.show(UNIT, "NFileDescriptorStore") == "0"
    host.wait_for_no_leftovers()


def test_a_restart_keeps_the_waiting_requests_and_a_stop_removes_the_rules(compute_host, cloud):
    host = compute_host
    guest = cloud.port(cloud.network("10.45.0.0/24"), "waiting", host=host.name)
    cloud.boot([guest])
    host.follow("On a compute host")
    with host.client(guest):
        assert host.lease() == guest.ip
        assert host.instance_of_client() == guest.instance_id
        index = host.run("cat /sys/class/net/mp-stack/ifindex")
        with host.client_asks(guest):
            for verb in "reload", "restart":
                old = host.pids(UNIT, DHCP_WORKER)
                host.run(f"systemctl {verb} {UNIT}", timeout=300)
                host.until(lambda old=old: not old & host.pids(UNIT, DHCP_WORKER), "a new worker")
                host.until(lambda: host.state(UNIT) == "active", "the unit")
        assert host.run("cat /sys/class/net/mp-stack/ifindex") == index
        assert (host.show(UNIT, "NRestarts"), host.show(UNIT, "NFileDescriptorStore")) == ("0", "0")
        host.run(f"systemctl stop {UNIT}")
        assert (host.state(UNIT), host.show(UNIT, "Result")) == ("inactive", "success")
        assert_nothing_is_left(host)

        host.run(f"systemctl start {UNIT}")
        assert host.lease() == guest.ip
        try:
            host.run(f"echo 'child_timeout = soon' >>{INI}")
            assert not host.succeeds(f"systemctl restart {UNIT}")
        finally:
            host.run(f"sed -i '/^child_timeout = soon/d' {INI}")
        assert (host.state(UNIT), host.show(UNIT, "ExecMainStatus")) == ("failed", "78")
        assert_nothing_is_left(host)
