"""Restarts, crashes and syncs: what keeps running, and what is removed."""

import random
import signal
import sys
import time

import psutil
import pytest

from tests.support import wait
from tests.support.agent import DHCP_WORKER
from tests.support.agent import running as is_running
from tests.support.deployment import SHORT_TIMEOUTS
from tests.support.fake_neutron.dhcp_plugin import DHCP_OWNER
from tests.support.network_node import DAEMONS, bridge, qdhcp

V4 = "10.0.0.0/24"
OPTIONS = {"enable_isolated_metadata": True, "child_timeout": 3}


def fail(**_):
    raise RuntimeError("the database is away")


def served(node):
    network = node.network(V4)
    return network, node.port(network, "10.0.0.5")


def test_a_restart_and_a_reload_keep_the_daemons(node):
    pairs = [(n := node.network(V4), node.neutron.create_port(n, "10.0.0.5")) for _ in range(3)]
    node.start(**OPTIONS)
    node.wait_ready(*(port for _, port in pairs))
    node.wait_synced()
    assert node.metric("dhcp_dnsmasq_total", "start") == 3

    def daemons():
        return [node.daemons(network) for network, _ in pairs]

    before = daemons()
    assert [len(each) for each in before] == [2, 2, 2]
    assert node.agent.stop() == 0
    node.assert_offered(*(port for _, port in pairs))
    missed = node.neutron.create_port(pairs[0][0], "10.0.0.6")
    node.start(**OPTIONS)
    node.wait_ready(missed)
    node.wait_synced()
    old = node.agent.child(DHCP_WORKER)
    node.agent.signal(signal.SIGHUP)
    new = node.agent.child(DHCP_WORKER, other_than=[old])
    assert not is_running(old), "two workers at once"
    node.assert_offered(missed, node.port(pairs[1][0], "10.0.0.6"))
    node.wait_synced()
    assert node.agent.children(DHCP_WORKER) == [new]
    assert daemons() == before
    assert node.neutron.count("create_dhcp_port") == 3


@pytest.mark.parametrize("program", ["dnsmasq", "haproxy"])
def test_a_dead_daemon_comes_back(running, program):
    network, port = served(running)
    (old := running.daemon(network, program)).kill()
    running.daemon(network, program, other_than=old)
    wait.until(lambda: running.states()[network] == "served")
    running.assert_offered(port)
    assert len(qdhcp(network).processes(program)) == 1


def test_a_frozen_haproxy_is_replaced_before_a_port_is_reported(running):
    network, _ = served(running)
    (frozen := running.daemon(network, "haproxy")).suspend()
    running.port(network, "10.0.0.6")
    assert not is_running(frozen)
    assert len(qdhcp(network).processes("haproxy")) == 1


def test_daemons_with_their_files_elsewhere_are_ended(node):
    node.start(**OPTIONS)
    network, _ = served(node)
    old = node.daemons(network)
    assert node.agent.stop() == 0
    (elsewhere := node.folder / "elsewhere").mkdir()
    node.start(**OPTIONS, state_path=elsewhere)
    node.assert_offered(node.port(network, "10.0.0.6"))
    assert sorted(map(psutil.Process.name, node.daemons(network))) == DAEMONS
    assert not any(map(is_running, old))


def test_a_sync_repairs_a_deleted_namespace(running):
    network, port = served(running)
    old = running.daemon(network)
    running.namespace.run("ip", "netns", "delete", qdhcp(network).name)
    running.sync()
    running.daemon(network, other_than=old)
    running.assert_offered(running.port(network, "10.0.0.6"), port)
    running.neutron.delete_network(network)
    running.wait_gone(network)


def test_revived_agent_removes_only_networks_that_were_moved_away(running):
    (moved, _), (kept, port) = served(running), served(running)
    dnsmasq = running.daemon(kept)
    running.neutron.hosts[moved] = "node-2"
    running.neutron.replies.append("revived")
    running.wait_gone(moved)
    assert running.neutron.ports(moved, DHCP_OWNER) == []
    assert running.daemon(kept) == dnsmasq
    running.assert_offered(port)


def test_a_network_stops_while_it_is_down_or_has_no_subnet(running):
    network, port = served(running)
    for up in False, True:
        running.neutron.networks[network]["admin_state_up"] = up
        running.neutron.cast("network_update_end", network=running.neutron.networks[network])
        if not up:
            running.wait_gone(network)
    running.assert_offered(running.port(network, "10.0.0.6"), port)
    running.neutron.delete_subnet(running.neutron.subnets[port["fixed_ips"][0]["subnet_id"]])
    running.wait_gone(network)
    wait.until(lambda: not running.neutron.ports(network, DHCP_OWNER))


def test_a_deleted_dhcp_port_is_replaced(running):
    network, port = served(running)
    old = running.daemon(network)
    running.neutron.remove_port(*running.neutron.ports(network, DHCP_OWNER))
    running.daemon(network, other_than=old)
    running.assert_offered(running.port(network, "10.0.0.6"), port)
    [own] = running.neutron.ports(network, DHCP_OWNER)
    assert qdhcp(network).devices() == {f"ns-{own['id'][:11]}"}


