"""A guest behind a persistent tap, which it holds open as QEMU does."""

import contextlib
import fcntl
import os
import select
import struct
import threading

from tests.support.compute_host import Vm, tap_name
from tests.support.dhcp_clients import DEVICE, Namespace

_TUNSETIFF, _IFF_TAP, _IFF_NO_PI = 0x400454CA, 0x2, 0x1000


def create(host, port):
    """Create the port's persistent tap, as os-vif does."""
    name = tap_name(port)
    host.ip(f"tuntap add {name} mode tap", f"link set {name} up")


def open_tap(namespace, name):
    """Open a tap. If it does not exist, it is created and lasts until the file is closed."""
    with namespace.inside():
        file = open("/dev/net/tun", "r+b", buffering=0)  # noqa: SIM115
    fcntl.ioctl(file, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _IFF_TAP | _IFF_NO_PI))
    return file


class TapVm(Vm):
    """A guest whose eth0 is a tap too. After `start`, a thread copies frames between both taps."""

    def __init__(self, port, host):
        super().__init__(port, host, None)
        self._running = contextlib.ExitStack()

    def __enter__(self):
        with contextlib.ExitStack() as undo:
            Namespace.__enter__(self)
            undo.callback(self.remove)
            self._own_end = undo.enter_context(open_tap(self, DEVICE))
            self.ip(f"link set {DEVICE} address {self.mac} up")
            self.configure()
            self._made = undo.pop_all()
        return self

    def start(self):
        host_end = self._running.enter_context(open_tap(self._host, self.outer))
        stop, stopper = os.pipe()
        thread = threading.Thread(target=_copy, args=(self._own_end, host_end, stop))
        thread.start()
        self._running.callback(os.close, stop)
        self._running.callback(thread.join)
        self._running.callback(os.close, stopper)
        return self

    def stop(self):
        self._running.close()

    def __exit__(self, *_):
        self.stop()
        self._made.close()


def _copy(one, other, stop):
    while stop not in (ready := select.select([one, other, stop], [], [])[0]):
        for source in ready:
            with contextlib.suppress(OSError):
                (other if source is one else one).write(source.read(2**16))
