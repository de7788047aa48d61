"""No guest reads another instance's metadata, however far the southbound database lags."""

import contextlib

import pytest

from tests.support import wait
from tests.support.ovn_deployment import assert_served, try_fetch, wait_served

LOCAL_KINDS = pytest.mark.parametrize("kind", ["tap", "vhost-user"])
HOSTILE = "x\"; flush ruleset; '$(reboot)' %s {0}\r\nX-Instance-ID: \\ \u2603"


def first_status(vm):
    return wait.until(lambda: try_fetch(vm), 60, "any answer").status


def wait_status(vm, status):
    wait.until(lambda: (answer := try_fetch(vm)) and answer.status == status, what=f"a {status}")


def give_away(site, port):
    """Give the port to a new instance in Neutron, and return a function that gives it back."""
    old = {key: port[key] for key in ("device_id", "project_id")}
    heir = site.nova.add_instance("heir")
    site.northbound.update_port(port, device_id=heir.id, project_id=heir.project_id)
    return lambda: site.northbound.update_port(port, **old)


def hand_on(site, kind, vm):
    """Do what Nova does to move a port to a new instance, and return that guest."""
    site.chassis.unplug(vm)
    give_away(site, port := dict(vm.port))
    return site.attach(kind, port)


@contextlib.contextmanager
def never_asked(site, *instance_ids):
    before = len(site.nova.seen)
    yield
    asked = {request.headers["X-Instance-ID"] for _, request in site.nova.seen[before:]}
    assert asked.isdisjoint(instance_ids)


def wait_disabled(site, vm):
    wait.until(lambda: vm.mac not in site.host.rules(), what="the rules to go")
    assert try_fetch(vm) is None


@LOCAL_KINDS
def test_a_ports_next_instance_waits_for_northd(running, kind):
    wait_served(old := running.guest(kind))
    with never_asked(running, old.port["device_id"]):
        with running.central.frozen("northd"):
            new = hand_on(running, kind, old)
            assert [first_status(new) for _ in range(5)] == [503] * 5
        wait_served(new)


def test_a_new_port_waits_for_northd(running):
    network = running.dual_stack()
    with running.central.frozen("northd"):
        vm = running.guest("tap", network)
        assert try_fetch(vm) is None
    wait_served(vm)


@LOCAL_KINDS
def test_an_interface_must_name_its_instance_and_no_other(running, kind):
    port = running.port_at()
    vm = running.attach(kind, port, **{"vm-uuid": None})

    def name(key, value):
        running.chassis.vsctl("set", "Interface", vm.outer, f"external_ids:{key}={value}")

    assert first_status(vm) == 503
    name("vm-id", port["device_id"].upper())
    wait_served(vm)
    name("vm-uuid", running.nova.add_instance("other").id)
    wait_status(vm, 503)
    name("vm-uuid", port["device_id"])
    wait_served(vm)


@LOCAL_KINDS
def test_a_running_guest_does_not_follow_its_ports_device_id(running, kind):
    wait_served(vm := running.guest(kind))
    give_back = give_away(running, port := dict(vm.port))
    wait_status(vm, 503)
    if kind == "tap":  # Its pin holds even if the interface is changed too.
        key = "set", "Interface", vm.outer
        running.chassis.vsctl(*key, f"external_ids:vm-uuid={port['device_id']}")
        wait_status(vm, 404)
        running.chassis.vsctl(*key, f"external_ids:vm-uuid={vm.port['device_id']}")
        wait_status(vm, 503)
    assert running.nova.requests_of(running.nova.instances[port["device_id"]]) == []
    give_back()
    wait_served(vm)


@LOCAL_KINDS
def test_a_disabled_port_gets_nothing_until_it_is_enabled(running, kind):
    wait_served(vm := running.guest(kind))
    running.northbound.update_port(vm.port, admin_state_up=False)
    wait_disabled(running, vm)
    running.northbound.update_port(vm.port, admin_state_up=True)
    wait_served(vm)


def test_a_deleted_port_gets_nothing(running):
    wait_served(vm := running.guest("tap"))
    running.northbound.delete_port(vm.port)
    wait_disabled(running, vm)


def test_what_a_tenant_writes_stays_text(running):
    named = running.guest("tap", name=HOSTILE + "\U0001f600" * 200)
    odd = [running.guest(kind, device_id=HOSTILE) for kind in ("tap", "external")]
    wait_served(named)
    before = len(running.nova.seen)
    for vm in odd:
        wait_status(vm, 404)
    running.wait_saved(named, *odd)
    running.reload()
    assert [first_status(vm) for vm in odd] == [404, 404]
    assert len(running.nova.seen) == before
    assert_served(named)
    assert "\nX-Instance-ID" not in running.agent.output
    assert "Cannot take over" not in running.agent.output


@pytest.mark.parametrize("southbound", ["lags", pytest.param("is away", marks=pytest.mark.long)])
def test_all_of_that_holds_across_a_restart(site, southbound):
    site.start()
    # Without its database, ovn-controller binds no new interface, and only a tap needs none.
    network, kinds = site.dual_stack(), ("tap", "vhost-user" if southbound == "lags" else "tap")
    old, changed, disabled, kept = (
        [site.guest(kind, network, 10 * tens + ones) for ones, kind in enumerate(kinds)]
        for tens in range(1, 5)
    )
    wait_served(*old, *changed, *disabled, *kept)
    for vm in changed:
        give_away(site, vm.port)
        wait_status(vm, 503)
    for vm in disabled:
        site.northbound.update_port(vm.port, admin_state_up=False)
        wait_disabled(site, vm)
    wait.until(lambda: site.saved_text().count('"admin_state_up": false') == 2, what="the file")
    assert site.agent.stop() == 0

    lag = site.central.frozen("northd") if southbound == "lags" else site.central.stopped("sb")
    with never_asked(site, *(vm.port["device_id"] for vm in (*old, *changed, *disabled))):
        with lag:
            new = [hand_on(site, kind, vm) for kind, vm in zip(kinds, old, strict=True)]
            site.start()
            assert [first_status(vm) for vm in (*new, *changed)] == [503] * 4
            wait_served(*kept)
            assert [try_fetch(vm) for vm in disabled] == [None, None]
        wait_served(*new)
