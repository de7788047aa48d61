"""The Debian package's life on a node: its installation, upgrades and removal, which comes last."""

import pytest

from tests.lab import ready
from tests.support.agent import MASTER
from tests.vm.host import PATIENCE, UNITS

pytestmark = pytest.mark.timeout(1800)

METADATA, DHCP, OVN = "metadata-proxy", "metadata-proxy-dhcp", "metadata-proxy-ovn"
POLICY = "/usr/sbin/policy-rc.d"
# What the earlier release's manual said to do after pip.
PLACE_EARLIER_FILES = """cd /opt/metadata-proxy
ln -sf /opt/metadata-proxy/bin/metadata-proxy-ctl /usr/local/bin/
cp etc/systemd/metadata-proxy* /etc/systemd/system/
install -m 644 etc/rootwrap.d/metadata-proxy.filters /etc/neutron/rootwrap.d/
systemctl daemon-reload"""


@pytest.fixture
def local_guest(compute_host, cloud):
    guest = cloud.port(cloud.network("10.49.0.0/24"), "local", host=compute_host.name)
    cloud.boot([guest])
    with compute_host.client(guest):
        yield guest


@pytest.fixture
def earlier_release(host):
    host.stop_everything()
    host.run(PLACE_EARLIER_FILES)
    yield
    host.stop_everything()
    host.run(
        "rm -f /etc/systemd/system/metadata-proxy* /usr/local/bin/metadata-proxy-ctl "
        "/etc/neutron/rootwrap.d/metadata-proxy.filters; systemctl daemon-reload"
    )


def installation_of(host, unit):
    """The folder from which the unit's master has loaded its compiled libraries."""
    [master] = host.pids(unit, MASTER)
    return host.run(f"grep -o '/[a-z/]*/metadata-proxy/' /proc/{master}/maps | sort -u")


def start_network_guest(host, lab):
    """A guest of an isolated network, on one VLAN with its DHCP port."""
    host.wait_heartbeat("DHCP agent")
    network = host.cloud.network("10.50.0.0/24", availability_zone_hints=[host.name])
    guest = host.cloud.port(network, "central", host=host.name)
    host.cloud.boot([guest])
    assert ready.wait_until_active(lab, [guest.port_id], PATIENCE) == 0
    return guest


def test_installing_starts_nothing_and_stops_nothing(states_around_install):
    before, after = states_around_install
    assert after == before
    assert [after[unit][0] for unit in UNITS] == ["inactive"] * len(UNITS)
    assert after["neutron-metadata-agent"][0] == after["neutron-dhcp-agent"][0] == "active"


def test_an_upgrade_restarts_only_what_runs_and_loses_no_request(compute_host, local_guest):
    host, guest = compute_host, local_guest
    # The metadata unit may run beside host mode only if that leaves it the socket.
    host.run("echo 'serve_routers = false' >>/etc/neutron/dhcp_agent.ini")
    try:
        host.follow("On a compute host")
        host.follow("Swap in")
        host.run("systemctl enable metadata-proxy-ovn")
        assert host.lease() == guest.ip
        before = {unit: host.show(unit, "InvocationID") for unit in UNITS}
        with host.client_asks(guest), host.load(guest):
            host.follow("Install the Debian package", folder="/root/next")
    finally:
        host.run("sed -i '/^serve_routers/d' /etc/neutron/dhcp_agent.ini")
    assert host.run("dpkg-query -Wf '${Version}' metadata-proxy").endswith(".1")
    restarted = [unit for unit in UNITS if host.show(unit, "InvocationID") != before[unit]]
    assert restarted == [METADATA, DHCP]
    assert [host.state(unit) for unit in UNITS] == ["active", "active", "active", "inactive"]


def upgrade_and_roll_back(host, guest, *units):
    def installations():
        return {installation_of(host, unit) for unit in units}

    def wait_ready():
        for services in {"metadata" if unit == METADATA else "dhcp" for unit in units}:
            check = f"metadata-proxy-ctl status --services {services}"
            host.until(lambda check=check: host.succeeds(check), "status to pass")

    assert installations() == {"/opt/metadata-proxy/"}
    host.follow("Move from the wheel to the Debian package", units=" ".join(units))
    assert installations() == {"/usr/lib/metadata-proxy/"}
    wait_ready()
    assert host.instance_of_client() == guest.instance_id
    assert host.run(f"systemctl is-enabled {' '.join(units)} | sort -u") == "enabled"
    host.follow("Return to the wheel", units=" ".join(units))
    assert installations() == {"/opt/metadata-proxy/"}


