"""What the compute agent needs from a mode: a source of ports, and a data path for the taps."""

from collections.abc import Callable
from typing import Protocol

from metadata_proxy.agents.compute.explainer import ComputeExplainer, DescribeOffer
from metadata_proxy.agents.compute.guest_entry import TapServices
from metadata_proxy.agents.compute.guest_table import GuestTable
from metadata_proxy.agents.compute.tap_server import DataPath, TapServer
from metadata_proxy.agents.dhcp_service import ControlPlane
from metadata_proxy.agents.worker_spec import WorkerContext
from metadata_proxy.model.port import Port
from metadata_proxy.model.port_source import PortSource
from metadata_proxy.protocols.dns.settings import DnsSettings
from metadata_proxy.runtime.thread_group import ThreadGroup


class ComputeMode(DataPath, Protocol):
    """The agent calls `open_source` once, before the methods that follow it."""

    @property
    def control_plane(self) -> ControlPlane: ...

    @property
    def services(self) -> TapServices: ...

    @property
    def dns(self) -> DnsSettings: ...

    @property
    def domain(self) -> str: ...

    def open_source(self, threads: ThreadGroup) -> PortSource: ...

    def ports_of(self, network_id: str) -> list[Port]:
        """List the ports whose names a network's guests resolve, besides those on this host."""

    def explainer(self, server: TapServer, offer: DescribeOffer) -> ComputeExplainer: ...

    def serves_nobody(self, table: GuestTable) -> str | None:
        """Say why all of this host's guests fail, if they do."""

    def on_synced(self, table: GuestTable) -> None: ...


# Called in the worker, after the fork.
MakeMode = Callable[[WorkerContext], ComputeMode]
