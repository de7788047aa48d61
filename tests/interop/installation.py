"""A copy of this installation that any user can run; the checkout may be in root's home."""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import metadata_proxy
import reporter
from tests.support.agent import COMMAND

_TOOLS = shutil.ignore_patterns("__editable__*", "mypy*", "pip*", "hypothesis*")


def copy_to(target):
    """Copy the installation and return its `metadata-proxy` command.

    The copy runs on the system's Python if that has the same version as the running one.
    """
    python = "python{}.{}".format(*sys.version_info)
    base = shutil.which(python, path="/usr/bin") or Path(sys.executable).resolve()
    subprocess.run([base, "-m", "venv", "--without-pip", target], check=True)
    site = target / "lib" / python / "site-packages"
    shutil.copytree(sysconfig.get_path("purelib"), site, ignore=_TOOLS, dirs_exist_ok=True)
    for package in metadata_proxy, reporter:
        shutil.copytree(Path(package.__file__).parent, site / package.__name__, dirs_exist_ok=True)
    command = target / "bin" / COMMAND.name
    script = COMMAND.read_text().partition("\n")[2]
    command.write_text(f"#!{target}/bin/python\n{script}")
    command.chmod(0o755)
    subprocess.run(["chmod", "-R", "a+rX", target], check=True)
    return command