def test_a_network_node_upgrades_from_the_earlier_release_and_back(host, lab, earlier_release):
    host.run(f"systemctl enable --now {METADATA} {DHCP}", timeout=300)
    guest = start_network_guest(host, lab)
    with host.client(guest, "outer"):
        host.join_dhcp_port("outer", guest)
        assert host.lease() == guest.ip
        with host.client_asks(guest):
            upgrade_and_roll_back(host, guest, METADATA, DHCP)


def test_host_mode_upgrades_from_the_earlier_release_and_back(
    compute_host, local_guest, earlier_release
):
    """That release has no hand-over, so requests may fail in between. None gets a wrong answer."""
    host = compute_host
    host.run(f"systemctl enable --now {DHCP}", timeout=300)
    assert host.lease() == local_guest.ip
    with host.client_asks(local_guest, may_fail=True):
        upgrade_and_roll_back(host, local_guest, DHCP)


def test_a_removal_fails_while_a_service_that_may_not_be_stopped_is_starting(host):
    drop_in = f"/run/systemd/system/{OVN}.service.d/slow.conf"
    host.stop_everything()
    host.write(drop_in, "[Service]\nExecStartPre=/bin/sleep infinity\nTimeoutStartSec=infinity")
    host.write(POLICY, "#!/bin/sh\nexit 101")
    try:
        host.run(f"chmod +x {POLICY}; systemctl daemon-reload; systemctl start --no-block {OVN}")
        host.until(lambda: host.state(OVN) == "activating", "the unit to begin its start")
        said = host.run("! dpkg --remove metadata-proxy 2>&1", timeout=900)
        assert f"{OVN}.service still runs" in said
        assert host.run("dpkg-query -Wf '${db:Status-Status}' metadata-proxy") == "installed"
    finally:
        host.run(f"rm {POLICY} {drop_in}; systemctl stop {OVN}; systemctl daemon-reload")
        # A unit that is stopped during its start counts as failed.
        host.run(f"systemctl reset-failed {OVN} || true")


def test_a_removal_leaves_no_rule_or_device(host, lab):
    ini, override = "/etc/neutron/dhcp_agent.ini", f"/etc/systemd/system/{OVN}.service"
    host.stop_everything()
    host.run(f"printf '[DEFAULT]\\ndhcp_mode = builtin\\n' >>{ini}")
    host.follow("Swap in")
    host.follow("Swap DHCP in")
    guest = start_network_guest(host, lab)
    assert any("metadata_proxy_limits" in each for each in host.leftovers())

    host.run(f"systemctl stop {DHCP}; sed -i 's/= builtin/= host/' {ini}")
    with host.client(guest):
        host.run(f"systemctl start {DHCP}", timeout=300)
        assert host.lease() == guest.ip
        # A crash leaves the rules for the next agent, which here never comes.
        host.write(f"/run/systemd/system/{DHCP}.service.d/once.conf", "[Service]\nRestart=no")
        host.run(f"systemctl daemon-reload; kill -KILL {host.show(DHCP, 'MainPID')}")
        host.until(lambda: host.state(DHCP) == "failed", "the unit to fail")
        assert "table netdev metadata_proxy" in host.leftovers()

        # Enable the package's unit, then override it in /etc, as `install-files` would.
        host.run(f"systemctl enable {OVN}")
        host.write(
            override, "[Service]\nExecStart=/bin/true\n[Install]\nWantedBy=multi-user.target"
        )
        host.run("systemctl daemon-reload")

        host.follow("Remove the Debian package")
        host.wait_for_no_leftovers()
    assert f"{OVN}.service" in host.show("multi-user.target", "Wants").split()
    host.run(f"rm {override} /etc/systemd/system/*.wants/{OVN}.service; systemctl daemon-reload")
    assert [host.state(unit) for unit in UNITS] == ["inactive"] * len(UNITS)
    assert host.processes(METADATA) == {}
    places = "/usr /lib/systemd /etc/systemd /etc/neutron"
    assert host.run(f"find {places} -name '*metadata-proxy*'") == ""
    assert f"qdhcp-{guest.network_id}" in host.run("ip netns list")
