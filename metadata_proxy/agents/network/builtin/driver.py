"""The parts of the built-in mode that the network agent calls."""

import logging
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from metadata_proxy.agents.network import namespace
from metadata_proxy.agents.network.builtin.backend import BuiltinBackend
from metadata_proxy.agents.network.builtin.guest_server import GuestServer
from metadata_proxy.agents.network.builtin.served_network import Plan
from metadata_proxy.agents.network.driver import RequestPass
from metadata_proxy.http import unix
from metadata_proxy.model.network import Network
from metadata_proxy.model.network_backend import NetworkBackend
from metadata_proxy.model.port import Port
from metadata_proxy.privileged import helper_usage
from metadata_proxy.protocols.dhcp import policy
from metadata_proxy.protocols.dhcp.extra_opts import DhcpOption
from metadata_proxy.runtime.thread_group import ThreadGroup

LOG = logging.getLogger(__name__)

_HELPER_SECONDS = 5
# One network's file is parsed while the helper opens another's sockets.
_LOADERS = 3


class BuiltinDriver:
    """Implements NetworkDriver."""

    runs_daemons = False

    def __init__(self, server: GuestServer) -> None:
        self._server, self._settings = server, server.settings.network
        self._unloaded: list[BuiltinBackend] | None = []

    def found(self) -> dict[str, set[int]]:
        found = namespace.on_disk(self._settings.folder)
        for key, served in self._server.networks.items():
            found.setdefault(key, set()).update(served.plan.segments)
        return found

    def start(self, threads: ThreadGroup, request_pass: RequestPass) -> None:
        """Answer for all saved networks first. A pass runs commands, and takes far longer."""
        backends, self._unloaded = self._unloaded or [], None
        with ThreadPoolExecutor(_LOADERS, "load") as pool:
            loads = [pool.submit(each.load) for each in backends]
        for error in filter(None, (each.exception() for each in loads)):
            LOG.error("Cannot load a saved network", exc_info=error)
        threads.start("saver", self._server.saver.run)

    def create_backend(self, network_id: str, segments_on_disk: Iterable[int]) -> NetworkBackend:
        backend = BuiltinBackend(network_id, segments_on_disk, self._server)
        if self._unloaded is not None:
            self._unloaded.append(backend)
        return backend

    def describe_offer(
        self, port: Port, network: Network, ports: Mapping[str, Port]
    ) -> dict[str, object]:
        settings = self._settings.dhcp_settings
        plan = Plan(network, ports.values(), self._server.host, settings, {})
        options: dict[str, tuple[DhcpOption, ...]] = {}
        for link in plan.links.values():
            options |= plan.dhcp_guest(port, link).options
        offer = policy.port_offer(port, {s.id: s for s in network.subnets}, settings.domain)
        return policy.describe(port, offer, network, options)

    def tick(self) -> None:
        self._server.sockets.flush()

    def resume(self) -> None:
        """Nothing here ever halts."""

    def problem(self) -> str | None:
        if problem := self._server.silence() or self._server.stalled_handover():
            return problem
        if helper_usage.silent_seconds() > _HELPER_SECONDS:
            return "new ports and forwarded DNS fail, since the privileged helper does not respond"
        path = self._settings.haproxy.socket
        is_needed = any(each.plan.identity_header for each in self._server.networks.copy().values())
        if is_needed and not unix.has_listener(Path(path)):
            return f"isolated metadata fails, since no metadata service can be reached at {path}"
        return None
