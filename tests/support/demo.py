"""Running the demo as a newcomer would, and checking that it leaves nothing behind."""

import contextlib
import os
import subprocess
import tempfile
from pathlib import Path

import psutil

from tests.lab import install
from tests.support import wait
from tests.support.agent import running

FIRST_PART = "name=alice-vm", "name=bob-vm", "Killed worker"
SECOND_PART = "leases 10.0.0.5/24", "name=carol-vm", "Nova refuses the shared secret"
SKIPPED = "Skipped the DHCP lease and `explain`: "


def working_in(folder):
    """Return the live processes with this working directory, which the demo's children inherit."""
    found = psutil.process_iter(["cwd"])
    return [process for process in found if process.info["cwd"] == folder and running(process)]


@contextlib.contextmanager
def started(*command, env=None, **popen):
    """Run the command in an empty folder that also takes its temporary files."""
    with tempfile.TemporaryDirectory(prefix="mp-") as folder:
        os.chmod(folder, 0o777)
        with subprocess.Popen(
            command,
            cwd=folder,
            env=os.environ | {"TMPDIR": folder} | (env or {}),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            **popen,
        ) as demo:
            try:
                yield demo
                wait.until(lambda: not working_in(folder), 5, "the demo's processes to end")
                assert list(Path(folder).iterdir()) == []
            finally:
                for process in working_in(folder):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.kill()


def finish(*command, timeout=120, **popen):
    """Return the exit status and the output."""
    with started(*command, **popen) as demo:
        output = demo.communicate(timeout=timeout)[0]
    return demo.returncode, output


def assert_passes(*command, timeout=120, **popen):
    """Both parts must pass, so the machine must allow user namespaces. Returns the output."""
    install.apt("iproute2", "nftables")
    status, output = finish(*command, timeout=timeout, **popen)
    assert status == 0, output
    for expected in *FIRST_PART, *SECOND_PART, "Every step passed":
        assert expected in output, output
    assert len(output.splitlines()) < 55, output
    return output
