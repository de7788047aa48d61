"""An earlier commit's agent, for the upgrade tests and as a contender in the benchmarks."""

import contextlib
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.lab import install

# The last commit that gave every guest 169.254.169.254 as its DHCP server and resolver.
COMMIT = "f97b4b4"
CHECKOUT = Path(__file__).parents[2]


@contextlib.contextmanager
def unpacked(commit=COMMIT):
    """Yield a command prefix under which the agent and its children run `commit`."""
    install.apt("git")
    # The tests run as root, often in a checkout that is another user's.
    git = ["git", "-c", f"safe.directory={CHECKOUT}", "-C", CHECKOUT]
    archive = subprocess.run([*git, "archive", commit], capture_output=True)
    assert archive.returncode == 0, f"the checkout needs its history: {archive.stderr}"
    with tempfile.TemporaryDirectory(prefix="earlier-") as folder:
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
        Path(folder).chmod(0o755)
        # An installation has its bytecode, and compiling would add to the agent's memory.
        packages = [f"{folder}/metadata_proxy", f"{folder}/reporter"]
        subprocess.run([sys.executable, "-m", "compileall", "-q", *packages], check=True)
        prefix = ["env", f"--chdir={folder}", f"PYTHONPATH={folder}"]
        code = "import metadata_proxy; print(metadata_proxy.__file__)"
        found = subprocess.check_output([*prefix, sys.executable, "-P", "-c", code], text=True)
        assert found.startswith(folder)
        yield prefix
