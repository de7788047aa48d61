"""The effects of a wrong `host`, unusable records and failing syncs, and how they are reported."""

import json
import os
import shutil

import pytest

from tests.support import wait
from tests.support.agent import DHCP_WORKER
from tests.support.deployment import new_id, owner, past_503


def wait_unready(site, text):
    def why():
        status, body = site.health("/readyz")
        return (
            status == 503
            and text in (found := json.loads(body)["failing"].get("sync", ""))
            and found
        )

    return wait.until(why, what=f"/readyz to say {text!r}", interval=0.1)


def lookups(site):
    return len(site.neutron.lookups_of("binding:host_id"))


def test_host_that_matches_no_tap_reports_its_host_option(running):
    network = running.network("10.0.0.0/24")
    bound = {"binding:host_id": "node-1.example.org"}
    vm = running.host.plug(running.port(network, "10.0.0.5", **bound))
    assert vm.outer in wait_unready(running, "host = node-1,")
    assert not running.ctl("status")["ok"]
    wait.until(lambda: running.metric("host_unmatched_taps") == 1)
    running.neutron.change_port(vm.port, **{"binding:host_id": "node-1"})
    running.wait_synced()
    wait.until(lambda: running.metric("host_unmatched_taps") == 0)
    line = f"no usable port on host node-1 for {vm.outer}"
    wait.until(lambda: line in running.agent.output, what=line)
    assert running.agent.output.count(line) == 1


def test_host_is_unready_while_no_guest_has_its_rules(site):
    """The table is created before the first guests are known, and their rules follow later."""
    wrapper, hold = site.folder / "nft", site.folder / "hold"
    wrapper.write_text(
        "#!/bin/sh\n"
        f'while [ "$1" = -f ] && [ -e {hold} ]; do sleep 0.05; done\n'
        f'exec {shutil.which("nft")} "$@"\n'
    )
    wrapper.chmod(0o755)
    site.start("dhcp", prefix=["env", f"PATH={site.folder}:{os.environ['PATH']}"])
    site.wait_synced()
    hold.touch()
    try:
        vm = site.host.plug(site.port(site.network("10.0.0.0/24"), "10.0.0.5"))
        wait.until(lambda: site.metric("host_guests") == 1)
        assert site.health("/readyz")[0] == 503
        wait_unready(site, "nft")
    finally:
        hold.unlink()
    site.wait_synced()
    assert vm.outer in site.host.rules()


def test_unusable_records_affect_only_their_own_guests(running):
    shared, damaged = running.network("10.0.0.0/24"), running.network("10.0.0.0/24")
    earlier = running.boot(damaged, "10.0.0.5")
    running.wait_for_fanouts()
    bad = running.port(shared, "10.0.0.9", mac_address="fa-16-3e-00-00-03")
    subnet = running.neutron.subnets[earlier.port["fixed_ips"][0]["subnet_id"]]
    running.neutron.change_subnet(subnet, gateway_ip="fe80::1%eth0")

    later = running.boot(shared, "10.0.0.6")
    assert later.wire.offered(later.mac) == "10.0.0.6"
    assert earlier.wire.offered(earlier.mac) == "10.0.0.5"
    wait.until(lambda: running.metric("host_unusable_records") == 2)
    networks = {each["id"]: each for each in running.ctl("networks")["networks"]}
    assert networks[shared]["state"] == networks[damaged]["state"] == "failing"
    assert bad["id"] in networks[shared]["error"]
    assert subnet["id"] in networks[damaged]["error"]
    assert running.health("/readyz")[0] == 200


def test_syncs_that_keep_failing_make_the_host_unready(running):
    vm = running.boot(running.network("10.0.0.0/24"), "10.0.0.5")
    running.neutron.get_networks = lambda **_: None
    try:
        running.ctl("resync")
        assert "the list of networks is not usable" in wait_unready(running, "syncs failed")
        assert vm.wire.offered(vm.mac) == "10.0.0.5"
    finally:
        del running.neutron.get_networks
    running.ctl("resync")
    running.wait_synced()


def test_a_guest_without_an_instance_gets_404_at_once_and_causes_few_syncs(running):
    vm = running.boot(running.network("10.0.0.0/24"), "10.0.0.5", device_id="").configure()
    assert past_503(vm.fetch).status == 404
    before = lookups(running)
    assert {vm.fetch().status for _ in range(100)} == {404}
    assert lookups(running) - before <= 3

    new_owner = running.nova.add_instance("new_owner")
    with running.neutron.quiet():
        running.neutron.change_port(
            vm.port, device_id=new_owner.id, project_id=new_owner.project_id
        )
    wait.until(lambda: vm.fetch().status == 200, interval=0.2)
    assert owner(vm.fetch()) == new_owner.id


def test_first_sync_is_still_delayed_with_disabled_ports_and_foreign_taps(site):
    site.start(host_start_spread=3600)
    network = site.network("10.0.0.0/24")
    site.host.plug(site.neutron.add_dhcp_port(network, "10.0.0.2", **{"binding:host_id": "node-1"}))
    site.host.plug(site.port(network, "10.0.0.6", admin_state_up=False))
    vm = site.boot(network, "10.0.0.5").configure()
    leftover = site.host.plug({"id": new_id(), "network_id": network, "mac_address": vm.mac})
    site.wait_for_saved_claims(2)

    # Mark the leftover tap as foreign, as the agent would after a minute.
    (worker := site.agent.child(DHCP_WORKER)).suspend()
    saved = json.loads(site.saved.read_text())
    index = site.host.show("link", "show", leftover.outer)[0]["ifindex"]
    saved["foreign_taps"].append({"tap": leftover.outer, "index": index})
    site.saved.write_text(json.dumps(saved))
    worker.kill()
    site.agent.child(DHCP_WORKER, other_than=[worker])
    before = lookups(site)
    site.wait_synced()
    site.heartbeats(2)
    assert owner(vm.fetch()) == vm.port["device_id"]
    assert lookups(site) == before


@pytest.mark.long
def test_a_leftover_tap_causes_syncs_for_one_minute_only(site):
    site.start("dhcp")
    vm = site.boot(network := site.network("10.0.0.0/24"), "10.0.0.5")
    site.wait_for_fanouts()
    before = lookups(site)
    leftover = site.host.plug({"id": new_id(), "network_id": network, "mac_address": vm.mac})
    wait.until(lambda: leftover.outer in site.saved_text(), 150, interval=0.5)
    assert lookups(site) - before <= 12
    with site.neutron.quiet():
        before = lookups(site)
        site.boot(network, "10.0.0.6")
    site.heartbeats(20)
    assert lookups(site) == before + 1


def test_restart_says_that_host_mode_has_no_daemons(running):
    assert "host mode runs no dnsmasq" in running.ctl("restart")["error"]
