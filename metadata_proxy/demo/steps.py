"""What the steps of both parts share: telling the user, and failing."""

import json

from metadata_proxy.demo.nova import DemoInstance

META_DATA = "/openstack/latest/meta_data.json"
STEP_SECONDS = 60


class StepFailed(Exception):
    """A step had another result than expected. `evidence` is a log that may show why."""

    def __init__(self, reason: str, evidence: str = "") -> None:
        super().__init__(reason)
        self.evidence = evidence

    def report(self) -> str:
        return f"{self.evidence}\nThe demo failed: {self}".lstrip()


def say(line: str) -> None:
    print(line, flush=True)


def own_data(instance: DemoInstance, status: int, body: bytes) -> str:
    """Check that a reply to a request for META_DATA is this instance's, and summarise it."""
    if status != 200 or json.loads(body)["uuid"] != instance.id:
        raise StepFailed(f"{instance.name} asked for its data and got {status} {body!r}")
    return f"name={json.loads(body)['name']} uuid={instance.id}"
