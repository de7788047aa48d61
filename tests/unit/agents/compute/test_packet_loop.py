"""How the packet loop counts, logs, defers and answers frames."""

import contextlib
import socket
import threading
import types

import pytest
from scapy.layers.l2 import ARP, Ether

from metadata_proxy.agents.compute import packet_loop
from tests.support import host_packets as packets
from tests.support import wait
from tests.support.host_packets import MARK, SERVER_V4, handler
from tests.unit.protocols.link.test_frames import DISCOVER, INFORMATION, MALFORMED


class Stop(Exception):
    pass


@pytest.fixture
def serving(monkeypatch):
    """A PacketLoop on one end of a socket pair. Tests set `syncing` to defer its answers."""
    ours, theirs = socket.socketpair(type=socket.SOCK_DGRAM)
    theirs.settimeout(30)
    state = types.SimpleNamespace(wire=theirs, handlers={MARK: handler()}, syncing=False, counts={})

    def count(kind, number):
        if state.counts is None:
            raise Stop
        state.counts[kind] = state.counts.get(kind, 0) + number

    def check_port(port_id):
        state.syncing |= (is_old := port_id == getattr(state, "old_port", None))
        return is_old

    def run():
        with contextlib.suppress(Stop):
            packet_loop.PacketLoop(ours, state, lambda: state.syncing, check_port).run()

    monkeypatch.setattr(packet_loop.metrics, "FRAMES", types.SimpleNamespace(add=count))
    thread = threading.Thread(target=run, daemon=True)
    with ours, theirs:
        thread.start()
        yield state
        state.counts = None
        theirs.send(b"")
        thread.join()


def test_malformed_and_unknown_frames_are_counted_and_the_loop_continues(serving):
    for frame in *MALFORMED.values(), bytes(6) + DISCOVER[6:], DISCOVER:
        serving.wire.send(frame)
    assert serving.wire.recv(2000) == handler().respond(DISCOVER)[1]
    expected = {"malformed": len(MALFORMED), "unknown": 1, "dhcp4": 1}
    wait.until(lambda: serving.counts == expected, what="the counts")


def test_fault_in_one_guests_answer_is_logged_once_and_stops_no_other(serving, caplog):
    serving.handlers[bytes(6)] = types.SimpleNamespace(
        guest=handler().guest, declined_by="", respond=lambda _: 1 / 0
    )
    for frame in bytes(6) + DISCOVER[6:], bytes(6) + DISCOVER[6:], DISCOVER:
        serving.wire.send(frame)
    assert serving.wire.recv(2000) == handler().respond(DISCOVER)[1]
    assert len(caplog.records) == 1


def test_delayed_renewal_reply_is_sent(serving):
    serving.wire.send(renewal := packets.frame4(packets.message4(3, address="10.0.0.5")))
    assert serving.wire.recv(2000) == handler().respond(renewal)[1]


def test_dhcp_waits_for_a_sync_that_is_due_but_arp_does_not(serving, monkeypatch):
    monkeypatch.setattr(packet_loop, "PATIENCE_SECONDS", 600)
    serving.syncing = True
    for frame in DISCOVER, INFORMATION, packets.arp(SERVER_V4):
        serving.wire.send(frame)
    assert ARP in Ether(serving.wire.recv(2000))
    serving.handlers = {MARK: (newer := handler(domain="new.example"))}
    serving.syncing = False
    replies = {serving.wire.recv(2000), serving.wire.recv(2000)}
    assert replies == {newer.respond(frame)[1] for frame in (DISCOVER, INFORMATION)}


def test_dhcp_waits_for_the_check_that_it_starts(serving, monkeypatch):
    monkeypatch.setattr(packet_loop, "PATIENCE_SECONDS", 600)
    serving.old_port = handler().guest.port.id
    for frame in DISCOVER, packets.arp(SERVER_V4):
        serving.wire.send(frame)
    assert ARP in Ether(serving.wire.recv(2000))
    serving.old_port, serving.syncing = None, False
    assert serving.wire.recv(2000) == handler().respond(DISCOVER)[1]


def test_deferred_request_is_answered_if_the_sync_never_ends(serving, monkeypatch):
    monkeypatch.setattr(packet_loop, "PATIENCE_SECONDS", 0.01)
    serving.syncing = True
    serving.wire.send(DISCOVER)
    assert serving.wire.recv(2000) == handler().respond(DISCOVER)[1]


def test_decline_is_logged_once_for_each_handler(serving, caplog):
    decline = packets.frame4(packets.message4(4, {50: packets.ip("10.0.0.5")}))
    for lines in 1, 2:
        serving.handlers = {MARK: handler()}
        for frame in decline, decline, decline, DISCOVER:
            serving.wire.send(frame)
        serving.wire.recv(2000)
        assert len(caplog.records) == lines
        assert handler().guest.port.id in caplog.records[-1].message
