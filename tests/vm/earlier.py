"""The earlier release, installed with pip in advance, since the machine has no route out."""

import shutil
import subprocess

from tests.lab import install
from tests.support import earlier_release

INSTALL = """
mount --bind "$1" /opt
/usr/bin/python3 -m venv /opt/metadata-proxy
/opt/metadata-proxy/bin/pip install -q .
cp -r etc /opt/metadata-proxy/
"""


def opt(lab):
    """A folder to use as /opt. The release's etc/ is in /opt/metadata-proxy too."""
    folder = lab.dir / "vm" / f"opt-{earlier_release.COMMIT}"
    if not folder.exists():
        install.apt("python3-venv")
        unfinished = folder.with_suffix(".part")
        shutil.rmtree(unfinished, ignore_errors=True)
        unfinished.mkdir(parents=True)
        with earlier_release.unpacked() as in_its_checkout:
            script = ["unshare", "--mount", "sh", "-ec", INSTALL, "install", unfinished]
            command = [*in_its_checkout, "env", "--unset=PYTHONPATH", *script]
            subprocess.run(command, check=True, timeout=900)
        unfinished.rename(folder)
    return folder
