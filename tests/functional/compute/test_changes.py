"""Changes in Neutron reach a guest's next answer, with the fanouts and without."""

import contextlib
import json
import re
import signal
import socket
import sys

import pytest

from tests.support import dhcp_probe, wait
from tests.support.agent import DHCP_WORKER
from tests.support.agent import running as is_running
from tests.support.deployment import SHORT_TIMEOUTS
from tests.support.network_node import option


def offer(vm):
    with vm.wire.probe(vm.mac) as probe:
        return probe.ask4(dhcp_probe.DISCOVER)


@pytest.fixture
def vm(running):
    vm = running.boot(running.network("10.0.0.0/24"), "10.0.0.5")
    running.wait_for_fanouts()
    return vm


def subnet_of(site, vm):
    return site.neutron.subnets[vm.port["fixed_ips"][0]["subnet_id"]]


def test_port_change_reaches_the_next_offer(running, vm):
    running.neutron.change_port(vm.port, **option("bootfile-name", "new.efi"))
    wait.until(lambda: offer(vm).get(67) == b"new.efi\0", interval=0.05)


def test_subnet_and_network_changes_reach_the_next_offer(running, vm):
    servers = ["192.0.2.54", "192.0.2.53"]
    routes = [{"destination": "198.51.100.0/24", "nexthop": "10.0.0.9"}]
    subnet = subnet_of(running, vm)
    running.neutron.change_subnet(subnet, dns_nameservers=servers, host_routes=routes)
    wait.until(lambda: offer(vm)[6] == b"".join(map(socket.inet_aton, servers)), interval=0.05)
    assert bytes([24, 198, 51, 100, 10, 0, 0, 9]) in offer(vm)[121]

    running.neutron.change_network(vm.port["network_id"], mtu=1400)
    wait.until(lambda: offer(vm)[26] == (1400).to_bytes(2), interval=0.05)

    running.neutron.change_subnet(subnet, enable_dhcp=False)
    wait.until(lambda: vm.wire.offered(vm.mac, seconds=0.5) is None, interval=0.05)


def test_changed_mac_replaces_the_old_one(running, vm):
    new = running.neutron.change_port(vm.port, mac_address="fa:16:3e:ee:ee:ee")["mac_address"]
    assert vm.wire.offered(new, seconds=20, resend=0.1) == "10.0.0.5"
    assert vm.wire.offered(vm.mac, seconds=0.3) is None


def test_a_deleted_port_loses_its_rules(running, vm):
    running.neutron.remove_port(vm.port)
    wait.until(lambda: vm.outer not in running.host.rules(), interval=0.1)
    assert vm.wire.offered(vm.mac, seconds=0.3) is None
    vm.unplug()


def test_without_fanouts_a_dhcp_request_triggers_a_sync(site):
    site.start("dhcp", host_fanout_hints=False)
    vm = site.boot(network := site.network("10.0.0.0/24"), "10.0.0.5")
    assert offer(vm)["address"] == "10.0.0.5"
    site.neutron.change_port(vm.port, fixed_ips=site.neutron.fixed_ips(network, "10.0.0.6"))
    site.neutron.change_subnet(subnet_of(site, vm), gateway_ip="10.0.0.254")
    wait.until(lambda: offer(vm)["address"] == "10.0.0.6", interval=0.2)
    assert offer(vm)[3] == socket.inet_aton("10.0.0.254")
    assert site.topics() == set()


def test_without_fanouts_dhcp_requests_cause_no_sync_while_nothing_changes(site):
    def checks():
        return site.metric("host_guest_checks_total", "unchanged")

    network = site.network("10.0.0.0/24")
    site.neutron.add_dhcp_port(network, "10.0.0.2")
    vm, _ = (site.host.plug(site.port(network, each)) for each in ("10.0.0.5", "10.0.0.6"))
    site.start("dhcp", host_fanout_hints=False)
    site.host.wait_captured(vm)
    # The first check shows that the syncs of the start are over.
    wait.until(lambda: offer(vm) and checks(), 60, "a check", interval=0.2)
    before, syncs = checks(), len(site.neutron.lookups_of("binding:host_id"))
    wait.until(lambda: offer(vm) and checks() > before, 60, "another check", interval=0.05)
    assert len(site.neutron.lookups_of("binding:host_id")) == syncs
    asked = site.neutron.lookups_of(vm.port["id"])
    assert asked[0] == asked[-1] == {"id": [vm.port["id"]]}


