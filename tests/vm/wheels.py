"""What pip needs in order to install the project in a machine that has no route out."""

import hashlib
import subprocess
import sys
import tomllib
from pathlib import Path

from tests.vm import image

CHECKOUT = Path(__file__).parents[2]
PRELOAD = """
root=$1 wheels=$2 opt=$3
shift 3
mount --bind "$wheels" "$root/mnt"
mount --bind "$opt" "$root/opt"
chroot "$root" /usr/bin/python3 -m venv /opt/metadata-proxy
chroot "$root" /opt/metadata-proxy/bin/pip install -q --no-index --find-links /mnt "$@"
"""


def _project():
    return tomllib.loads((CHECKOUT / "pyproject.toml").read_text())


def wheelhouse(lab):
    project = _project()
    wanted = project["build-system"]["requires"] + project["project"]["dependencies"]
    folder = lab.dir / "vm" / f"wheels-{hashlib.sha256(repr(wanted).encode()).hexdigest()[:8]}"
    if not folder.exists():
        unfinished = folder.with_suffix(".part")
        pip = [sys.executable, "-m", "pip", "-q"]
        # PyPI has only the source of ovs.
        [ovs] = (each for each in wanted if each.startswith("ovs"))
        subprocess.run([*pip, "wheel", "--no-deps", "-w", unfinished, ovs], check=True, timeout=900)
        pip += ["download", "--dest", unfinished, "--find-links", unfinished]
        for_debian = ["--python-version=3.11", "--only-binary=:all:"]
        subprocess.run([*pip, *for_debian, *wanted], check=True, timeout=900)
        unfinished.rename(folder)
    return folder


def preloaded_opt(lab):
    """An /opt whose venv has the libraries already, which spares an emulator compiling them."""
    root, wheels = image.tree(lab), wheelhouse(lab)
    folder = wheels.with_name(f"opt-{root.name}-{wheels.name}")
    if not folder.exists():
        unfinished = folder.with_suffix(".part")
        unfinished.mkdir(exist_ok=True)
        script = ["unshare", "--mount", "--net", "sh", "-ec", PRELOAD, "preload"]
        command = [*script, root, wheels, unfinished, *_project()["project"]["dependencies"]]
        subprocess.run(command, env={"PATH": "/usr/sbin:/usr/bin"}, check=True, timeout=900)
        unfinished.rename(folder)
    return folder
