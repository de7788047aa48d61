"""The state file: serving from it while Neutron is down, and what happens when it is unusable."""

import contextlib
import json
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from metadata_proxy.agents.compute import taps
from metadata_proxy.demo import transport
from tests.support import dhcp_probe, wait
from tests.support.agent import DHCP_WORKER
from tests.support.agent import running as is_running
from tests.support.compute_host import SERVER_V4
from tests.support.deployment import assert_try_again, new_id, owner, past_503
from tests.support.dhcp_clients import Namespace

# A released version wrote this file. Never edit it: every later release must still load it.
FORMAT_1 = Path(__file__).parents[2] / "support" / "guests-format-1.json"


def start_alone(site):
    (nobody_there := site.folder / "empty").mkdir()
    site.start(transport_url=transport.url(nobody_there), metadata_request_deadline=1)


def restart_worker(site, saved):
    (worker := site.agent.child(DHCP_WORKER)).suspend()
    site.saved.write_text(saved)
    worker.kill()
    site.agent.child(DHCP_WORKER, other_than=[worker])


def test_known_guests_are_served_after_a_restart_without_neutron(site):
    site.start()
    network = site.network("10.0.0.0/24")
    kept, remade = site.boot(network, "10.0.0.5"), site.boot(network, "10.0.0.6")
    site.wait_for_saved_claims(2)
    assert site.saved.stat().st_mode & 0o777 == 0o600
    site.agent.close()
    remade.unplug()
    remade = site.host.plug(remade.port)

    start_alone(site)
    assert kept.lease("udhcpc").address == "10.0.0.5"
    assert owner(past_503(kept.configure().fetch)) == kept.port["device_id"]
    assert remade.wire.offered(remade.mac) == "10.0.0.6"
    assert_try_again(remade.configure().fetch())
    assert kept.resolve(SERVER_V4, "host-10-0-0-5") == ["10.0.0.5"]

    remade.unplug()
    again = site.plug(remade.port)
    assert again.wire.offered(again.mac) == "10.0.0.6"

    # After a reboot, the same name and index can be another instance's device.
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    restart_worker(site, site.saved.read_text().replace(boot, new_id()))
    assert kept.wire.offered(kept.mac, seconds=30, resend=0.1) == "10.0.0.5"
    assert_try_again(kept.fetch())


def test_recreated_namespace_has_a_new_epoch():
    """A new namespace reuses the old one's device indexes, and often its inode."""
    epochs = []
    for _ in range(10):
        with Namespace() as namespace, namespace.inside():
            epochs.append(taps.epoch())
            assert taps.epoch() == epochs[-1]
    assert len(set(epochs)) == 10


def test_state_file_in_format_1_loads(site):
    site.saved.parent.parent.mkdir(0o700)
    site.saved.parent.mkdir()
    shutil.copy(FORMAT_1, site.saved)
    [port] = json.loads(FORMAT_1.read_text())["ports"]
    start_alone(site)
    vm = site.plug(port)
    with vm.wire.probe(vm.mac) as probe:
        offer, (_, reply) = probe.ask4(dhcp_probe.DISCOVER), probe.lease6()
    assert (offer["address"], offer[12], offer[67]) == ("10.0.0.5", b"web", b"boot.efi\0")
    assert (offer[6], offer[26]) == (bytes([192, 0, 2, 53]), (1450).to_bytes(2))
    assert bytes([24, 198, 51, 100, 10, 0, 0, 9]) in offer[121]
    assert list(reply["addresses"]) == ["2001:db8::5"]
    assert "Cannot use" not in site.agent.output


@pytest.fixture(scope="module")
def vm(running):
    return running.boot(running.network("10.0.0.0/24"), "10.0.0.5")


