"""The image under qemu. Its only network devices are taps, and its disk is thrown away."""

import contextlib
import json
import socket
import subprocess
import tempfile
import uuid
from pathlib import Path

from tests.lab import install
from tests.support import wait
from tests.vm import image

# An emulated processor is some twenty times slower than a real one.
BOOT_SECONDS = 600
KERNEL_ARGUMENTS = (
    "root=/dev/vda rw console=ttyS0 net.ifnames=0 mitigations=off cryptomgr.notests quiet "
    "norandmaps init_on_alloc=0 systemd.mask=getty.target systemd.mask=timers.target"
)


class Shell:
    """Runs bash scripts as root in the machine. A script ends at its first failing command."""

    def __init__(self, path):
        self.path = path

    def attempt(self, script, timeout=180):
        """Return the exit status, and all that the script printed."""
        job = {"id": uuid.uuid4().hex, "script": script, "timeout": timeout}
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(timeout + 30)
            connection.connect(str(self.path))
            connection.sendall(f"{json.dumps(job)}\n".encode())
            for line in connection.makefile():
                if job["id"] in line:
                    reply = json.loads(line)
                    return reply["status"], reply["output"].strip()
        raise AssertionError("qemu has ended")

    def run(self, script, timeout=180):
        status, output = self.attempt(script, timeout)
        assert status == 0, f"status {status} from:\n{script}\n{output[-4000:]}"
        return output

    def succeeds(self, script):
        return self.attempt(script)[0] == 0

    def reboot(self):
        def restarts():
            return self.path.with_name("console").read_bytes().count(b"Restarting system")

        before = restarts()
        self.run("systemd-run --on-active 1 --timer-property AccuracySec=1 systemctl reboot")
        wait.until(lambda: restarts() > before, BOOT_SECONDS, "the machine to go down", 0.5)
        self.attempt("systemctl is-system-running --wait", BOOT_SECONDS)

    def write(self, path, text):
        self.run(f"mkdir -p $(dirname {path})\ncat >{path} <<'END_OF_FILE'\n{text}\nEND_OF_FILE")


@contextlib.contextmanager
def tap(namespace, name, bridge=None):
    assert namespace.show("route", "show", "default") == [], "the namespace has a way out"
    namespace.ip(f"tuntap add {name} mode tap")
    try:
        namespace.ip(f"link set {name} up" + (f" master {bridge}" if bridge else ""))
        yield
    finally:
        namespace.ip(f"link delete {name}")


def _accelerators():
    """List qemu's accelerators. KVM without hardware support (PVM) cannot boot Debian's kernel."""
    helped = {"vmx", "svm"}.intersection(Path("/proc/cpuinfo").read_text().split())
    return ["-accel", "kvm", "-accel", "tcg"] if helped else ["-accel", "tcg"]


@contextlib.contextmanager
def booted(lab, namespace, nics, *options, kernel_arguments="", files=None):
    """Yield a Shell once the machine is up. `nics` maps taps to MACs, and `options` are qemu's."""
    install.apt("qemu-system-x86")
    root = image.tree(lab)
    with tempfile.TemporaryDirectory(dir=root.parent) as folder:
        disk = image.write_disk(lab, Path(folder), files or {})
        console, shell = Path(folder, "console"), Shell(Path(folder, "control"))
        command = [
            *namespace.prefix,
            *("qemu-system-x86_64", *_accelerators(), "-m", "2048", "-smp", "2"),
            *("-nodefaults", "-display", "none", "-serial", f"file:{console}"),
            *("-kernel", root / "vmlinuz", "-initrd", root / "initrd.img"),
            *("-append", f"{KERNEL_ARGUMENTS} {kernel_arguments}"),
            *("-drive", f"file={disk},format=raw,if=virtio,cache=unsafe"),
            *("-device", "virtio-rng-pci", "-device", "virtio-serial-pci"),
            *("-chardev", f"socket,id=control,path={shell.path},server=on,wait=off"),
            *("-device", "virtserialport,chardev=control,name=control"),
            *options,
        ]
        for device, mac in nics.items():
            command += ["-netdev", f"tap,id={device},ifname={device},script=no,downscript=no"]
            command += ["-device", f"virtio-net-pci,netdev={device},mac={mac},romfile="]
        with subprocess.Popen(command, stdin=subprocess.DEVNULL) as qemu:
            try:
                # qemu opens the console once the socket listens.
                wait.until(console.exists, 60, "qemu to start")
                shell.run("true", BOOT_SECONDS)
                yield shell
            finally:
                qemu.kill()
                if console.exists():
                    print(console.read_text(errors="replace")[-6000:])
