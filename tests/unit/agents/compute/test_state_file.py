"""What guests.json keeps, what it is trusted for, and how its faults are contained."""

import ipaddress
import json
import os
import threading
from dataclasses import replace
from pathlib import Path

import pytest

from metadata_proxy.agents.compute import state_file, state_saver, tap_state
from metadata_proxy.agents.compute.tap_state import TapState
from metadata_proxy.agents.compute.taps import Tap
from metadata_proxy.model.port import AddressPair
from metadata_proxy.monitoring import metrics
from tests.support import host_samples as samples
from tests.support import wait

FORMAT_1 = Path(__file__).parents[3] / "support" / "guests-format-1.json"

PAIR = AddressPair("fa:16:3e:00:00:09", ipaddress.ip_network("10.0.0.9"))
PORT = samples.port(5, admin_state_up=False, port_security=False, address_pairs=(PAIR,))
TAP, PIN = samples.tap(5, carrier_up_count=1), tap_state.pin_for(PORT)
PINNED = TapState(looked_up=True, pin=PIN, on_device=True)
INVENTORY = samples.inventory(
    PORT,
    gateways=(samples.port(2, owner="network:dhcp"),),
    routed_subnets=frozenset({samples.SUBNET.id}),
    other_ports=frozenset({samples.numbered_id(2)}),
)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "guests.json"


@pytest.fixture
def saved(tmp_path):
    made = state_file.StateFile(tmp_path, samples.HOST, "epoch")
    made.save(INVENTORY, {TAP: PINNED, samples.tap(7): TapState(foreign=True)})
    return made


def test_what_is_saved_is_loaded(saved):
    assert saved.load({TAP: PIN, samples.tap(7): ""}) == (
        INVENTORY,
        {TAP: TapState(looked_up=True, pin=PIN), samples.tap(7): TapState(foreign=True)},
    )


@pytest.mark.parametrize("other", [{"index": 9}, {"carrier_up_count": 2}, {"name": "tap0"}])
def test_claim_is_ignored_for_another_or_a_reopened_device(saved, other):
    assert saved.load({replace(TAP, **other): ""}) == (INVENTORY, {})


def test_claim_is_ignored_after_a_reboot(saved, tmp_path):
    assert state_file.StateFile(tmp_path, samples.HOST, "later").load({TAP: ""}) == (INVENTORY, {})


def test_device_without_its_pin_needs_a_lookup(saved):
    assert saved.load({TAP: ""})[1] == {TAP: TapState(pin=PIN)}


def test_claims_outlast_a_wrong_host_and_a_damaged_record(saved, file, tmp_path):
    only_the_pin = None, {TAP: TapState(pin=PIN)}
    assert state_file.StateFile(tmp_path, "renamed", "epoch").load({TAP: PIN}) == only_the_pin
    file.write_text(file.read_text().replace(PORT.mac, "no MAC"))
    assert saved.load({TAP: PIN}) == only_the_pin


@pytest.mark.parametrize(("count", "looked_up"), [(None, True), (0, True), (1, False)])
def test_claim_without_a_count_pins_but_a_reopened_tap_needs_a_lookup(file, count, looked_up):
    file.write_text(FORMAT_1.read_text())
    raw = json.loads(file.read_text())
    tap = Tap(raw["claims"][0]["tap"], raw["claims"][0]["index"], carrier_up_count=count)
    inventory, states = state_file.StateFile(file.parent, raw["host"], raw["epoch"]).load({tap: ""})
    [port] = inventory.ports.values()
    assert states == {tap: TapState(looked_up=looked_up, pin=tap_state.pin_for(port))}
    assert port.admin_state_up


