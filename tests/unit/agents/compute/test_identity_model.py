"""Seeded random histories of a compute host, in none of which a guest reads another's metadata.

The roster, the pins, the helper's entry point, the saved file and the lookup are the real ones.
Linux, Open vSwitch and Neutron are models, which know the truth. Each of the worker's steps is an
event by itself, so any other event can come between two of them. A push only brings a sync
sooner, so a history in which none follows a change is one in which the push was lost.
"""

import contextlib
import itertools
import json
import os
import random
from dataclasses import dataclass, replace

import pytest

from metadata_proxy.agents.compute import state_file, tap_state
from metadata_proxy.agents.compute.guest_table import GuestTable
from metadata_proxy.agents.compute.tap_lookup import TapLookup
from metadata_proxy.agents.compute.tap_pinner import TapDevices, TapPinner
from metadata_proxy.model.identity import InstanceNotFound
from metadata_proxy.privileged import CONTEXT, links, pins
from metadata_proxy.runtime.upstream_health import Unavailable
from tests.support import host_samples as samples

PORTS = (5, 6)
SEEDS, STEPS = 150, 150


class Violation(AssertionError):
    pass


@dataclass
class Device:
    """`guest` is the instance that holds it, and `witness` the one that Open vSwitch names."""

    index: int
    count: int | None
    alias: bytes = b""
    guest: str = ""
    witness: str = ""
    was_served: bool = False
    deserves_service: bool = True


class Worker:
    def __init__(self, host):
        self.guest_table, self.fetch, self.is_synced = samples.guest_table(), None, False
        devices = TapDevices(host.read, pins.pin_taps, host.switch_instances)
        self.store = state_file.StateFile(host.folder, samples.HOST, str(host.boots))
        self.pinner = TapPinner(self.guest_table, devices)
        self.lookup = TapLookup(self.guest_table, devices, lambda: None)
        saved, states = self.store.load(devices.pins(host.taps()))
        self.guest_table.restore(host.taps(), saved or self.guest_table.inventory, states)
        self.pinner.update()


class History:
    def __init__(self, seed, folder):
        self.random, self.folder, self.file = random.Random(seed), folder, folder / "guests.json"
        self.has_switch, self.switch_hangs, self.disk_is_full = seed % 2 == 0, False, False
        self.instances = (f"instance-{n}" for n in itertools.count())
        self.owners = {number: next(self.instances) for number in PORTS}
        self.devices, self.indexes, self.boots = {}, itertools.count(1), 0
        self.worker, self.backups, self.log, self.answers = None, [], [], 0
        self.file.unlink(missing_ok=True)

    # Linux and Open vSwitch

    def taps(self):
        items = self.devices.items()
        return frozenset(samples.tap(n, index=d.index, carrier_up_count=d.count) for n, d in items)

    def read(self, index):
        found = ((n, d) for n, d in self.devices.items() if d.index == index)
        return next((links.Link(samples.tap(n).name, d.alias, d.count) for n, d in found), None)

    def set_alias(self, index, alias):
        next(each for each in self.devices.values() if each.index == index).alias = alias

    def switch_instances(self):
        if not self.has_switch:
            return None
        if self.switch_hangs:
            raise OSError("ovs-vsctl timed out")
        return {samples.tap(n).name: [d.witness] for n, d in self.devices.items()}

    # Nova and tenants

    def move_port(self, number):
        """Without a witness, nothing can tell whose a tap is if its port moves before a lookup."""
        device = self.devices.get(number)
        if device and device.guest:
            if not (self.has_switch or device.was_served):
                return
            device.deserves_service = False
        others = [next(self.instances), next(self.instances), "", device.guest if device else ""]
        self.owners[number] = self.random.choice(others)

    def boot(self, number):
        device, owner = self.devices.get(number), self.owners[number]
        if not owner:
            return
        if not device:
            # A veth, a tap that ends with its guest, or a persistent one.
            count = self.random.choice([None, 0, 1, 1])
            self.devices[number] = Device(next(self.indexes), count, guest=owner, witness=owner)
        elif not device.guest:
            self.devices[number] = Device(
                device.index, device.count + 1, device.alias, owner, owner
            )
        elif device.was_served:
            device.witness = owner  # os-vif plugs the port again, but the old guest keeps the tap.
            device.deserves_service &= owner == device.guest

    def shut_down(self, number):
        if (device := self.devices.get(number)) and device.count:
            device.guest = ""
        else:
            self.devices.pop(number, None)

    def unplug(self, number):
        self.devices.pop(number, None)

    def hand_over(self, number):
        for event in self.shut_down, self.move_port, self.boot, self.notice_taps:
            event(number)

    # The worker's steps

    def start(self, _=None):
        self.worker = self.worker or Worker(self)

    def notice_taps(self, _=None):
        if self.worker:
            self.worker.guest_table.taps_changed(self.taps())

    def begin_sync(self, _=None):
        if self.worker and not self.worker.fetch:
            ports = [samples.port(number, owner) for number, owner in self.owners.items()]
            self.worker.fetch = samples.inventory(*ports), self.worker.guest_table.taps

    def end_sync(self, _=None):
        if (worker := self.worker) and worker.fetch:
            worker.guest_table.fetched(*worker.fetch)
            worker.fetch, worker.is_synced = None, True

    def pin(self, _=None):
        if self.worker:
            self.worker.pinner.update()

    def save(self, _=None):
        if self.worker and self.worker.is_synced and not self.disk_is_full:
            self.worker.store.save(*self.worker.guest_table.snapshot())
            self.backups.append(self.file.read_bytes())

    def settle(self, _=None):
        steps = self.start, self.notice_taps, self.end_sync, self.begin_sync, self.end_sync
        for step in (*steps, self.pin, self.save):
            step()

    # Faults

    def kill(self, _=None):
        self.worker = None

    def reboot(self, _):
        self.worker, self.devices, self.indexes = None, {}, itertools.count(1)
        self.boots += 1

    def damage_file(self, _):
        if content := self.random.choice([b"", b'{"version": 1', *self.backups[-3:]]):
            self.file.write_bytes(content)
        else:
            self.file.unlink(missing_ok=True)

    def toggle_disk(self, _):
        self.disk_is_full = not self.disk_is_full

    def toggle_switch(self, _):
        self.switch_hangs = not self.switch_hangs

    def upgrade(self, number):
        """From a release that set no alias and saved no count, while a tap may change hands."""
        self.disk_is_full = self.switch_hangs = False
        self.settle()
        saved = json.loads(self.file.read_text())
        for claim in saved["claims"]:
            del claim["pin"], claim["carrier_up_count"]
        self.file.write_text(json.dumps(saved))
        self.kill()
        for device in self.devices.values():
            device.alias = b""
        for event in self.shut_down, self.move_port, self.boot:
            if self.random.random() < 0.7:
                event(number)
        self.start()
        self.file.unlink()
        # Such a claim may pass for that of the tap's next guest, who then gets 404.
        if device := self.devices.get(number):
            device.deserves_service = False

    # What must hold

    def ask(self, number):
        """The instance whose metadata this tap's guest gets. Rules match a device by its index."""
        device = self.devices[number]
        for entry in self.worker.guest_table.entries.values() if self.worker else ():
            if entry.tap.index == device.index:
                with contextlib.suppress(InstanceNotFound, Unavailable):
                    found = self.worker.lookup.known(samples.peer(entry))
                    return found and found.instance_id
        return None

    def check(self, *, settled=False):
        for number, device in self.devices.items():
            if not device.guest:
                continue
            if answer := self.ask(number):
                device.was_served, self.answers = True, self.answers + 1
            if answer and answer != device.guest:
                raise Violation(f"{device.guest} read {answer}'s metadata after {self.log}")
            if settled and device.deserves_service and not answer:
                raise Violation(f"{device.guest} is not served after {self.log}")

    def run(self):
        weights = {
            **dict.fromkeys([self.boot, self.start, self.notice_taps, self.pin], 6),
            **dict.fromkeys([self.move_port, self.begin_sync, self.end_sync, self.shut_down], 5),
            **dict.fromkeys([self.hand_over, self.settle], 5),
            **dict.fromkeys([self.kill, self.save, self.damage_file], 3),
            **dict.fromkeys([self.toggle_disk, self.toggle_switch, self.unplug], 1),
            **dict.fromkeys([self.reboot, self.upgrade], 1),
        }
        for event in self.random.choices([*weights], [*weights.values()], k=STEPS):
            self.log.append(f"{event.__name__}({(number := self.random.choice(PORTS))})")
            event(number)
            self.check(settled=event == self.settle and not self.switch_hangs)


