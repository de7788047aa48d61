"""`explain WHAT` in host mode."""

import shutil

import pytest

from tests.support import manual, wait
from tests.support.compute_host import tap_name
from tests.support.deployment import past_503
from tests.support.tickets import assert_broken, explain, new_port_fields, results

V4 = "10.0.0.0/24"
ELSEWHERE = {"binding:host_id": "node-2"}


def new_port(site, network=None, address="10.0.0.5", **fields):
    return site.port(network or site.network(V4), address, **new_port_fields(site, **fields))


def settled(site, what, step):
    """Explain once the walk gets as far as this step, since the agent works meanwhile."""
    return wait.until(lambda: step in results(found := explain(site, what)) and found, 60)


@pytest.fixture
def healthy(running):
    running.neutron.add_dhcp_port(network := running.network(V4), "10.0.0.2")
    vm = running.plug(new_port(running, network))
    assert vm.lease("udhcpc").address == "10.0.0.5"
    assert past_503(vm.configure().fetch).status == 200
    wait.until(lambda: results(explain(running, vm.port["id"])).get("metadata") == "ok", 60)
    return vm


def test_a_healthy_guest_passes_until_the_secret_is_wrong(running, healthy, monkeypatch):
    found = explain(running, tap_name(healthy.port))
    names = "port binding network subnet device vlan offer dhcp metadata nova"
    assert [step["step"] for step in found["steps"]] == names.split()
    assert results(found) == dict.fromkeys(names.split(), "ok") | {"vlan": "skipped"}
    monkeypatch.setattr(running.nova, "secret", "another")
    assert_broken(explain(running, healthy.mac), "nova", "refuses the shared secret")


def test_the_manuals_ticket_about_an_instance_that_nova_does_not_know(running, healthy, tmp_path):
    del running.nova.instances[instance_id := healthy.port["device_id"]]
    shutil.copy(running.config, tmp_path / "neutron.conf")
    manual.Shell(tmp_path).follow("Answer a ticket", fails=True, guest=instance_id)


def test_a_missing_tap_a_silent_guest_and_a_disabled_port_are_named(running):
    port = new_port(running)
    running.ctl("resync")
    assert_broken(settled(running, port["id"], "device"), "device", f"no device {tap_name(port)}")
    running.plug(port)
    assert_broken(settled(running, port["id"], "dhcp"), "dhcp", "never asked")
    running.neutron.change_port(port, admin_state_up=False)
    assert_broken(explain(running, port["id"]), "port", f"port set --enable {port['id']}")


def test_a_config_drive_guest_and_a_second_nic_reach_nova(running, healthy):
    same_instance = {key: healthy.port[key] for key in ("device_id", "project_id")}
    for fields, result in ({}, "unknown"), (same_instance, "ok"):
        vm = running.plug(new_port(running, **fields))
        vm.lease("udhcpc")
        found = results(settled(running, vm.port["id"], "nova"))
        assert (found["dhcp"], found["metadata"], found["nova"]) == ("ok", result, "ok")


def test_a_guest_whose_requests_all_get_nak_is_named(running, healthy):
    with healthy.wire.probe(healthy.mac, seconds=30) as probe:
        for _ in range(5):
            probe.ask4(3, {50: bytes([10, 0, 0, 99])})
    found = wait.until(lambda: not (found := explain(running, healthy.mac))["ok"] and found, 60)
    assert_broken(found, "dhcp", "gave no lease", "ending with nak")


def test_a_dhcpv6_lease_does_not_hide_a_missing_ipv4_lease(running):
    network = running.network(V4, "2001:db8::/64")
    vm = running.plug(running.port(network, "10.0.0.5", "2001:db8::5", **new_port_fields(running)))
    vm.lease("dhclient", 6)
    found = settled(running, vm.port["id"], "dhcp")
    assert_broken(found, "dhcp", "never asked this node for a DHCPv4", "last DHCPv6 exchange")


def test_a_tap_whose_port_is_bound_elsewhere_is_traced_by_its_mac(running):
    vm = running.host.plug(port := new_port(running, **ELSEWHERE))
    running.host.ip(f"link set {vm.outer} address fe{vm.mac[2:]}")
    found = settled(running, vm.outer, "binding")
    assert_broken(found, "binding", "bound to node-2, not to node-1", f"--host node-1 {port['id']}")


def test_a_guest_that_migrates_here_need_not_have_asked(running):
    port = new_port(running, **ELSEWHERE)
    running.neutron.inactive[port["id"]] = "node-1"
    running.plug(port)
    assert "migrating to node-1" in settled(running, port["id"], "nova")["steps"][1]["detail"]
    running.neutron.change_port(port, **{"binding:host_id": "node-1"})
    found = settled(running, port["id"], "nova")
    assert (found["ok"], results(found)["dhcp"]) == (True, "unknown")


def test_a_subnet_without_dhcp_is_broken_but_slaac_needs_no_lease(running):
    running.neutron.add_subnet(network := running.network(), V4, enable_dhcp=False)
    running.neutron.add_subnet(network, "fd00::/64", ipv6_address_mode="slaac")
    static, slaac = (running.plug(new_port(running, network, a)) for a in ("10.0.0.5", "fd00::5"))
    assert_broken(settled(running, static.port["id"], "subnet"), "subnet", "subnet set --dhcp")
    assert results(settled(running, slaac.port["id"], "dhcp"))["dhcp"] == "skipped"


@pytest.mark.long
def test_open_vswitch_gives_a_taps_port_and_its_vlan(site, switch):
    ours, other = new_port(site), new_port(site, **ELSEWHERE)
    for port in ours, other:
        tap, mark = site.host.plug(port, bridged=False).outer, f"external_ids:iface-id={port['id']}"
        switch(
            "ovs-vsctl", "add-port", "br-int", tap, "tag=4095", "--", "set", "Interface", tap, mark
        )
    site.start()
    site.wait_synced()
    assert_broken(settled(site, tap_name(ours), "vlan"), "vlan", "dead VLAN")
    assert_broken(settled(site, tap_name(other), "binding"), "binding", "bound to node-2")
