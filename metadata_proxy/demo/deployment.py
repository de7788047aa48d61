"""Start the stand-in cloud and an agent for one part of the demo, and stop them in order."""

import contextlib
import http.client
import secrets
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

from metadata_proxy.demo import transport
from metadata_proxy.demo.agent import DemoAgent
from metadata_proxy.demo.neutron import DemoNeutron
from metadata_proxy.demo.nova import DemoNova
from metadata_proxy.demo.steps import StepFailed

_Neutron = TypeVar("_Neutron", bound=DemoNeutron)


def _transport_url(folder: Path) -> str:
    (broker := folder / "broker").mkdir(exist_ok=True)
    return transport.url(broker)


@contextlib.contextmanager
def cloud(folder: Path, neutron_class: type[_Neutron]) -> Iterator[tuple[_Neutron, DemoNova]]:
    with contextlib.ExitStack() as cleanup:
        neutron = neutron_class(_transport_url(folder))
        neutron.start()
        cleanup.callback(neutron.stop)
        nova = DemoNova(secrets.token_hex())
        nova.start()
        cleanup.callback(nova.stop)
        yield neutron, nova


@contextlib.contextmanager
def agent(folder: Path, nova: DemoNova, services: str, **options: object) -> Iterator[DemoAgent]:
    """A failure in the block, or of the agent's stop, raises StepFailed with the agent's log."""
    started = DemoAgent(folder, _transport_url(folder), nova, services, **options)
    with contextlib.closing(started):
        try:
            yield started
            started.stop()
        except (StepFailed, OSError, http.client.HTTPException, subprocess.TimeoutExpired) as error:
            raise StepFailed(str(error), f"The agent's log:\n{started.log()}") from None
