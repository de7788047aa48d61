"""`metadata-proxy-ctl`, as a script would use it."""

import json
import subprocess

from tests.support.agent import COMMAND


def run(*argv, prefix=()):
    command = [*prefix, COMMAND.with_name("metadata-proxy-ctl"), *map(str, argv)]
    return subprocess.run(command, capture_output=True, text=True, timeout=90)


def data(*argv, prefix=()):
    """The JSON output, checked against the exit status."""
    result = run(*argv, "--json", prefix=prefix)
    found = json.loads(result.stdout)
    assert (result.returncode, result.stderr) == (0 if found["ok"] else 1, "")
    return found


def findings(*argv, prefix=()):
    """Each part's worst finding in `check`, as its level and message."""
    found = data("check", *argv, prefix=prefix)
    levels = ["ok", "note", "warning", "error"]
    ordered = sorted(found["findings"], key=lambda each: levels.index(each["level"]))
    assert found["ok"] == (ordered[-1]["level"] != "error")
    return {each["part"]: (each["level"], each["message"]) for each in ordered}