def test_worker_that_receives_no_casts_is_replaced(running):
    network, _ = served(running)
    old = running.agent.child(DHCP_WORKER)
    # The queue loses its binding: the broker takes casts, and delivers none.
    [binding] = running.broker.glob("binding,neutron,dhcp_agent.node-1,*")
    binding.unlink()
    port = running.neutron.create_port(network, "10.0.0.6")
    running.agent.child(DHCP_WORKER, other_than=[old])
    assert not is_running(old), "two workers at once"
    running.wait_ready(port)
    assert "receives no RPC casts" in running.agent.output


def test_a_frozen_helper_is_replaced_with_its_worker(node):
    node.start(prefix=[sys.executable], command=SHORT_TIMEOUTS, **OPTIONS)
    network, _ = served(node)
    dnsmasq, [helper] = node.daemon(network), node.agent.child(DHCP_WORKER).children()
    helper.suspend()
    port = node.neutron.create_port(network, "10.0.0.6")
    node.wait_ready(port, timeout=90)
    node.assert_offered(port)
    assert "a reconciler is stuck" in node.agent.output
    assert not is_running(helper)
    assert node.daemon(network) == dnsmasq


def test_nothing_is_removed_on_a_failed_sync_or_before_registration(node):
    node.start()
    (moved, port), (kept, _) = served(node), served(node)
    dnsmasq = node.daemon(moved)
    node.agent.stop()
    node.neutron.hosts[moved], node.neutron.registers = "node-2", False
    with node.neutron.hook("get_active_networks_info", fail):
        node.start()
        wait.until(lambda: node.metric("dhcp_syncs_total", "failed"))
        assert node.health("/readyz")[0] == 503
    wait.until(lambda: node.metric("dhcp_syncs_total", "done"))
    wait.until(lambda: node.states() == {moved: "held", kept: "served"})
    assert node.daemon(moved) == dnsmasq
    node.assert_offered(port)
    node.neutron.registers = True
    node.wait_gone(moved)


@pytest.mark.parametrize("restarted", [False, True])
def test_unparsable_subnet_affects_only_its_own_network(node, restarted):
    node.start()
    (damaged, old), (healthy, _) = served(node), served(node)
    [subnet] = (each for each in node.neutron.subnets.values() if each["network_id"] == damaged)
    gateway, subnet["gateway_ip"] = subnet["gateway_ip"], "fe80::1%eth0"
    with node.neutron.quiet():
        missed = node.neutron.create_port(healthy, "10.0.0.6")
    if restarted:
        node.agent.stop()
        node.start()
    else:
        node.ctl("resync")
    node.wait_ready(missed)
    node.wait_synced()
    wait.until(lambda: node.states() == {damaged: "failing", healthy: "served"}, interval=0.2)
    node.assert_offered(old, missed)
    subnet["gateway_ip"] = gateway
    node.ctl("resync")
    wait.until(lambda: node.states()[damaged] == "served", interval=0.2)


def test_a_wrong_host_holds_the_networks_until_confirmed(node):
    node.start()
    network, port = served(node)
    node.agent.stop()
    node.start(host="node-9")
    wait.until(lambda: "host = node-9 may be wrong" in node.agent.output)
    syncs = node.neutron.count("get_active_networks_info")
    node.ctl("resync")
    wait.until(lambda: node.neutron.count("get_active_networks_info") > syncs)
    assert node.states() == {network: "held"}
    assert node.health("/readyz")[0] == 503
    node.assert_offered(port)
    node.ctl("resync", "--confirm-removal")
    node.wait_gone(network)
    node.wait_synced()


@pytest.mark.parametrize("rounds", [4, pytest.param(40, marks=pytest.mark.long)])
def test_killing_the_worker_at_any_step_leaks_nothing(node, rounds):
    chance, ports = random.Random(4), {}
    node.start(enable_isolated_metadata=True)
    anchor, _ = served(node)
    for _ in range(rounds):
        node.wait_synced()
        worker = node.agent.child(DHCP_WORKER)
        victims = [worker, *chance.choice([[], worker.children(recursive=True)])]
        for network in chance.sample(list(ports), len(ports) * 2 // 3):
            del ports[network]
            node.neutron.delete_network(network)
        for _ in range(3):
            network = node.network(V4)
            ports[network] = node.neutron.create_port(network, "10.0.0.5")
        time.sleep(chance.uniform(0, 0.4))  # The delay decides at which step the worker dies.
        for victim in filter(is_running, victims):
            victim.kill()
        node.agent.child(DHCP_WORKER, other_than=[worker])
    node.wait_ready(*ports.values())
    node.wait_synced()
    kept = [anchor, *ports]
    wait.until(lambda: node.states() == dict.fromkeys(kept, "served"))
    node.plug()
    node.assert_offered(*ports.values())
    taps = set()
    for network in kept:
        [own] = node.neutron.ports(network, DHCP_OWNER)
        taps.add(f"tap{own['id'][:11]}")
        wait.until(lambda key=network: len(qdhcp(key).processes()) == 2, what="no other process")
        assert sorted(map(psutil.Process.name, node.daemons(network))) == DAEMONS
    assert node.namespace.devices() - set(map(bridge, node.made)) == taps
    for network in set(node.made) - set(kept):
        node.wait_gone(network)
