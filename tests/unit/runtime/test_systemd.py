import contextlib
import socket
import types

from metadata_proxy.runtime import systemd
from tests.support.units import Notifications


def test_watchdog_with_a_long_timeout_is_still_pinged_every_second(monkeypatch, tmp_path):
    with Notifications(tmp_path / "notify") as notes:
        monkeypatch.setenv("NOTIFY_SOCKET", notes.name)
        monkeypatch.setenv("WATCHDOG_USEC", "60000000")
        notifier = systemd.SystemdNotifier()
        for second in range(1, 4):
            monkeypatch.setattr(systemd, "time", types.SimpleNamespace(monotonic=second.__float__))
            notifier.ping_watchdog()
            notifier.ping_watchdog()
            assert notes.pats() == second


def test_a_full_queue_delays_readiness_but_does_not_lose_it(monkeypatch, tmp_path):
    with Notifications(tmp_path / "notify") as notes:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as other:
            other.setblocking(False)
            with contextlib.suppress(BlockingIOError):
                while True:
                    other.sendto(b"X=1", notes.name)
        monkeypatch.setenv("NOTIFY_SOCKET", notes.name)
        notifier = systemd.SystemdNotifier()
        notifier.reloading()
        notifier.send("READY=1")
        notes.datagrams()
        notifier.flush()
        assert notes.states() == ["RELOADING=1", "READY=1"]