def test_a_reload_refuses_another_mode_and_keeps_serving(site):
    site.start("dhcp")
    vm = site.boot(site.network("10.0.0.0/24"), "10.0.0.5")
    site.configure(dhcp_mode="dnsmasq")
    site.agent.signal(signal.SIGHUP)
    wait.until(lambda: "a change of dhcp_mode needs a restart" in site.agent.output)
    assert offer(vm)["address"] == "10.0.0.5"


def test_a_helper_that_dies_during_a_call_is_replaced(running, vm):
    """The worker then gets a connection reset instead of end-of-stream."""
    worker = running.agent.child(DHCP_WORKER)
    [helper] = worker.children()
    unread = rf"^u_str +ESTAB +[1-9].*pid={helper.pid},"

    def is_stopped_with_a_call_unread():
        # If the helper were suspended in the middle of a call, it would never get another.
        helper.resume()
        wait.until(lambda: not helper.children(), what="the helper's commands to end")
        helper.suspend()
        with contextlib.suppress(AssertionError):
            return wait.until(lambda: re.search(unread, running.host.run("ss", "-xp"), re.M), 12)

    try:
        wait.until(is_stopped_with_a_call_unread, 120, "a call")
        new = running.host.plug(running.port(vm.port["network_id"], "10.0.0.6"))
    finally:
        helper.kill()
    running.agent.child(DHCP_WORKER, other_than=[worker])
    assert new.wire.offered(new.mac, seconds=30, resend=0.1) == "10.0.0.6"


@pytest.mark.long
def test_a_frozen_helper_is_replaced_with_its_worker(site):
    site.start("dhcp", prefix=[sys.executable], command=SHORT_TIMEOUTS, child_timeout=3)
    site.boot(network := site.network("10.0.0.0/24"), "10.0.0.5")
    [helper] = site.agent.child(DHCP_WORKER).children()
    helper.suspend()
    new = site.host.plug(site.port(network, "10.0.0.6"))
    assert new.wire.offered(new.mac, seconds=90, resend=0.1) == "10.0.0.6"
    wait.until(lambda: "its privileged helper does not answer" in site.agent.output)
    wait.until(lambda: not is_running(helper), what="the frozen helper to end")


def test_change_that_affects_many_hosts_is_fetched_when_a_guest_asks(site):
    site.start("dhcp", host_start_spread=3600)
    vm = site.boot(network := site.network("10.0.0.0/24"), "10.0.0.5")
    site.wait_for_fanouts()
    site.neutron.change_port(vm.port, **option("bootfile-name", "new.efi"))
    wait.until(lambda: offer(vm).get(67))
    site.heartbeats(3)
    before = len(site.neutron.lookups_of("binding:host_id"))
    site.neutron.change_network(network, mtu=1400)
    site.neutron.add_dhcp_port(network, "10.0.0.2")
    site.heartbeats(3)
    assert len(site.neutron.lookups_of("binding:host_id")) == before
    wait.until(lambda: offer(vm)[26] == (1400).to_bytes(2), interval=0.05)


def test_router_gateway_changes_are_tracked_for_routed_dns_forwarding(site):
    def saved(key):
        return json.loads(site.saved.read_text())[key] if site.saved.exists() else None

    site.start("dhcp", host_dns_forwarding="routed")
    vm = site.boot(network := site.network("10.0.0.0/24"), "10.0.0.5")
    site.wait_for_fanouts()
    router = site.neutron.add_router(network, "10.0.0.1")
    wait.until(lambda: saved("gateways"))
    assert saved("routed_subnets") == []
    gateway = site.neutron.set_gateway(router)
    wait.until(lambda: saved("routed_subnets") == [subnet_of(site, vm)["id"]])
    site.neutron.remove_port(gateway)
    wait.until(lambda: saved("routed_subnets") == [])
