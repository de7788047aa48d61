"""A small Debian 12 tree, built once and kept in LAB_DIR. Nothing in it runs on this machine."""

import hashlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.lab import install

INSIDE = Path(__file__).with_name("inside")
MIRROR = "http://deb.debian.org/debian"
PACKAGES = (
    "linux-image-cloud-amd64 initramfs-tools systemd-sysv udev dbus kmod procps iproute2 "
    # For a guest.
    "cloud-init ifupdown isc-dhcp-client openssh-server "
    # For a host.
    "python3-venv python3-oslo.rootwrap sudo dnsmasq-base dnsmasq-utils haproxy nftables "
    "openvswitch-switch logrotate udhcpc"
)
BUILD = r"""
root=$1 mirror=$2 packages=$3
debootstrap --variant=minbase bookworm "$root" "$mirror"
printf '#!/bin/sh\nexit 101\n' >"$root/usr/sbin/policy-rc.d"
chmod +x "$root/usr/sbin/policy-rc.d"
cp /etc/hosts "$root/etc/hosts"
mount -t proc proc "$root/proc"
chroot "$root" apt-get -qy -o Dpkg::Options::=--force-unsafe-io --no-install-recommends \
    install $packages
chroot "$root" apt-get clean
cd "$root"
rm usr/sbin/policy-rc.d etc/ssh/ssh_host_*
echo '127.0.0.1 localhost' >etc/hosts
echo debian >etc/hostname
: >etc/resolv.conf
: >etc/machine-id
"""


def tree(lab):
    """Return the folder that holds the system's files."""
    recipe = hashlib.sha256((PACKAGES + BUILD).encode()).hexdigest()[:8]
    root = lab.dir / "vm" / f"debian-{recipe}"
    if not root.exists():
        install.apt("debootstrap")
        unfinished = root.with_suffix(".part")
        shutil.rmtree(unfinished, ignore_errors=True)
        unfinished.mkdir(parents=True)
        # No mount or process of the build outlives these namespaces.
        apart = ["unshare", "--mount", "--uts", "--pid", "--kill-child", "--mount-proc"]
        subprocess.run(
            [*apart, "sh", "-ec", BUILD, "build", unfinished, MIRROR, PACKAGES],
            env=dict(os.environ, DEBIAN_FRONTEND="noninteractive"),
            stdin=subprocess.DEVNULL,
            check=True,
            timeout=1800,
        )
        unfinished.rename(root)
    return root


def disk(lab):
    """Return a file system made of the tree, with the service that runs the tests' commands."""
    root = tree(lab)
    added = {"control.py": "usr/local/lib", "control.service": "etc/systemd/system"}
    recipe = hashlib.sha256(b"".join((INSIDE / name).read_bytes() for name in added))
    path = root.with_suffix(f".{recipe.hexdigest()[:8]}.ext4")
    if not path.exists():
        with tempfile.TemporaryDirectory(dir=root.parent) as scratch:
            copy, unfinished = Path(scratch, "root"), Path(scratch, "disk")
            subprocess.run(["cp", "--archive", "--link", root, copy], check=True)
            for name, folder in added.items():
                shutil.copy(INSIDE / name, copy / folder)
            wanted = copy / "etc/systemd/system/multi-user.target.wants"
            (wanted / "control.service").symlink_to("../control.service")
            for name in "haproxy", "openvswitch-switch":
                (wanted / f"{name}.service").unlink()
            subprocess.run(["mke2fs", "-q", "-t", "ext4", "-d", copy, unfinished, "3G"], check=True)
            unfinished.rename(path)
    return path
