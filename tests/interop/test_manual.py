"""Runs the task pages' commands against real Neutron, and compares their output with the pages'."""

import pytest

from tests.interop.node import Node
from tests.lab import config, install
from tests.lab.dhcp_node import DhcpNode
from tests.lab.layout import LOOPBACK
from tests.support import compute_host, manual, wait
from tests.support.agent import Agent
from tests.support.compute_host import ComputeHost

# `check` would warn of the stock agents that other tests run on this machine.
OWN_PROCESS_LIST = ("unshare", "--pid", "--fork", "--mount-proc")
PATIENCE = 90


def write_config(lab, node, **metadata_options):
    """Give the node the files that the pages name, and return the agent's arguments for them."""
    common = {"host": node.host, "transport_url": lab.transport_url, "state_path": node.dir}
    metadata = {
        "nova_metadata_host": LOOPBACK,
        "nova_metadata_port": lab.port("nova"),
        "metadata_proxy_shared_secret": lab.secret,
    }
    (node.dir / "etc").mkdir()
    files = (
        config.write_ini(node.dir / "etc/neutron.conf", common),
        config.write_ini(node.dir / "etc/metadata_agent.ini", metadata | metadata_options),
    )
    return [f"--config-file={file}" for file in files]


def shell_on(lab, node, prefix=()):
    names = {"/var/lib/neutron": node.dir, f"{LOOPBACK}:8775": lab.address("nova")}
    # Neutron 24 cannot list its agents over RPC, so `check` has only a note about the host.
    ignored = r"\w+ host " if lab.neutron_release.startswith("24.") else None
    return manual.Shell(node.dir / "etc", manual.openstack_environment(lab), names, prefix, ignored)


def wait_for_heartbeats(cloud, node, services=1):
    def have_arrived():
        return len(cloud.agents(host=node.host)) == services

    wait.until(have_arrived, PATIENCE, "the first heartbeats", interval=0.2)


@pytest.fixture
def named_node(lab, cloud):
    """A node with a host name from the pages. Its agents are deleted from Neutron afterwards."""
    with Node(lab) as node:
        node.host = "network-1"
        try:
            yield node
        finally:
            for agent in cloud.agents(host=node.host):
                cloud.call("DELETE", f"agents/{agent['id']}")


def test_confirming_a_swap_and_checking_a_node(lab, cloud, named_node):
    node, argv = named_node, write_config(lab, named_node)
    shell = shell_on(lab, node, OWN_PROCESS_LIST)
    with Agent(*argv):
        wait_for_heartbeats(cloud, node)
        shell.follow("Confirm the swap", patience=PATIENCE, host=node.host)
    ini = node.dir / "etc/metadata_agent.ini"
    ini.write_text(manual.block("Check a node", "ini") + ini.read_text())
    shell.follow("Check a node", fails=True, patience=PATIENCE)


def test_troubleshooting_a_wrong_secret_and_one_guest(lab, cloud, named_node):
    argv = write_config(lab, named_node, metadata_proxy_shared_secret="wrong")
    shell = shell_on(lab, named_node, OWN_PROCESS_LIST)
    with Agent(*argv):
        guest = cloud.port(cloud.network("10.0.0.0/24"), "web")
        wait_for_heartbeats(cloud, named_node)
        shell.follow("Ask the agent", fails=True, patience=PATIENCE)
    shell.follow("Look up one guest", patience=PATIENCE, network=guest.network_id, address=guest.ip)


@pytest.mark.long
def test_daily_tasks_with_dnsmasq(lab, cloud):
    with DhcpNode(lab) as node:
        node.start()
        network = cloud.network("10.0.0.0/24", name="private", **node.zone)
        node.wait_until_plugged(network.network_id)
        guest = cloud.port(network, "web", ip="10.0.0.5")
        node.wait_until_active(guest.port_id)
        write_config(lab, node)
        shell = shell_on(lab, node)
        shell.follow("List the networks", patience=PATIENCE, host=node.host)

        before = node.daemons(network.network_id)
        shell.follow("Restart the daemons", network=network.network_id)
        assert not set(before) & set(node.daemons(network.network_id))

        shell.follow("Tenants' options", port=guest.port_id)
        shell.follow("See what a port is offered", patience=PATIENCE, port=guest.port_id)


@pytest.mark.long
def test_daily_tasks_in_host_mode(lab, cloud, named_node):
    install.apt(*compute_host.PACKAGES)
    node = named_node
    node.host = manual.options("Turn it on")["host"]
    argv = write_config(lab, node, host_start_spread=0)
    (ini := node.dir / "etc/dhcp_agent.ini").write_text(manual.block("Turn it on", "ini"))
    argv += [f"--config-file={ini}", "--services=metadata,dhcp"]
    shell = shell_on(lab, node)
    network = cloud.network("10.8.0.0/24")
    shell.follow("New subnets in host mode", network=network.network_id)
    guest = cloud.port(network, "web", ip="10.8.0.5", host=node.host)
    with ComputeHost() as host:
        for listener in "rabbitmq", "nova":
            host.relay(lab.port(listener))
        vm = host.plug(cloud.call("GET", f"ports/{guest.port_id}")["port"])
        with Agent(*argv, prefix=host.prefix):
            host.wait_captured(vm, timeout=PATIENCE)
            wait_for_heartbeats(cloud, node, services=1)
            shell.follow("Turn it on", host=node.host)
            shell.follow("See what a guest is offered", patience=PATIENCE, port=guest.port_id)
            assert vm.wire.offered(vm.mac, seconds=PATIENCE) == guest.ip

            shell.follow("Security groups and quarantine", port=guest.port_id)
            wait.until(lambda: not vm.wire.offered(vm.mac, seconds=1), PATIENCE, "no more offers")
