"""The lines about taps and networks, and their limits."""

import logging
import select
import threading
import time
from dataclasses import replace

import pytest

from metadata_proxy.agents.compute import change_log
from metadata_proxy.agents.compute.change_log import ChangeLog, Matches
from metadata_proxy.agents.compute.tap_state import TapState
from metadata_proxy.agents.compute.taps import Tap, name_for
from metadata_proxy.monitoring.logs import channel
from metadata_proxy.monitoring.logs.guest_log import LINES_AT_ONCE, LINES_PER_SECOND
from tests.support import wait
from tests.support.host_samples import inventory, port, tap


@pytest.fixture
def sending(caplog):
    """Send the log to a real channel. Yields the channel's two ends."""
    caplog.set_level(logging.INFO, change_log.LOG.name)
    ours, theirs = channel.create()
    logging.root.addHandler(sender := channel.LogSender(ours))
    with ours, theirs:
        yield ours, channel.DatagramQueue(theirs)
        logging.root.removeHandler(sender)


def start():
    threading.Thread(target=(log := ChangeLog("Neutron")).run, daemon=True).start()
    return log


def read_until(receiver, text):
    found = [""]
    while text not in found[-1]:
        found.append(receiver.get(60).msg)
    return found


def test_a_start_with_1000_guests_and_a_stalled_writer_loses_no_line(sending):
    ours, receiver = sending
    ports = [replace(port(5), id=f"{number:011}") for number in range(1000)]
    states = {Tap(name_for(each.id), n): TapState() for n, each in enumerate(ports)}
    start().note(inventory(*ports), states)
    wait.until(lambda: not select.select([], [ours], [], 0)[1], what="the channel to back up")
    for _ in range(50):
        change_log.LOG.error("It broke")
    found = read_until(receiver, f"Matched {name_for(ports[-1].id)}")
    assert sum(line.startswith("Matched") for line in found) == 1000
    assert found.count("It broke") == 50


def test_a_tap_that_keeps_coming_back_has_a_limit(sending):
    log, began, found = start(), time.monotonic(), inventory(port(5), port(6))
    for _ in range(200):
        log.note(found, {tap(5): TapState()})
        log.note(found, {})
    log.note(found, {tap(6): TapState()})
    lines = read_until(sending[1], f"Matched {tap(6).name}")
    most = LINES_AT_ONCE + LINES_PER_SECOND * (time.monotonic() - began)
    for subject in f"port {port(5).id}", "guest on this host":
        assert 0 < sum(subject in line for line in lines) <= most


def test_a_tap_is_given_up_when_it_goes_or_when_no_port_comes():
    def lines(*pair):
        return [line for _, line in change_log.lines(*pair, "Neutron")]

    served = Matches.of(inventory(port(5)), {tap(5): TapState()})
    assert lines(served, served) == []
    assert lines(served, Matches())[0].endswith("the device was deleted or reopened")
    waiting, foreign = (Matches.of(inventory(), {tap(5): TapState(foreign=f)}) for f in (0, 1))
    assert lines(Matches(), waiting) == lines(foreign, foreign) == []
    assert lines(waiting, foreign) == [f"Gave up waiting for a usable port for {tap(5).name}"]
