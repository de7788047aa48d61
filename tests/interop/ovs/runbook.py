"""docs/moving.md as something to carry out: its command blocks, and its config blocks."""

import configparser
import re
import subprocess
from pathlib import Path

PAGE = Path(__file__).parents[3] / "docs/moving.md"


class Runbook:
    """`left` has the heading of each block that was not used yet, in the order of the page."""

    def __init__(self, lab):
        self._environment = lab.environment() | {
            "PATH": f"{lab.nova_venv}/bin:/usr/bin:/bin",
            "OS_AUTH_TYPE": "none",
            "OS_ENDPOINT": lab.url("neutron-api"),
        }
        self.left, self._blocks, heading = [], {}, None
        parts = re.findall(
            r"^#+ (?:\d\. )?(.*?)$|^```(\w+)\n(.*?)^```", PAGE.read_text(), re.M | re.S
        )
        for title, language, text in parts:
            heading = title or heading
            if language:
                self.left.append(heading)
                self._blocks[heading, language] = text

    def _take(self, heading, language):
        if heading in self.left:
            assert self.left.pop(0) == heading, "the page has another step first"
        return self._blocks[heading, language]

    def options(self, heading):
        """What the step says to set."""
        parser = configparser.ConfigParser()
        parser.read_string(self._take(heading, "ini"))
        assert not parser.sections()
        return dict(parser.defaults())

    def run(self, heading, **variables):
        """Run the step's commands, and return the words that they print."""
        done = subprocess.run(
            ["bash", "-euo", "pipefail", "-c", self._take(heading, "sh")],
            env=self._environment | variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=300,
        )
        # A command that fails inside $(...) does not end the script, but it says why.
        complaints = [line for line in done.stderr.splitlines() if line.strip()]
        assert (done.returncode, complaints) == (0, []), done.stderr
        return done.stdout.split()
