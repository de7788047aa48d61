"""The interface between the network agent and the parts of a mode that all networks share."""

from collections.abc import Callable, Iterable, Mapping
from typing import Protocol

from metadata_proxy.agents.network.work_queue import Priority
from metadata_proxy.model.network import Network
from metadata_proxy.model.network_backend import NetworkBackend
from metadata_proxy.model.port import Port
from metadata_proxy.runtime.thread_group import ThreadGroup

# Asks the agent to reconcile a network.
RequestPass = Callable[[str, Priority], None]


class NetworkDriver(Protocol):
    @property
    def runs_daemons(self) -> bool:
        """Whether servers are processes, which can be restarted and are slow to take a change."""

    def found(self) -> dict[str, set[int]]:
        """Map each network that an earlier worker has left to the numbers of its segments."""

    def start(self, threads: ThreadGroup, request_pass: RequestPass) -> None:
        """Called once this worker alone may change the node, before the first pass."""

    def create_backend(
        self, network_id: str, segments_on_disk: Iterable[int]
    ) -> NetworkBackend: ...

    def describe_offer(
        self, port: Port, network: Network, ports: Mapping[str, Port]
    ) -> dict[str, object]:
        """Describe what DHCP offers to a port, for the `explain` command."""

    def tick(self) -> None:
        """Called twice a second."""

    def resume(self) -> None:
        """Note that the operator has asked for a resync or a restart."""

    def problem(self) -> str | None:
        """Say why the node is not ready, if the cause is in no single network."""
