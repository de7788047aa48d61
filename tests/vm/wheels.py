"""What pip needs in order to install the project in a machine that has no route out."""

import hashlib
import subprocess
import sys
import tomllib
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]


def wheelhouse(lab):
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())
    wanted = project["build-system"]["requires"] + project["project"]["dependencies"]
    folder = lab.dir / "vm" / f"wheels-{hashlib.sha256(repr(wanted).encode()).hexdigest()[:8]}"
    if not folder.exists():
        unfinished = folder.with_suffix(".part")
        pip = [sys.executable, "-m", "pip", "download", "-q", "--dest", unfinished]
        for_debian = ["--python-version=3.11", "--only-binary=:all:"]
        subprocess.run([*pip, *for_debian, *wanted], check=True, timeout=900)
        unfinished.rename(folder)
    return folder