def test_earlier_release_finds_its_keys_and_no_instance_for_a_moved_port(saved, file):
    released, [claim] = json.loads(FORMAT_1.read_text()), json.loads(file.read_text())["claims"]
    assert json.loads(file.read_text()).keys() >= released.keys()
    assert claim.keys() >= released["claims"][0].keys()
    assert (claim["port"], claim["instance"], claim["project"]) == (PORT.id, "a", "project")
    saved.save(samples.inventory(replace(PORT, device_id="heir")), {TAP: PINNED})
    [claim] = json.loads(file.read_text())["claims"]
    assert (claim["instance"], claim["pin"]) == ("", PIN)


def test_pin_that_is_only_proposed_is_not_saved(saved):
    saved.save(INVENTORY, {TAP: TapState(looked_up=True, pin=PIN, proposed="a")})
    assert saved.load({TAP: ""})[1] == {}


def test_file_is_written_only_if_it_differs(saved, file):
    saved.save(INVENTORY, {})
    text = file.read_text()
    with file.open() as first:
        saved.save(INVENTORY, {})
        assert os.path.samestat(os.fstat(first.fileno()), file.stat())
    file.write_text("")
    saved.save(INVENTORY, {})
    assert file.read_text() == text


@pytest.mark.parametrize("content", [b"", b"[]", b"\xff\xfe\x00", b"[" * 10**5, b'{"version": 1}'])
def test_damaged_file_is_reported(saved, file, content, caplog):
    file.write_bytes(content)
    assert saved.load({TAP: PIN}) == (None, {})
    assert "Cannot use the saved guests.json" in caplog.text


def test_stalled_read_times_out(saved, file, monkeypatch, caplog):
    monkeypatch.setattr(state_file, "READ_SECONDS", 0.05)
    file.unlink()
    os.mkfifo(file)
    assert saved.load({}) == (None, {})
    assert "the disk does not answer" in caplog.text
    file.write_text("")


def test_missing_file_is_not_an_error(tmp_path, caplog):
    assert state_file.StateFile(tmp_path, samples.HOST, "epoch").load({TAP: PIN}) == (None, {})
    assert not caplog.records


def test_file_is_readable_only_by_its_owner(saved, file):
    assert file.stat().st_mode & 0o777 == 0o600


def test_later_format_is_ignored_with_its_claims(saved, file, caplog):
    file.write_text(json.dumps(json.loads(file.read_text()) | {"version": 2}))
    assert saved.load({TAP: PIN}) == (None, {})
    assert "its format is 2" in caplog.text


def test_invalid_pin_is_not_loaded(saved, file):
    file.write_text(file.read_text().replace(PIN, "no digest"))
    assert saved.load({TAP: ""}) == (None, {})


def test_without_a_folder_nothing_is_loaded_and_saving_fails():
    unopened = state_file.StateFile(None, samples.HOST, "epoch")
    assert unopened.load({TAP: PIN}) == (None, {})
    with pytest.raises(OSError, match="folder could not be opened"):
        unopened.save(INVENTORY, {})


def running_saver(save):
    threading.Thread(target=(made := state_saver.StateSaver(save)).run, daemon=True).start()
    return made


def test_stalled_save_is_reported_and_followed_by_one_more(monkeypatch, caplog):
    monkeypatch.setattr(state_saver, "_STALLED_SECONDS", 0)
    saves, disk = [], threading.Event()
    made = running_saver(lambda: saves.append(1) or disk.wait())
    made.request()
    wait.until(lambda: saves)
    for _ in range(5):
        made.request()
    assert (caplog.text.count("the disk does not answer"), metrics.UNSAVED.read()) == (1, 1)
    disk.set()
    wait.until(lambda: metrics.UNSAVED.read() == 0)
    assert len(saves) == 2


def test_failed_save_is_logged_once_and_tried_until_it_works(monkeypatch, caplog):
    monkeypatch.setattr(state_saver, "_RETRY_SECONDS", 0.01)
    tries = []

    def save():
        tries.append(1)
        if len(tries) < 4:
            raise OSError("No space left on device")

    running_saver(save).request()
    wait.until(lambda: len(tries) == 4 and metrics.UNSAVED.read() == 0)
    assert caplog.text.count("No space left") == 1
