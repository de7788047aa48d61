"""`explain WHAT` in dnsmasq mode, with the metadata service in a master of its own."""

import contextlib

import psutil
import pytest

from tests.functional.network.test_drivers import start_switch
from tests.support import guest, wait
from tests.support.agent import Agent
from tests.support.deployment import new_id, past_503
from tests.support.fake_neutron.dhcp_plugin import DHCP_OWNER
from tests.support.network_node import address
from tests.support.tickets import assert_broken, explain, new_port_fields, results

OPTIONS = {"enable_isolated_metadata": True}
V4 = "10.0.0.0/24"


@pytest.fixture(scope="module")
def both(running):
    with Agent("--config-file", running.config, prefix=running.namespace.prefix):
        both_services = "--services=metadata,dhcp"
        wait.until(lambda: "match" in results(explain(running, new_id(), both_services)), 60)
        yield running


def settled(node, port, step):
    """Explain the port once the walk gets as far as this step, since the agent works meanwhile."""
    return wait.until(lambda: step in results(found := explain(node, port["id"])) and found, 60)


def served_network(node):
    """A network whose dnsmasq is running, so that its lease file covers every later port."""
    node.port(network := node.network(V4), "10.0.0.4")
    return network


def test_a_guest_is_followed_from_never_asking_to_healthy(both):
    port = both.port(served_network(both), "10.0.0.5", **new_port_fields(both))
    assert_broken(
        settled(both, port, "dhcp"), "dhcp", "holds no DHCPv4 lease", "never asked", "log"
    )
    assert both.guest(port).lease("udhcpc").address == "10.0.0.5"
    *_, metadata, nova = settled(both, port, "nova")["steps"]
    assert (metadata["result"], nova["result"]) == ("unknown", "ok")
    assert "config drive" in metadata["fix"]
    past_503(lambda: guest.fetch(both.socket, address(port), network=port["network_id"]))
    wait.until(lambda: results(explain(both, port["id"])).get("metadata") == "ok", 60)
    found = both.ctl("explain", f"tap{port['id'][:11]}")
    names = "port binding network subnet device vlan server offer dhcp proxy lookup metadata nova"
    assert [*results(found)] == names.split()
    assert results(found) == dict.fromkeys(names.split(), "ok") | {"vlan": "skipped"}
    [offered] = found["offer"]["addresses"]
    assert {each["name"]: each["value"] for each in offered["options"]}["router"] == "10.0.0.1"


@pytest.mark.parametrize("program", ["dnsmasq", "haproxy"])
def test_a_frozen_server_is_named_instead_of_the_guest(both, program):
    port = both.port(network := served_network(both), "10.0.0.5", **new_port_fields(both))
    assert results(settled(both, port, "dhcp"))["server"] == "ok"
    pattern = f"{network}/pid" if program == "dnsmasq" else f"{network}.pid.haproxy"

    def explain_while_frozen():
        """Return nothing if the agent's own health check has replaced the server meanwhile."""
        with contextlib.suppress(psutil.NoSuchProcess, FileNotFoundError, ValueError):
            [pid_file] = both.folder.rglob(pattern)
            (server := psutil.Process(int(pid_file.read_text()))).suspend()
            try:
                found = explain(both, port["id"])
                return server.status() == psutil.STATUS_STOPPED and is_named(found) and found
            finally:
                server.resume()

    def is_named(found):
        return found["steps"][-1]["detail"] == f"the network's {program} does not answer"

    assert_broken(wait.until(explain_while_frozen, 60), "server", "resync")


def test_a_dhcpv6_lease_does_not_hide_a_missing_ipv4_lease(both):
    both.port(network := both.network(V4, "2001:db8::/64"), "10.0.0.4", "2001:db8::4")
    port = both.port(network, "10.0.0.5", "2001:db8::5", **new_port_fields(both))
    both.guest(port).lease("dhclient", 6)

    def with_lease():
        found = explain(both, port["id"])
        return any("gave a DHCPv6 lease" in step["detail"] for step in found["steps"]) and found

    assert_broken(wait.until(with_lease, 60), "dhcp", "holds no DHCPv4 lease")


def test_a_guest_that_another_agent_may_have_served_is_unknown(both):
    network = served_network(both)
    both.neutron.create_port(network, "10.0.0.3", device_owner=DHCP_OWNER, device_id="dhcp-peer")
    port = both.port(network, "10.0.0.5", **new_port_fields(both))
    found = results(settled(both, port, "nova"))
    assert (found["dhcp"], found["metadata"], found["nova"]) == ("unknown", "unknown", "ok")


def test_a_subnet_without_dhcp_is_named(both):
    subnet = both.neutron.add_subnet(network := both.network(), V4, enable_dhcp=False)
    port = both.neutron.create_port(network, "10.0.0.5", **new_port_fields(both))

    def is_named():
        return explain(both, port["id"])["steps"][-1]["fix"].endswith(f"--dhcp {subnet['id']}")

    wait.until(is_named, what="the subnet's fix")
    assert_broken(explain(both, port["id"]), "subnet", f"DHCP is disabled on {V4}")


def test_a_network_that_is_scheduled_elsewhere_names_its_nodes(both):
    neutron = both.neutron
    port = neutron.add_port(network := new_id(), "10.0.0.5", **new_port_fields(both))
    assert_broken(explain(both, port["id"]), "network", "no DHCP agent serves")
    neutron.add_port(network, "10.0.0.2", device_owner=DHCP_OWNER, **{"binding:host_id": "node-2"})
    assert_broken(explain(both, port["id"]), "network", "scheduled to node-2, not to node-1")


def test_a_dhcp_port_on_the_dead_vlan_is_named(node):
    node.uses_bridges = False
    database, vsctl = start_switch(node)
    node.start(interface_driver="openvswitch", sections=f"[OVS]\novsdb_connection = {database}")
    port = node.port(network := node.network(V4), "10.0.0.5", **new_port_fields(node))
    [own] = node.neutron.ports(network, DHCP_OWNER)
    assert_broken(settled(node, port, "vlan"), "vlan", own["id"], "dead VLAN")
    vsctl("set", "Port", f"tap{own['id'][:11]}", "tag=7", "vlan_mode=access", "trunks=[]")
    details = {step["step"]: step["detail"] for step in settled(node, port, "offer")["steps"]}
    assert details["vlan"].endswith("is on VLAN 7")