@pytest.mark.parametrize(
    ("corrupt", "reason"),
    [
        (lambda text: text[: len(text) // 2], "JSONDecodeError"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "its format is 2"),
        (lambda text: text.replace('"node-1"', '"node-9"'), "it is for the host node-9"),
        (lambda text: text.replace('"mtu": 1450', '"mtu": Infinity'), "OverflowError"),
    ],
    ids=["cut", "newer", "foreign", "absurd"],
)
def test_an_unusable_file_is_reported_and_rebuilt(running, vm, corrupt, reason):
    wait.until(lambda: vm.outer in running.saved_text())
    good = running.saved.read_text()
    restart_worker(running, corrupt(good))
    wait.until(lambda: f"guests.json ({reason}" in running.agent.output.replace("ValueError('", ""))
    assert vm.wire.offered(vm.mac, seconds=30, resend=0.1) == "10.0.0.5"
    wait.until(lambda: running.saved.read_text() == good)


@contextlib.contextmanager
def mounted(folder, *arguments):
    subprocess.run(["mount", *arguments, folder], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def test_saved_and_new_guests_are_served_with_a_read_only_disk(running, vm):
    wait.until(lambda: vm.outer in running.saved_text())
    private = running.saved.parent.parent
    with mounted(private, "--bind", "-o", "ro", private):
        with running.neutron.failing():
            (worker := running.agent.child(DHCP_WORKER)).kill()
            running.agent.child(DHCP_WORKER, other_than=[worker])
            assert vm.wire.offered(vm.mac, seconds=30, resend=0.1) == "10.0.0.5"
            assert owner(past_503(vm.configure().fetch)) == vm.port["device_id"]
        new = running.boot(vm.port["network_id"], "10.0.0.6").configure()
        assert owner(past_503(new.fetch)) == new.port["device_id"]
        wait.until(lambda: "Read-only file system" in running.agent.output)
        wait.until(lambda: running.metric("host_state_unsaved") == 1)
        running.wait_synced()


def test_full_disk_loses_no_pin_and_is_written_once_space_is_freed(site):
    site.saved.parent.mkdir(0o700, parents=True)
    site.enter_context(mounted(site.saved.parent, "-t", "tmpfs", "-o", "size=64k", "none"))
    (filler := site.saved.with_name("filler")).write_bytes(bytes(2**16))
    site.start()
    vm = site.boot(site.network("10.0.0.0/24"), "10.0.0.5").configure()
    assert owner(past_503(vm.fetch)) == vm.port["device_id"]
    new_owner = site.nova.add_instance("new_owner")
    site.neutron.change_port(vm.port, device_id=new_owner.id, project_id=new_owner.project_id)

    worker = site.agent.child(DHCP_WORKER)
    site.agent.signal(signal.SIGHUP)
    wait.until(lambda: not is_running(worker))
    site.wait_synced()
    site.host.wait_captured(vm)
    assert past_503(vm.fetch).status == 404
    assert not site.saved.exists()
    filler.unlink()
    wait.until(lambda: vm.outer in site.saved_text())


@pytest.mark.long
def test_frozen_disk_does_not_block_syncs(site):
    site.saved.parent.mkdir(0o700, parents=True)
    (image := site.folder / "disk.img").write_bytes(bytes(2**22))
    subprocess.run(["mkfs.ext4", "-q", image], check=True)
    site.enter_context(mounted(site.saved.parent, "-o", "loop", image))
    site.start()
    first = site.boot(network := site.network("10.0.0.0/24"), "10.0.0.5")
    wait.until(lambda: first.outer in site.saved_text())
    subprocess.run(["fsfreeze", "--freeze", site.saved.parent], check=True)
    try:
        for address in "10.0.0.6", "10.0.0.7":
            vm = site.boot(network, address).configure()
            assert owner(past_503(vm.fetch)) == vm.port["device_id"]
        wait.until(lambda: site.metric("host_state_unsaved") == 1)
    finally:
        subprocess.run(["fsfreeze", "--unfreeze", site.saved.parent], check=True)
    wait.until(lambda: vm.outer in site.saved_text())
