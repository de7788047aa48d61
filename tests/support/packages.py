"""The packages that tools/package builds. Needs root, to install the build tools."""

import re
import subprocess
from pathlib import Path

from tests.lab import install

CHECKOUT = Path(__file__).parents[2]
SCRIPT = CHECKOUT / "tools/package"


def install_build_tools():
    install.apt(*re.search(r'^needed="(.*)"', SCRIPT.read_text(), re.MULTILINE)[1].split())


def build(dist):
    """Build into the folder `dist`, and return the Debian package."""
    install_build_tools()
    subprocess.run([SCRIPT, dist], check=True, timeout=1200)
    [package] = dist.glob("*.deb")
    return package


def next_version(package, dist):
    """Write the same package to the folder `dist`, with a later version."""
    dist.mkdir(parents=True)
    files = dist.with_name("unpacked")
    subprocess.run(["dpkg-deb", "--raw-extract", package, files], check=True)
    subprocess.run(["sed", "-i", "/^Version:/s/$/.1/", files / "DEBIAN/control"], check=True)
    subprocess.run(["dpkg-deb", "--build", "-Zgzip", "-z1", files, dist], check=True)
    subprocess.run(["rm", "-r", files], check=True)
