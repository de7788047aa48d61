import types

from metadata_proxy import systemd
from tests.functional.units import Notifications


def test_a_long_watchdog_is_still_patted_every_second(monkeypatch, tmp_path):
    with Notifications(tmp_path / "notify") as notes:
        monkeypatch.setenv("NOTIFY_SOCKET", notes.name)
        monkeypatch.setenv("WATCHDOG_USEC", "60000000")
        notifier = systemd.Notifier()
        for second in range(1, 4):
            monkeypatch.setattr(systemd, "time", types.SimpleNamespace(monotonic=second.__float__))
            notifier.pat_watchdog()
            notifier.pat_watchdog()
            assert notes.pats() == second
