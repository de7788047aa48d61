"""Faults that the stock agent has had, by their numbers on Launchpad."""

import itertools
import uuid

import pytest

from tests.functional.compute.test_handover import repeated_syns
from tests.functional.ovn.tls import TlsSouthbound
from tests.support import agent, guest, wait
from tests.support.compute_host import METADATA_V6, SERVER_V4
from tests.support.ovn_deployment import CHASSIS, WORKER, assert_served, wait_served
from tests.support.ovsdb_wiretap import Wiretap

OPTIONS = {"child_timeout": 120, "report_interval": 9}
LOCAL_KINDS = pytest.mark.parametrize("kind", ["tap", "vhost-user"])


def test_2037102_a_broken_namespace_file_does_not_prevent_the_start(site):
    vm = site.guest("tap")
    broken = f"/run/netns/ovnmeta-{vm.port['network_id']}"
    script = f'mount -t tmpfs none /run/netns && touch {broken} && exec "$@"'
    site.start(prefix=["unshare", "--mount", "sh", "-c", script, "-"])
    wait_served(vm)
    site.wait_synced()


def test_2017748_a_row_that_arrives_bound_is_served(running):
    (worker := running.agent.child(WORKER)).suspend()
    try:
        vms = [running.guest(kind) for kind in ("tap", "external")]
        wait.until(lambda: {running.central.chassis_of(vm.port) for vm in vms} == {CHASSIS})
    finally:
        worker.resume()
    wait_served(*vms)


def test_2086740_guests_are_served_from_a_start_under_port_churn(site):
    early, numbers = site.guest("tap"), itertools.count()
    # Each port changes the monitor's conditions, faster than this server confirms them.
    wiretap = site.enter_context(Wiretap(site))
    wiretap.delay = lambda conversation, data: 0.5 * (b"monitor_cond_change" in data)

    def churn():
        name, old = (f"churn{(number := next(numbers))}", f"churn{number - 3}")
        site.chassis.vsctl(
            *("--no-wait", "--if-exists", "del-port", old, "--", "add-port", "br-int", name),
            *("--", "set", "Interface", name, f"external_ids:iface-id={uuid.uuid4()}"),
        )

    with guest.Load(churn, 1, 0.1, limit=200):
        site.start(**{"ovn.ovn_sb_connection": wiretap.remote})
        wait_served(early)
        wait_served(site.guest("tap"))
    assert "Traceback" not in site.agent.output


@LOCAL_KINDS
def test_2036118_a_migrating_guest_is_served_before_its_port_moves(running, kind):
    source = running.add_chassis(f"from-{kind}", 2 + (kind == "tap"))
    network = running.dual_stack()
    port = running.port_at(network, 5, **{"binding:host_id": source.name})
    source.plug(port)
    wait.until(lambda: running.central.chassis_of(port) == source.name, what="the source's claim")
    running.northbound.update_port(port, **{"binding:host_id": f"{source.name},{CHASSIS}"})
    vm = running.attach(kind, port)
    if kind == "tap":
        running.wait_redirected(vm)  # The guest's memory is copied meanwhile.
        assert_served(vm)
        assert repeated_syns(vm) == "0"
    else:
        wait_served(vm)
    assert running.central.chassis_of(port) == source.name
    with guest.Load(lambda: assert_served(vm), 1):
        running.northbound.update_port(port, **{"binding:host_id": CHASSIS})
        wait.until(lambda: running.central.chassis_of(port) == CHASSIS, what="the port to move")
    assert_served(vm)


@LOCAL_KINDS
def test_1996677_a_new_localport_address_is_answered(running, kind):
    network = running.dual_stack(vlan_transparent=True)
    wait_served(vm := running.guest(kind, network))
    localport = running.northbound.localports[network]
    running.northbound.update_port(localport, fixed_ips=[{"ip_address": "10.0.0.3"}])
    vm.ip(f"route replace {SERVER_V4} via 10.0.0.3")
    wait_served(vm)
    assert vm.show("neighbour", "show", "10.0.0.3")[0]["lladdr"] == localport["mac_address"]


@LOCAL_KINDS
def test_2150434_a_port_whose_mac_is_unknown_is_served(running, kind):
    wait_served(running.guest(kind, addresses_column="unknown", port_security_enabled=False))


@LOCAL_KINDS
def test_2069482_a_network_with_only_ipv6_is_served(running, kind):
    vm = running.guest(kind, running.network("fd00:1::/64"))
    wait_served(vm, servers=[METADATA_V6])


def test_2119097_the_agent_registers_again_after_ovn_controller(running):
    chassis = running.chassis
    wait_served(vm := running.guest("tap"))
    running.assert_reports()
    keys, controller = running.keys(), chassis.process("ovn-controller")
    chassis.run("ovn-appctl", "-t", "ovn-controller", "exit")
    wait.until(lambda: not agent.running(controller), what="ovn-controller to end")
    assert running.keys() is None
    assert_served(vm)
    chassis.start("ovn-controller")
    wait.until(lambda: running.keys() == keys, what="the same keys")
    wait_served(running.guest("vhost-user"))


def test_1991817_questions_in_quick_succession_get_few_answers(running):
    """The unit tests of the reporter show that the delay is random."""
    asked, answers, numbers = [], set(), itertools.count(1000)

    def has_three_answers():
        asked.append(str(next(numbers)))
        running.central.nbctl("set", "NB_Global", ".", f"nb_cfg={asked[-1]}")
        answers.add(running.keys().get("neutron:ovn-metadata-sb-cfg"))
        return len(asked) >= 40 and len(answers.intersection(asked)) >= 3

    wait.until(has_three_answers, 120, interval=0)
    assert len(answers) < len(asked) / 2
    running.assert_reports()


@pytest.mark.parametrize("transport", ["tcp", pytest.param("ssl", marks=pytest.mark.long)])
def test_1905611_a_slow_first_load_is_not_aborted(site, transport):
    vm = site.guest("tap")
    if transport == "tcp":
        wiretap = site.enter_context(Wiretap(site, tcp=True))
        wiretap.delay = lambda conversation, data: 10 * (b"monitor_cond_since" in data)
        site.start(**{"ovn.ovn_sb_connection": wiretap.remote})
    else:
        wiretap = (tls := TlsSouthbound(site)).wiretap
        wiretap.delay = lambda conversation, data: 10 * (not conversation.sent)
        site.start(**tls.options())
    wait_served(vm)
    site.assert_reports()
    assert len(wiretap.conversations) == 2
