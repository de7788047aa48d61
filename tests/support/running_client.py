"""Real DHCP clients that keep running in a guest, set up its addresses and routes, and renew."""

import contextlib
import re
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import psutil

from tests.support import wait

PACKAGES = ("systemd",)
CLIENTS = ("dhclient", "dhcpcd", "udhcpc", "networkd")

# Each client gets its own state, and leaves this machine's resolv.conf and name alone. A read-only
# /sys tells systemd-networkd not to wait for udev.
_PRIVATE = """set -e
mount -t tmpfs none /run; mount -t tmpfs none /var/lib; mount -o remount,ro,bind /sys
mount -t tmpfs none /etc/dhcp/dhclient-enter-hooks.d
echo 'make_resolv_conf() { :; }' > /etc/dhcp/dhclient-enter-hooks.d/private
"""
_RECORD = 'echo "lease on $interface: ${reason:-$1}, resolvers $new_domain_name_servers$dns"\n'
# udhcpc leaves everything to its script. This one does as CirrOS and BusyBox's example do.
_UDHCPC = """[ "$1" = bound ] && ip address replace "$ip/$mask" dev "$interface" && (
    set -- ${staticroutes:-${router:+0.0.0.0/0 $router}}
    while [ $# -gt 0 ]; do ip route add "$1" via "$2" dev "$interface"; shift 2; done
)
"""
_SCRIPTS = {"dhclient": "/sbin/dhclient-script\n", "dhcpcd": "", "udhcpc": _UDHCPC, "networkd": ""}
_DHCPCD = "nodev\nnoarp\nnoipv4ll\nnodelay\noption domain_name_servers, classless_static_routes\n"


def _commands(client, devices, folder):
    script = folder / "script"
    if client == "dhclient":
        return [f"exec dhclient -4 -d --no-pid -sf {script} -lf /run/leases {' '.join(devices)}"]
    if client == "dhcpcd":
        (folder / "dhcpcd.conf").write_text(_DHCPCD)
        # One for each device: version 9.4 can lose routes if two replies reach one process at once.
        return [f"exec dhcpcd -4B -f {folder}/dhcpcd.conf -c {script} {d}" for d in devices]
    if client == "udhcpc":
        return [f"exec udhcpc -f -T1 -t60 -O staticroutes -i {d} -s {script}" for d in devices]
    unit = (
        f"[Match]\nName={' '.join(devices)}\n[Network]\nDHCP=ipv4\n[DHCPv4]\nClientIdentifier=mac"
    )
    return [
        f"mkdir -p /run/systemd/network; echo '{unit}' > /run/systemd/network/guest.network\n"
        "SYSTEMD_LOG_TARGET=console SYSTEMD_LOG_LEVEL=debug exec /lib/systemd/systemd-networkd"
    ]


class RunningClient(contextlib.ExitStack):
    """A context manager, which is entered once each of the devices has its lease."""

    def __init__(self, guest, client, *devices):
        super().__init__()
        self._guest, self._client, self._devices = guest, client, devices

    def __enter__(self):
        with contextlib.ExitStack() as undo:
            undo.push(self)
            folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="mp-")))
            (script := folder / "script").write_text(
                f"#!/bin/sh\nexec >>{folder}/log 2>&1\n{_SCRIPTS[self._client]}{_RECORD}"
            )
            script.chmod(0o755)
            self._log = folder / "log"
            output = self.enter_context(self._log.open("a"))
            self._running = []
            self.callback(self._kill, set(self._guest.processes()))
            private = ["ip", "netns", "exec", self._guest.name, "unshare", "--mount", "--uts"]
            for command in _commands(self._client, self._devices, folder):
                argv = [*private, "sh", "-c", _PRIVATE + command]
                self._running.append(subprocess.Popen(argv, stdout=output, stderr=output))
            self._wait(lambda: all(map(self.resolvers, self._devices)), "the leases")
            undo.pop_all()
        return self

    def _kill(self, spared):
        for process in self._running:
            process.kill()
            process.wait()
        for helper in set(self._guest.processes()) - spared:
            with contextlib.suppress(psutil.NoSuchProcess):
                helper.kill()

    def _wait(self, condition, what):
        try:
            wait.until(condition, 45, what, interval=0.3)
        except AssertionError as error:
            raise AssertionError(f"{error}\n{self._log.read_text()[-5000:]}") from None

    def resolvers(self, device):
        if self._client != "networkd":
            found = re.findall(rf"lease on {device}: \w+, resolvers (.+)", self._log.read_text())
            return found[-1].split() if found else []
        with self._guest.inside():
            index = socket.if_nametoindex(device)
        state = Path(f"/proc/{self._running[0].pid}/root/run/systemd/netif/links/{index}")
        said = state.read_text() if state.exists() else ""
        found = re.search(r"^DNS=(.*)", said, re.MULTILINE)
        return found[1].split() if found and "ADMIN_STATE=configured" in said else []

    def _renewals(self, device):
        renewed = rf"lease on {device}: (RENEW|renew)|{device}: DHCPv4 client: ACK"
        return len(re.findall(renewed, self._log.read_text()))

    def wait_for_renewals(self):
        """Wait until each lease has been renewed by unicast. The renewal time must be short."""
        before = {device: self._renewals(device) for device in self._devices}

        def renewed():
            late = [d for d in self._devices if self._renewals(d) == before[d]]
            if self._client == "udhcpc":  # It ignores the renewal time that it is told.
                for device in late:
                    self._running[self._devices.index(device)].send_signal(signal.SIGUSR1)
                    self._wait(lambda d=device: self._renewals(d) > before[d], "udhcpc's renewal")
            return not late

        self._wait(renewed, "the renewals")
        said = self._log.read_text()
        assert not re.search(r"REBIND|broadcasting renew|NAK|EXPIRE", said), said
