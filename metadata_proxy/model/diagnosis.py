"""The steps of a guest's path, which agents check for `metadata-proxy-ctl explain`."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from metadata_proxy.model.port import Port

StepResult = Literal["ok", "broken", "unknown", "skipped"]


@dataclass(frozen=True)
class Step:
    """One checked part of a guest's path. A broken step has a `fix`.

    `offer` is set only in the step of that name, and has the form that the `offer` command prints.
    """

    step: str
    result: StepResult
    detail: str
    fix: str = ""
    offer: Mapping[str, object] | None = None


class Explainer(Protocol):
    """An agent's part of `explain`. Its methods change nothing, and may raise Unavailable."""

    def local_port_ids(self, prefix: str) -> Collection[str]:
        """Return the ids that start with `prefix`, of the ports that this agent has met."""

    def synced_ports(self) -> Collection[Port]:
        """Return the ports as of the agent's last sync, without asking Neutron."""

    def steps(self, port: Port, earlier: Sequence[Step]) -> Iterator[Step]:
        """Check this agent's part of the path, in order. `earlier` are the steps checked so far.

        The caller stops at the first broken step, so each step may rely on those before it.
        """
