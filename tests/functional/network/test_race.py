"""No port is reported ready before dnsmasq serves it."""

import sys

import pytest

from tests.support import wait
from tests.support.deployment import SKIP_RELOAD_CHECK
from tests.support.dhcp_clients import offered
from tests.support.network_node import address, qdhcp


def race(node, count, delay):
    """Returns the networks, and the ports that were not served at the moment of a report."""
    (started := node.folder / "started").touch()
    # The command returns at once, and the daemon comes later.
    late = f'(sleep {delay}; echo "$@" >> {started}; exec /usr/sbin/dnsmasq "$@") & exit'
    node.wrap("dnsmasq", late)
    node.wait_synced()
    ports, answers = {}, {}

    def try_each(port_ids):
        for port in map(ports.get, ports.keys() & set(port_ids)):
            answers[port["id"]] = answers.get(port["id"], True) and is_served(port)

    def is_served(port):
        if port["fixed_ips"][0]["subnet_id"] not in started.read_text():
            return False
        # Until the last subnet is served, a restart for it may rightly swallow a DISCOVER.
        if address(port) != "10.0.2.5":
            return True
        three = node.neutron.ports(port["network_id"], "compute:nova")
        return all(offered(node.ask(each, seconds=10)) == address(each) for each in three)

    node.neutron.hooks["dhcp_ready_on_ports"] = try_each
    networks = [node.network() for _ in range(count)]
    for network in networks:
        node.neutron.add_subnet(network, "10.0.0.0/24")
    for network in networks:
        # The other two arrive while the first dnsmasq is starting.
        wait.until(node.file(network, "leases").exists, 120)
        for number in 1, 2:
            node.neutron.add_subnet(network, f"10.0.{number}.0/24")
        with node.neutron.quiet():
            made = [node.neutron.create_port(network, f"10.0.{n}.5") for n in range(3)]
        ports.update({port["id"]: port for port in made})
        for port in made:
            node.neutron.cast("port_create_end", port=port)
    node.wait_ready(*ports.values(), timeout=200)
    assert answers.keys() == ports.keys()
    return networks, [ports[key] for key, served in answers.items() if not served]


@pytest.mark.parametrize("count", [10, pytest.param(100, marks=pytest.mark.long)])
def test_three_subnets_back_to_back_are_all_served(node, count):
    node.start()
    networks, unserved = race(node, count, delay=1)
    assert unserved == []
    for network in networks:
        [dnsmasq] = node.daemons(network)
        assert sum(word.startswith("--dhcp-range") for word in dnsmasq.cmdline()) == 3


def test_ports_are_reported_too_early_without_the_reload_check(node):
    node.start(prefix=[sys.executable], command=SKIP_RELOAD_CHECK)
    _, unserved = race(node, 1, delay=30)
    assert len(unserved) == 3


def test_a_port_on_an_unknown_subnet_waits_for_a_refetch(running):
    network = running.network("10.0.0.0/24")
    running.port(network, "10.0.0.5")
    with running.neutron.quiet():
        running.neutron.add_subnet(network, "10.0.1.0/24")
    with running.neutron.delaying("get_network_info") as held:
        port = running.neutron.create_port(network, "10.0.1.5")
        wait.until(lambda: held.waiting)
        running.heartbeats(2)
        assert port["id"] not in running.neutron.ready
    running.wait_ready(port)
    running.assert_offered(port)


def test_a_port_on_a_subnet_without_our_address_is_not_ready(running):
    def full(**_):
        raise RuntimeError("no address is left")

    network = running.network("10.0.0.0/24")
    running.port(network, "10.0.0.5")
    with running.neutron.hook("update_dhcp_port", full):
        running.neutron.add_subnet(network, "10.0.1.0/24")
        port = running.neutron.create_port(network, "10.0.1.5")
        wait.until(lambda: running.states()[network] == "failing")
        running.assert_offered(running.port(network, "10.0.0.6"))
        assert port["id"] not in running.neutron.ready
    running.wait_ready(port)
    running.assert_offered(port)


def assert_waits_for_a_frozen_dnsmasq(node, network, ip):
    dnsmasq = node.freeze(network)
    port = node.neutron.create_port(network, ip)
    wait.until(lambda: port["mac_address"] in node.file(network, "host").read_text())
    node.heartbeats(3)
    assert port["id"] not in node.neutron.ready
    dnsmasq.resume()
    node.wait_ready(port)
    assert node.daemon(network) == dnsmasq
    return port


def test_a_delayed_reload_keeps_the_port_unready(running):
    network = running.network("10.0.0.0/24")
    running.port(network, "10.0.0.5")
    running.assert_offered(assert_waits_for_a_frozen_dnsmasq(running, network, "10.0.0.6"))


def test_a_failing_start_keeps_the_port_unready(running):
    network = running.network("10.0.0.0/24")
    running.port(network, "10.0.0.5")
    running.wrap("dnsmasq", f'[[ "$*" = *{network}* ]] && echo no room >&2 && exit 3')
    running.daemon(network).kill()
    port = running.neutron.create_port(network, "10.0.0.6")
    wait.until(lambda: "no room" in str(running.ctl("networks")))
    running.assert_offered(running.port(running.network("10.0.0.0/24"), "10.0.0.5"))
    assert port["id"] not in running.neutron.ready
    (running.bin / "dnsmasq").unlink()
    running.wait_ready(port)
    running.assert_offered(port)


def test_a_failing_reload_keeps_the_port_unready(running):
    network = running.network("10.0.0.0/24")
    running.port(network, "10.0.0.5")
    dnsmasq = running.daemon(network)
    (script := running.bin / "dnsmasq-kill").symlink_to("/bin/false")
    port = running.neutron.create_port(network, "10.0.0.6")
    wait.until(lambda: running.states()[network] == "failing")
    assert running.ask(port, seconds=0.5) is None
    assert port["id"] not in running.neutron.ready
    script.unlink()
    running.wait_ready(port)
    running.assert_offered(port)
    assert running.daemon(network) == dnsmasq


def test_reload_check_works_with_dns_off_and_on_an_adopted_process(node):
    (config := node.folder / "dnsmasq.conf").write_text("port=0\n")
    node.start(dnsmasq_config_file=config)
    v4, v6 = node.network("10.0.0.0/24"), node.network("fd00:1::/64")
    node.port(v4, "10.0.0.5")
    node.port(v6, "fd00:1::5")
    node.neutron.add_subnet(slaac := node.network(), "fd00:2::/64", ipv6_address_mode="slaac")
    node.port(slaac, "fd00:2::5")
    before = node.daemon(v4), node.daemon(v6)
    assert ":53 " not in qdhcp(v4).run("ss", "-lnu")
    assert node.agent.stop() == 0
    node.start(dnsmasq_config_file=config)
    node.wait_synced()
    node.assert_offered(assert_waits_for_a_frozen_dnsmasq(node, v4, "10.0.0.6"))
    port = assert_waits_for_a_frozen_dnsmasq(node, v6, "fd00:1::6")
    assert node.guest(port).lease("dhcpcd", 6).address == "fd00:1::6"
    assert (node.daemon(v4), node.daemon(v6)) == before
