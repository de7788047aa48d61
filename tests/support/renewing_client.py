"""A real dhcpcd that holds an IPv4 and an IPv6 lease, and renews them when it is told to."""

import contextlib
import signal
import subprocess
import tempfile
from pathlib import Path

from tests.support import wait
from tests.support.dhcp_clients import DEVICE

# This replaces dhcpcd's own script, which would rewrite resolv.conf and the host name.
_SCRIPT = """#!/bin/sh
case $reason in PREINIT | CARRIER) exit ;; esac
echo $reason $new_ip_address $new_dhcp6_ia_na1_ia_addr1 >> "$0.events"
"""
# No router advertises here, so it is told to ask for an IPv6 address.
_CONFIG = f"nodev\nnoarp\nnoipv4ll\nnodelay\nnoipv6rs\nduid\ninterface {DEVICE}\nia_na\n"
_PRIVATE = 'mount --bind "$0" /run && mount -t tmpfs none /var/lib && exec "$@"'


class RenewingClient(contextlib.ExitStack):
    """A context manager, which is entered once the guest has both addresses."""

    def __init__(self, guest, ipv4, ipv6):
        super().__init__()
        self._guest, self._addresses, self._seen = guest, (ipv4, ipv6), 0

    def __enter__(self):
        with contextlib.ExitStack() as undo:
            undo.push(self)
            self._folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="mp-")))
            script, config = self._folder / "script", self._folder / "config"
            script.write_text(_SCRIPT)
            script.chmod(0o755)
            config.write_text(_CONFIG)
            (self._folder / "script.events").touch()
            (run := self._folder / "run").mkdir()
            private = ["ip", "netns", "exec", self._guest.name, "unshare", "--mount", "--uts"]
            command = ["dhcpcd", "-dB", "-f", config, "-c", script, DEVICE]
            with open(self._folder / "log", "w") as log:
                self._client = subprocess.Popen(
                    [*private, "sh", "-c", _PRIVATE, run, *command], stdout=log, stderr=log
                )
            # Its helpers end with the guest's namespace.
            self.callback(self._client.wait)
            self.callback(self._client.kill)
            self._expect("BOUND")
            undo.pop_all()
        return self

    def _expect(self, reason):
        def events():
            return (self._folder / "script.events").read_text().splitlines()[self._seen :]

        with contextlib.suppress(AssertionError):
            wait.until(lambda: len(events()) >= 2, 60)
        ipv4, ipv6 = self._addresses
        expected, found = [f"{reason} {ipv4}", f"{reason}6 {ipv6}"], sorted(events())
        assert found == expected, f"{found}\n{(self._folder / 'log').read_text()[-4000:]}"
        self._seen += 2

    def assert_renews(self):
        """Both leases are extended by their server. A client that has to start over fails."""
        [pid_file] = self._folder.glob("run/**/*pid")
        [manager] = (p for p in self._guest.processes() if p.pid == int(pid_file.read_text()))
        manager.send_signal(signal.SIGUSR1)
        self._expect("RENEW")
