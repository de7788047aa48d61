"""Installs from apt and pip. Whatever is already there is left alone; no daemon is started."""

import contextlib
import fcntl
import importlib.metadata
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.lab.layout import NEUTRON_RELEASE, LabError

PACKAGES = (
    "conntrack",
    "dhcpcd-base",
    "dnsmasq-base",
    "dnsmasq-utils",
    "etcd-client",
    "etcd-server",
    "ethtool",
    "haproxy",
    "iproute2",
    "iptables",
    "iputils-arping",
    "isc-dhcp-client",
    "keepalived",
    "mariadb-server",
    "nftables",
    "openvswitch-switch",
    "ovn-central",
    "ovn-host",
    "procps",
    "prometheus",
    "rabbitmq-server",
    "radvd",
    "udhcpc",
)
PINS = {
    "nova": "34.0.0",
    "pymysql": "1.2.4",
    "gunicorn": "27.0.1",
    "python-openstackclient": "10.5.0",
}


@contextlib.contextmanager
def exclusive(path):
    """Labs and test workers that install at the same time take turns."""
    with open(path, "a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


@contextlib.contextmanager
def _daemons_forbidden():
    policy = Path("/usr/sbin/policy-rc.d")
    with contextlib.ExitStack() as stack:
        if not policy.exists():
            stack.callback(policy.unlink)
            policy.write_text("#!/bin/sh\nexit 101\n")
            policy.chmod(0o755)
        yield


def _apt_get(*argv, cwd=None):
    subprocess.run(
        ["apt-get", "-qy", "-o", "DPkg::Lock::Timeout=300", *argv],
        env=dict(os.environ, DEBIAN_FRONTEND="noninteractive"),
        stdin=subprocess.DEVNULL,
        cwd=cwd,
        check=True,
        timeout=900,
    )


def _installed(package):
    query = ["dpkg-query", "-Wf", "${db:Status-Status}", package]
    return subprocess.run(query, capture_output=True, text=True).stdout == "installed"


def _apt_turn():
    return exclusive("/var/cache/apt/openstack-lab.lock")


def apt(*packages):
    """Install the Debian packages that are missing."""
    if missing := [package for package in packages if not _installed(package)]:
        with _apt_turn(), _daemons_forbidden():
            _apt_get("update")
            _apt_get("install", "--no-install-recommends", *missing)


def unpack(lab, package):
    """Return a directory holding a Debian package's files, without installing the package.

    None of its scripts runs and none of its units is enabled. Its dependencies are the caller's.
    """
    target = lab.root / "unpacked" / package
    target.parent.mkdir(parents=True, exist_ok=True)
    with _apt_turn():
        if not target.exists():
            with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
                _apt_get("update")
                _apt_get("download", package, cwd=scratch)
                [archive] = Path(scratch).glob("*.deb")
                subprocess.run(["dpkg-deb", "--extract", archive, f"{scratch}/files"], check=True)
                shutil.move(f"{scratch}/files", target)
    return target


def _pip(venv, wanted, *options):
    venv.mkdir(parents=True, exist_ok=True)
    with exclusive(venv / "install.lock"):
        if not (venv / "bin/pip").exists():
            subprocess.run([sys.executable, "-m", "venv", venv], check=True)
        site = [str(path) for path in venv.glob("lib/python*/site-packages")]
        present = {
            (found.name.lower(), found.version)
            for found in importlib.metadata.distributions(path=site)
        }
        if not present.issuperset(wanted.items()):
            pins = [f"{name}=={version}" for name, version in wanted.items()]
            # Compiling every module takes longer than all the rest, and few are ever imported.
            command = [venv / "bin/python", "-m", "pip", "install", "-q", "--no-compile"]
            subprocess.run([*command, *options, *pins], check=True, timeout=900)


def openstack(lab):
    """Give the lab a venv with Neutron and Nova, and a second one for an older Neutron."""
    if lab.venv != lab.nova_venv:
        series = lab.neutron_release.partition(".")[0]
        constraints = Path(__file__).with_name(f"neutron-{series}.txt")
        if not constraints.exists():
            raise LabError(f"list the libraries of Neutron {series} in {constraints}")
        wanted = {"neutron": lab.neutron_release, "pymysql": "1.1.0"}
        _pip(lab.venv, wanted, "--constraint", constraints)
    _pip(lab.nova_venv, {"neutron": NEUTRON_RELEASE, **PINS})


def calico_driver(lab):
    """Return a folder with the last networking-calico on PyPI, for use beside the lab's Neutron."""
    target = lab.root / "unpacked" / "networking-calico"
    if not target.exists():
        # Its driver fails with any later etcd3gw.
        pins = "networking-calico==3.12.0", "etcd3gw==2.3.0"
        command = [lab.nova_venv / "bin/python", "-m", "pip", "install", "-q", "--no-deps"]
        subprocess.run([*command, "--target", target, *pins], check=True, timeout=900)
    return target


def everything(lab):
    apt(*PACKAGES)
    openstack(lab)
