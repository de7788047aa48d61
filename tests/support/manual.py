"""The code blocks of the task pages in docs/, for tests that run them as an operator would.

A block is found by the heading above it. A `text` block is the output of the `sh` block under the
same heading. packaging/test_manual.py checks that some test runs every `sh` block.
"""

import configparser
import functools
import os
import re
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

from tests.support.agent import COMMAND

DOCS = Path(__file__).parents[2] / "docs"
TASK_PAGES = (
    "packages",
    "install",
    "containers",
    "dhcp",
    "host-mode",
    "moving",
    "ovn",
    "calico",
    "check",
    "troubleshooting",
)

_HEADING_OR_BLOCK = re.compile(r"^#+ (?:\d\. )?(.*?)$|^```(\w*)\n(.*?)^```", re.M | re.S)
# The tests run the programs of their own environment, and as root.
_INSTALLED = "sudo -u neutron "
# The parts of the output that differ from run to run.
_VARYING = {
    r"\b[0-9a-f]{8}-[0-9a-f-]{27}\b|\b[0-9a-f]{32}\b": "ID",
    r"\btap[0-9a-f]{8}-[0-9a-f]{2}\b": "TAP",
    r"\bfa:16:3e(:[0-9a-f]{2}){3}\b": "MAC",
    r"\b\d+ +(?=starting|ready|leaving)": "PID ",
    r"\b\d+ s\b": "N s",
    r"-{2,}": "--",  # A table's borders and padding depend on the width of its values.
    r" +": " ",
}


@dataclass(frozen=True)
class Block:
    page: str
    heading: str
    language: str
    text: str


@functools.cache
def blocks():
    """Every block of the task pages, in the order in which a reader meets them."""
    found, heading = [], None
    for page in TASK_PAGES:
        for title, language, text in _HEADING_OR_BLOCK.findall((DOCS / f"{page}.md").read_text()):
            heading = title or heading
            if text:
                found.append(Block(page, heading, language, text))
    return found


def _find(heading, language):
    return [each.text for each in blocks() if (each.heading, each.language) == (heading, language)]


def block(heading, language="sh"):
    """The text of the one block in that language under this heading."""
    found = _find(heading, language)
    assert len(found) == 1, f"the task pages have {len(found)} {language} blocks under {heading!r}"
    return found[0]


def options(heading):
    """The options that the `ini` block under this heading sets, all of them in [DEFAULT]."""
    parser = configparser.ConfigParser()
    parser.read_string(block(heading, "ini"))
    assert not parser.sections()
    return dict(parser.defaults())


def normalised(output):
    """The output with a placeholder for each id, pid and age."""
    for pattern, placeholder in _VARYING.items():
        output = re.sub(pattern, placeholder, output)
    return [line.rstrip() for line in output.splitlines()]


def openstack_environment(lab):
    """The variables with which the real `openstack` client talks to the lab's Neutron."""
    return lab.environment() | {
        "PATH": f"{lab.nova_venv}/bin:/usr/bin:/bin",
        "OS_AUTH_TYPE": "none",
        "OS_ENDPOINT": lab.url("neutron-api"),
    }


class Shell:
    """An operator's shell on a node. `folder` is its home, its working folder and /etc/neutron.

    `names` maps a path or address on the pages to the one that the test uses in its place.
    `prefix` goes before bash, for example to enter a namespace.
    Lines of output that match the pattern `ignored` are not compared.
    """

    def __init__(self, folder, environment=os.environ, names=None, prefix=(), ignored=None):
        self._folder, self._prefix, self._ignored = folder, prefix, ignored
        path = f"{COMMAND.parent}:{environment['PATH']}"
        self._environment = {**environment, "HOME": str(folder), "PATH": path}
        # `check` must not find this machine's own Open vSwitch.
        self._environment.setdefault("OVS_RUNDIR", str(folder))
        shipped = {"/usr/share/metadata-proxy": DOCS.parent / "etc"}
        self._names = {"/etc/neutron": folder} | shipped | (names or {})

    def follow(self, heading, *, fails=False, patience=0, **variables):
        """Run the commands under this heading, check their output against the page, and return it.

        With `fails`, the commands go on after an error, and the last must exit with status 1.
        Commands that only read can be given `patience`: they are repeated for that many seconds,
        until the agent has reached the state that the page shows.
        """
        end = time.monotonic() + patience
        while True:
            try:
                return self._follow_once(heading, fails, variables)
            except AssertionError:
                if time.monotonic() >= end:
                    raise

    def _follow_once(self, heading, fails, variables):
        script = block(heading).replace(_INSTALLED, "")
        for shown, real in self._names.items():
            script = script.replace(shown, str(real))
        done = subprocess.run(
            [*self._prefix, "bash", "-uo" if fails else "-euo", "pipefail", "-c", script],
            cwd=self._folder,
            env=self._environment | variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=300,
        )
        # A command that fails inside $(...) does not end the script, but it writes to stderr.
        assert (done.returncode, done.stderr.strip()) == (int(fails), ""), done.stdout + done.stderr
        output = done.stdout
        for shown, real in self._names.items():
            output = output.replace(str(real), shown)
        for shown in _find(heading, "text"):
            complaint = f"the commands under {heading!r} now print:\n{output}"
            assert self._compared(output) == self._compared(shown), complaint
        return output

    def _compared(self, output):
        lines = normalised(output)
        return [line for line in lines if not (self._ignored and re.match(self._ignored, line))]
