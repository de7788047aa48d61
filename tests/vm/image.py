"""A small Debian 12 tree, built once and kept in LAB_DIR. Nothing in it runs on this machine."""

import hashlib
import os
import shutil
import subprocess
from pathlib import Path

from tests.lab import install

INSIDE = Path(__file__).with_name("inside")
MIRROR = "http://deb.debian.org/debian"
PACKAGES = (
    "linux-image-cloud-amd64 initramfs-tools systemd-sysv udev dbus kmod procps iproute2 "
    # For a guest.
    "cloud-init ifupdown isc-dhcp-client openssh-server "
    # For a host.
    "python3-oslo.rootwrap sudo dnsmasq-base dnsmasq-utils haproxy nftables "
    "openvswitch-switch ovn-host logrotate udhcpc jq"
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
    root = lab.root / "vm" / f"debian-{recipe}"
    root.parent.mkdir(parents=True, exist_ok=True)
    with install.exclusive(root.with_name("build.lock")):
        if root.exists():
            return root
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


def write_disk(lab, folder, extra):
    """Make a disk in `folder` from the tree. `extra` maps paths in it to files or folders here."""
    copy, disk = folder / "root", folder / "disk"
    subprocess.run(["cp", "--archive", "--link", tree(lab), copy], check=True)
    control = {
        "usr/local/lib/control.py": INSIDE / "control.py",
        "etc/systemd/system/control.service": INSIDE / "control.service",
    }
    for path, source in (control | extra).items():
        (copy / path).parent.mkdir(parents=True, exist_ok=True)
        subprocess.run(
            ["cp", "--archive", "--no-target-directory", source, copy / path], check=True
        )
    wanted = copy / "etc/systemd/system/multi-user.target.wants"
    (wanted / "control.service").symlink_to("../control.service")
    for name in "haproxy", "openvswitch-switch", "ovn-host":
        (wanted / f"{name}.service").unlink()
    mke2fs = ["mke2fs", "-q", "-t", "ext4", "-d", copy, disk, "3G"]
    subprocess.run(mke2fs, stdout=subprocess.DEVNULL, check=True)
    return disk