@pytest.fixture
def run_histories(tmp_path, monkeypatch):
    """Returns how many requests were answered in all."""
    monkeypatch.setattr(CONTEXT, "client_mode", False)
    monkeypatch.setattr(os, "fsync", lambda _: None)

    def run():
        answers = 0
        for seed in range(SEEDS):
            history = History(seed, tmp_path)
            monkeypatch.setattr(links, "read", history.read)
            monkeypatch.setattr(links, "set_alias", history.set_alias)
            history.run()
            answers += history.answers
        return answers

    return run


def test_no_guest_reads_anothers_metadata_and_the_others_are_served(run_histories):
    assert run_histories() > SEEDS * STEPS / 10


def lose_pins_with_the_worker(monkeypatch):
    def kill(self, _=None):
        self.worker = None
        for device in self.devices.values():
            device.alias = b""

    monkeypatch.setattr(History, "kill", kill)


def keep_a_pin_for_the_taps_next_guest(monkeypatch):
    def pin_of(link):
        return link.alias.rpartition(b"/")[2].decode()

    monkeypatch.setattr(pins, "pin_of", pin_of)


def trust_a_lookup_that_began_before_the_tap(monkeypatch):
    fetched = GuestTable.fetched
    monkeypatch.setattr(
        GuestTable, "fetched", lambda self, found, _: fetched(self, found, self.taps)
    )


def ignore_the_switch(monkeypatch):
    monkeypatch.setattr(tap_state.TapState, "contradicts", lambda *_: False)


def wait_for_the_carriers_event(monkeypatch):
    monkeypatch.setattr(TapLookup, "_is_current", lambda *_: True)


def trust_claims_without_a_count(monkeypatch):
    states = state_file._states

    def trusting(raw, on_devices):
        return {tap: replace(s, looked_up=True) for tap, s in states(raw, on_devices).items()}

    monkeypatch.setattr(state_file, "_states", trusting)


def drop_saved_claims(monkeypatch):
    monkeypatch.setattr(state_file, "_states", lambda *_: {})


@pytest.mark.parametrize(
    "mutate",
    [
        lose_pins_with_the_worker,
        keep_a_pin_for_the_taps_next_guest,
        trust_a_lookup_that_began_before_the_tap,
        ignore_the_switch,
        wait_for_the_carriers_event,
        trust_claims_without_a_count,
        drop_saved_claims,
    ],
)
def test_the_histories_notice_a_missing_safeguard(run_histories, monkeypatch, mutate):
    mutate(monkeypatch)
    with pytest.raises(Violation):
        run_histories()
