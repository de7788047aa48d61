"""Pins, which tie a tap to one instance, through a lost state file, tap reuse and an upgrade."""

import contextlib
import json

import pytest

from metadata_proxy.privileged import CONTEXT, links, pins
from tests.functional.compute import persistent_tap
from tests.functional.compute.persistent_tap import TapVm
from tests.support import wait
from tests.support.agent import DHCP_WORKER
from tests.support.compute_host import ComputeHost, tap_name
from tests.support.deployment import assert_try_again, owner
from tests.support.dhcp_clients import DEVICE

OPTIONS = {"metadata_request_deadline": 2}


def new_port(site):
    return site.port(site.network("10.0.0.0/24"), "10.0.0.5")


def reassign(site, port):
    new_owner = site.nova.add_instance("new_owner")
    site.neutron.change_port(port, device_id=new_owner.id, project_id=new_owner.project_id)
    return new_owner


def answer(vm, *, other_than=503):
    """Fetch until the status differs from `other_than`.

    Errors are retried, since a connection is lost if the worker or the tap's rules change.
    """

    def attempt():
        with contextlib.suppress(OSError):
            return (got := vm.fetch(timeout=3)).status != other_than and got

    return wait.until(attempt, what="an answer")


@contextlib.contextmanager
def without_a_worker(site):
    (worker := site.agent.child(DHCP_WORKER)).suspend()
    try:
        yield
    finally:
        worker.kill()
    site.agent.child(DHCP_WORKER, other_than=[worker])
    wait.until(lambda: site.health("/livez")[0] == 200)


def wait_saved(site, vm):
    def claims():
        return json.loads(site.saved.read_text())["claims"] if site.saved.exists() else []

    wait.until(lambda: vm.outer in str(claims()), what="the claim on disk")


def on_persistent_tap(site):
    persistent_tap.create(site.host, port := new_port(site))
    first, second = (site.enter_context(TapVm(port, site.host)) for _ in range(2))
    assert owner(answer(first.start())) == port["device_id"]
    return first, second


def test_pin_survives_a_lost_state_file_and_a_link_flap(running):
    moved, kept = (running.plug(new_port(running)).configure() for _ in range(2))
    assert owner(answer(moved)) == moved.port["device_id"]
    with without_a_worker(running):
        new_owner = reassign(running, moved.port)
        running.saved.write_text("")
        moved.ip(f"link set {DEVICE} down", f"link set {DEVICE} up")
    assert owner(answer(kept)) == kept.port["device_id"]
    assert answer(moved.configure()).status == 404
    assert moved.wire.offered(moved.mac, seconds=0.3) is None
    assert running.nova.requests_of(new_owner) == []


def test_pin_shares_the_alias_and_is_restored_when_overwritten(running):
    def alias():
        return running.host.show("link", "show", vm.outer)[0].get("ifalias", "")

    vm = running.plug(new_port(running)).configure()
    pin = wait.until(alias)
    running.host.ip(f"link set {vm.outer} alias theirs")
    wait.until(lambda: alias() == f"theirs {pin}")


def test_next_guest_on_a_persistent_tap_gets_its_own_data_without_a_fanout(running):
    first, second = on_persistent_tap(running)
    with running.neutron.quiet():
        new_owner = reassign(running, first.port)
    first.stop()
    assert owner(answer(second.start())) == new_owner.id


def test_persistent_tap_reused_while_no_worker_ran_gets_the_new_identity(running):
    first, second = on_persistent_tap(running)
    wait_saved(running, first)
    with running.neutron.failing():
        with without_a_worker(running):
            first.stop()
            new_owner = reassign(running, first.port)
            second.start()
        assert_try_again(answer(second, other_than=None))
    running.ctl("resync")
    assert owner(answer(second)) == new_owner.id


