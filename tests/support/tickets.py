"""Run `explain WHAT` against a test's agent, and read its steps."""

from datetime import UTC, datetime, timedelta

from metadata_proxy.config import options
from metadata_proxy.config.settings import load
from metadata_proxy.ctl import ticket
from tests.support import wait


def new_port_fields(site, **fields):
    """The fields of a new instance's port, which is younger than the agent's records.

    Neutron cuts `created_at` down to whole seconds, so the time is rounded up instead.
    """
    instance = site.nova.add_instance("vm", b"secret user-data")
    created_at = datetime.now(UTC) + timedelta(seconds=1)
    return {
        "device_id": instance.id,
        "project_id": instance.project_id,
        "created_at": created_at.strftime("%Y-%m-%dT%H:%M:%SZ"),
        "status": "ACTIVE",
        "binding:host_id": "node-1",
    } | fields


def explain(site, what, *argv, outage=False):
    """Return the command's JSON. This runs it in the test's process, which saves its start-up.

    A stalled machine can miss the search's deadline. So a run in which Neutron did not reply is
    repeated, unless the test expects an `outage`.
    """
    argv = ["--config-file", str(site.config), *argv]
    settings = load(argv, "metadata-proxy", options.MASTER, only=("state_path", "services"))

    def attempt():
        outcome = ticket.run(settings, what)
        found = {"ok": outcome.ok, **outcome.data}
        return (outage or not any(map(_is_unanswered, found["steps"]))) and found

    return wait.until(attempt, 60, "a run of explain in which Neutron replies in time")


def _is_unanswered(step):
    return step["step"] == "neutron" and "get_ports raised" not in step["detail"]


def results(found):
    return {step["step"]: step["result"] for step in found["steps"]}


def broken(found):
    """Return the last step's name and text, after checking that it is the only broken one."""
    *earlier, last = found["steps"]
    assert "broken" not in [step["result"] for step in earlier], found
    assert (found["ok"], last["result"], bool(last["fix"])) == (False, "broken", True), found
    return last["step"], f"{last['detail']}; {last['fix']}"


def assert_broken(found, step, *words):
    name, text = broken(found)
    assert (name, [word for word in words if word not in text]) == (step, []), text
