"""The parts of dnsmasq mode that all networks share."""

from collections.abc import Iterable, Mapping

from metadata_proxy.agents.network import namespace, network_plan
from metadata_proxy.agents.network.dnsmasq import preflight, render
from metadata_proxy.agents.network.dnsmasq.backend import DnsmasqBackend
from metadata_proxy.agents.network.dnsmasq.daemon import ExitWatcher
from metadata_proxy.agents.network.dnsmasq.rollout import Rollout
from metadata_proxy.agents.network.driver import RequestPass
from metadata_proxy.agents.network.settings import DnsmasqSettings
from metadata_proxy.agents.network.work_queue import Priority
from metadata_proxy.model.network import Network
from metadata_proxy.model.network_backend import NetworkBackend
from metadata_proxy.model.port import Port
from metadata_proxy.privileged import daemons
from metadata_proxy.protocols.dhcp import policy
from metadata_proxy.protocols.dhcp.extra_opts import DhcpOption
from metadata_proxy.runtime.thread_group import ThreadGroup


class DnsmasqDriver:
    """Implements NetworkDriver. The agent reaches dnsmasq only through this class."""

    runs_daemons = True

    def __init__(self, settings: DnsmasqSettings, host: str) -> None:
        self._settings, self._host = settings, host
        self._request_pass: RequestPass = lambda network_id, priority: None
        self.exit_watcher = ExitWatcher(lambda key: self._request_pass(key, Priority.CRASH))
        self.rollout = Rollout(
            settings.dnsmasq.config_file,
            self._test,
            lambda key: self._request_pass(key, Priority.SYNC),
        )

    def found(self) -> dict[str, set[int]]:
        return namespace.on_disk(self._settings.folder)

    def start(self, threads: ThreadGroup, request_pass: RequestPass) -> None:
        self._request_pass = request_pass
        threads.start("exit-watcher", self.exit_watcher.run)

    def tick(self) -> None:
        self.rollout.wake_deferred()

    def resume(self) -> None:
        self.rollout.resume()

    def problem(self) -> str | None:
        return self.rollout.problem

    def _test(self, program: str) -> list[str]:
        if program == "haproxy":
            return preflight.haproxy_problems(self._settings)
        return preflight.dnsmasq_problems(self._settings, daemons.test_dnsmasq)

    def create_backend(self, network_id: str, segments_on_disk: Iterable[int]) -> NetworkBackend:
        shared = self._host, self._settings, self.exit_watcher, self.rollout
        return DnsmasqBackend(network_id, segments_on_disk, *shared)

    def describe_offer(
        self, port: Port, network: Network, ports: Mapping[str, Port]
    ) -> dict[str, object]:
        dhcp_settings = self._settings.dhcp_settings
        service_ports = policy.find_service_ports(network, ports.values())
        options: dict[str, tuple[DhcpOption, ...]] = {}
        for segment in network_plan.segments(network, ports.values(), self._host):
            by_subnet = render.subnet_options(network, segment, service_ports, dhcp_settings)
            options |= {subnet.id: by_subnet[subnet.id] for subnet in segment.served}
        lines = render.port_lines(port, {s.id: s for s in network.subnets}, dhcp_settings)
        return policy.describe(port, lines.offer, network, render.options_for(lines, options))