def test_saved_claims_without_pins_stay_valid_and_become_pins(running):
    kept, moved = (running.plug(new_port(running)).configure() for _ in range(2))
    held, _ = on_persistent_tap(running)
    first, second = on_persistent_tap(running)
    for vm in kept, moved, held, first:
        wait_saved(running, vm)
    with running.neutron.failing():
        with without_a_worker(running):
            saved = json.loads(running.saved.read_text())
            for claim in saved["claims"]:
                del claim["pin"], claim["carrier_up_count"]
                with running.host.inside():
                    links.set_alias(claim["index"], b"")
            running.saved.write_text(json.dumps(saved))
            reassign(running, moved.port)
            reassign(running, first.port)
            first.stop()
            second.start()
        assert owner(answer(kept)) == kept.port["device_id"]
        assert_try_again(answer(second, other_than=None))
    with without_a_worker(running):
        running.saved.unlink()
    assert owner(answer(held)) == held.port["device_id"]
    assert answer(moved).status == answer(second).status == 404


def test_the_helper_pins_only_the_present_guest_and_only_once(monkeypatch):
    monkeypatch.setattr(CONTEXT, "client_mode", False)
    name, first, second = tap_name(port := {"id": "0123abcd-ef"}), "1" * 64, "2" * 64
    with ComputeHost() as host, host.inside():
        persistent_tap.create(host, port)
        host.ip(f"link set {name} alias {'x' * 255}")
        index = host.show("link", "show", name)[0]["ifindex"]

        def pin_after(count, pin):
            pins.pin_taps([(name, index, count, pin), (name, index + 1, count, pin)])
            return pins.pin_of(links.read(index))

        with persistent_tap.open_tap(host, name):
            count = links.read(index).carrier_up_count
            assert pin_after(count + 1, second) == ""
            assert pin_after(count, first) == pin_after(count, second) == first
            host.ip(f"link set {name} down", f"link set {name} up")
            assert pin_after(count, second) == first
        with persistent_tap.open_tap(host, name):
            assert pin_after(count, second) == ""
            assert pin_after(count + 1, second) == second
        for wrong in ("lo", 1, None, first), (name, index, count, f"x {first}"):
            with pytest.raises(OSError, match="is not a"):
                pins.pin_taps([wrong])


def test_metadata_is_refused_if_open_vswitch_names_another_instance(site, switch):
    def name_instance(interface, key, instance_id):
        add = "--may-exist", "add-port", "br-int", interface
        name = "set", "Interface", interface, f"external_ids:{key}={instance_id}"
        switch("ovs-vsctl", "--no-wait", *add, "--", *name)

    direct, by_libvirt, hybrid, agreed = ports = [new_port(site) for _ in range(4)]
    *disputed, served = (site.host.plug(port, bridged=False).configure() for port in ports)
    name_instance(tap_name(direct), "vm-uuid", direct["device_id"])
    name_instance(tap_name(by_libvirt), "vm-id", by_libvirt["device_id"])
    name_instance(f"qvo{hybrid['id'][:11]}", "vm-uuid", hybrid["device_id"])
    name_instance(tap_name(agreed), "vm-uuid", agreed["device_id"])
    new_owners = [reassign(site, vm.port) for vm in disputed]

    site.start(**OPTIONS)
    site.wait_synced()
    assert owner(answer(served)) == agreed["device_id"]
    for vm, new_owner in zip(disputed, new_owners, strict=True):
        assert_try_again(answer(vm, other_than=None))
        assert site.nova.requests_of(new_owner) == []
    wait.until(lambda: "Open vSwitch names another instance" in site.agent.output)

    site.neutron.change_port(direct, **{key: direct[key] for key in ("device_id", "project_id")})
    assert owner(answer(disputed[0])) == direct["device_id"]

    # A new guest waits while ovsdb-server hangs, but not once ovsdb-server has exited.
    [database] = site.host.processes("ovsdb-server")
    database.suspend()
    late = site.plug(new_port(site)).configure()
    wait.until(lambda: b"ovs-vsctl" in site.health("/readyz")[1], interval=0.1)
    assert_try_again(late.fetch())
    assert owner(served.fetch()) == agreed["device_id"]
    database.kill()
    assert owner(answer(late)) == late.port["device_id"]
    assert_try_again(disputed[1].fetch())
