"""The NetworkBackend that runs one dnsmasq for each segment, and one haproxy for metadata."""

import logging
import time
from collections.abc import Iterable, Mapping
from pathlib import Path

from metadata_proxy.agents.network import network_plan, readiness
from metadata_proxy.agents.network.dnsmasq import last_lease, leases, probe, render
from metadata_proxy.agents.network.dnsmasq.daemon import Daemon, DaemonSpec, ExitWatcher, end
from metadata_proxy.agents.network.dnsmasq.dnsmasq_process import DnsmasqProcess, DnsmasqSpec
from metadata_proxy.agents.network.dnsmasq.haproxy import HaproxyProcess
from metadata_proxy.agents.network.dnsmasq.rollout import Restarter, Rollout
from metadata_proxy.agents.network.namespace import DhcpNamespace
from metadata_proxy.agents.network.network_plan import Segment
from metadata_proxy.agents.network.settings import DnsmasqSettings
from metadata_proxy.model.guest_status import ServiceUse
from metadata_proxy.model.network import Network
from metadata_proxy.model.port import Port
from metadata_proxy.privileged import daemons
from metadata_proxy.privileged.interface_config import InterfaceConfig
from metadata_proxy.protocols.dhcp import policy
from metadata_proxy.runtime import disk

LOG = logging.getLogger(__name__)


class DnsmasqBackend:
    """Serves one network. NetworkBackend documents the public methods.

    `numbers` are the network's segments that have a folder on disk. The order of the steps here is
    what lets the next worker recover from a crash between any two of them.
    """

    def __init__(
        self,
        network_id: str,
        numbers: Iterable[int],
        host: str,
        settings: DnsmasqSettings,
        exit_watcher: ExitWatcher,
        rollout: Rollout,
    ) -> None:
        self._id, self._host, self._settings = network_id, host, settings
        self._exit_watcher, self._rollout = exit_watcher, rollout
        self._namespace = DhcpNamespace(network_id, settings.folder, settings.driver)
        self._servers = {number: self._create_server(number) for number in numbers}
        self._haproxy = HaproxyProcess(
            settings.haproxy, network_id, settings.kill_scripts, exit_watcher, rollout
        )
        self._is_adopted = False
        self._probe_targets: dict[int, probe.ProbeTarget] = {}
        self._lines: dict[str, render.PortLines] = {}
        self._lines_for: Network | None = None
        self._replugged = False
        # Orphans are daemons with files elsewhere: dhcp_confs has changed, or the stock agent named
        # a haproxy after a router.
        self._may_have_orphans = not self._servers or settings.dhcp_settings.metadata_network

    def _create_server(self, number: int) -> DnsmasqProcess:
        folder = self._namespace.folder(number)
        tag = network_plan.process_tag(self._id, number)
        cmdline_marker = render.pid_argument(folder)
        spec = DaemonSpec(
            self._id, self._namespace.name, "dnsmasq", cmdline_marker, folder / "pid", tag
        )
        restarter = Restarter(self._rollout, self._id, "dnsmasq", [folder])
        return DnsmasqProcess(
            folder, Daemon(spec, self._settings.kill_scripts, self._exit_watcher), restarter
        )

    def _daemons(self) -> list[DnsmasqProcess | HaproxyProcess]:
        return [*self._servers.values(), self._haproxy]

    def begin_pass(self, *, review: bool, force_restart: bool) -> None:
        for daemon in self._daemons():
            daemon.restarter.is_deferred = False
            if force_restart or review:
                daemon.restarter.ask(force=force_restart)

    def is_restart_deferred(self) -> bool:
        return any(daemon.restarter.is_deferred for daemon in self._daemons())

    def finish_restart(self) -> str | None:
        restarters = [daemon.restarter for daemon in self._daemons()]
        was_attempted = not any(each.is_forced for each in restarters)
        for restarter in restarters:
            restarter.is_forced = False
        refusals = (each.refusal for each in restarters if each.refusal)
        return next(refusals, "" if was_attempted else None)

    def revive(self) -> None:
        # After a reboot there is no daemon to adopt, and no namespace to start one in.
        if not self._namespace.exists():
            self._is_adopted = True
            return
        errors = []
        for daemon in self._daemons():
            try:
                if not self._is_adopted:
                    daemon.adopt()
                daemon.revive()
            except OSError as error:
                errors.append(error)
        self._is_adopted = True
        if errors:
            raise errors[0]

    def apply(self, network: Network, ports: Mapping[str, Port], *, verify: bool) -> set[str]:
        needed = network_plan.segments(network, ports.values(), self._host)
        if not needed:
            self.stop()
            self.remove()
            return set()
        if self._may_have_orphans:
            self._end_orphans()
        for segment in needed:
            if (earlier := network_plan.same_port_as(segment.number)) in self._servers:
                self._move(earlier, segment.number)
        for number in self._servers.keys() - {segment.number for segment in needed}:
            self._stop(number)
            self._erase(number)
        if not (plugged := [segment for segment in needed if segment.served]):
            return set()
        self._is_adopted = True  # This pass finds or starts the daemons, so none needs adopting.
        service_ports = policy.find_service_ports(network, ports.values())
        lines = self._port_lines(network, ports)
        owners = leases.owners(lines)
        interface_configs = network_plan.interface_configs(
            network, plugged, self._settings.driver, self._settings.dhcp_settings
        )
        for segment in plugged:
            self._plug(segment, interface_configs[segment.number], verify=verify)
        for daemon in self._daemons():
            daemon.restarter.failure_halts_rollout = not readiness.is_impossible(network)
        # Existing servers go first: one that listens on all devices would block a new one.
        for segment in sorted(
            plugged, key=lambda s: not (self._servers[s.number].folder / "pid").exists()
        ):
            device = interface_configs[segment.number].device
            options = render.subnet_options(
                network, segment, service_ports, self._settings.dhcp_settings
            )
            probe_target = self._probe_targets[segment.number] = self._probe_target(segment, device)
            arguments = self._arguments(network, segment, device, shared=len(needed) > 1)
            cidrs = [subnet.cidr for subnet in segment.served]
            wanted = DnsmasqSpec(
                arguments, render.files(options, lines), owners, probe_target, cidrs
            )
            self._servers[segment.number].ensure(wanted, verify=verify)
        self._serve_metadata(
            network, service_ports, plugged[0], interface_configs[plugged[0].number].device
        )
        self._namespace.devices.confirm()
        return {subnet.id for segment in plugged for subnet in segment.served}

    def _move(self, old: int, new: int) -> None:
        """Move a segment to the folder of its new number, keeping its device and its leases."""
        source = self._servers[old]
        restarter = source.restarter
        if source.process.runs() and (
            why := restarter.preflight_problem() or restarter.disk_problem()
        ):
            raise OSError(f"dnsmasq needs a restart in its new folder: {why}")
        target = self._servers.setdefault(new, self._create_server(new))
        source.process.stop()
        self._forget(old)
        if (source.folder / "interface").exists() and not target.process.find():
            target.process.stop()
            self._namespace.move_folder(old, new)
        self._erase(old)

    def _end_orphans(self) -> None:
        """End other daemons in the namespace, which would keep answering from outdated files."""
        cmdline_markers = [
            self._haproxy.process.cmdline_marker,
            *(each.process.cmdline_marker for each in self._servers.values()),
        ]
        if self._namespace.exists():
            for pid, program, cmdline_marker in daemons.orphans(
                self._namespace.name, cmdline_markers
            ):
                LOG.warning("Network %s: ending the orphaned %s %d", self._id, program, pid)
                end(pid, program, cmdline_marker, self._settings.kill_scripts)
        self._may_have_orphans = False

    def _port_lines(self, network: Network, ports: Mapping[str, Port]) -> list[render.PortLines]:
        subnets = {subnet.id: subnet for subnet in network.subnets}
        earlier, same = self._lines, self._lines_for == network
        self._lines, self._lines_for = {}, network
        for key in sorted(ports):
            old = lines = earlier.get(key)
            if not (lines and same and lines.port is ports[key]):
                lines = render.port_lines(ports[key], subnets, self._settings.dhcp_settings)
                for reason in lines.offer.extras.skipped:
                    if not (old and reason in old.offer.extras.skipped):
                        LOG.warning("Port %s: skipped the option %s", key, reason)
            self._lines[key] = lines
        return list(self._lines.values())

    def _plug(self, segment: Segment, wanted: InterfaceConfig, *, verify: bool) -> None:
        server = self._servers.setdefault(segment.number, self._create_server(segment.number))
        # Starting a dnsmasq that has exited must not wait for the switch's database.
        ask_switch = server.process.runs()
        if self._namespace.needs_plugging(segment, wanted, verify=verify, ask_switch=ask_switch):
            self._namespace.prepare(segment.number)
            if self._settings.dnsmasq.log_folder:
                disk.make_folder(Path(self._settings.dnsmasq.log_folder, self._id))
            self._namespace.plug(segment, wanted, self._stop, self._on_device_replaced)

    def _on_device_replaced(self, number: int) -> None:
        self._replugged = True
        if (process := self._servers[number].process).find():
            process.end_all_copies()  # Its sockets may be bound to the old device.

    def _probe_target(self, segment: Segment, device: str) -> probe.ProbeTarget:
        by_version = sorted(segment.served, key=lambda subnet: subnet.version)
        return probe.ProbeTarget(
            self._namespace.name,
            device,
            addresses=tuple(str(segment.address_in(subnet)) for subnet in by_version),
            ranges=tuple(str(segment.address_in(s)) for s in by_version if policy.has_range(s)),
        )

    def _arguments(
        self, network: Network, segment: Segment, device: str, *, shared: bool
    ) -> list[list[str]]:
        folder = self._servers[segment.number].folder
        usual = render.arguments(
            network, segment, folder, self._settings.dhcp_settings, self._settings.dnsmasq
        )
        confined = [*usual, *render.confinement(device)]
        return [confined] if shared else [confined, usual] if segment.number else [usual, confined]

    def _serve_metadata(
        self, network: Network, service_ports: policy.ServicePorts, first: Segment, device: str
    ) -> None:
        identity_header = network_plan.proxy_identity(
            network, service_ports, self._settings.dhcp_settings
        )
        has_v6 = any(subnet.version == 6 for subnet in first.served)
        if has_v6:
            has_v6 = self._namespace.set_v6_metadata_address(device, wanted=bool(identity_header))
        if not identity_header:
            self._haproxy.remove()
            return
        self._haproxy.ensure(identity_header, device if has_v6 else None, restart=self._replugged)
        self._replugged = False

    def is_healthy(self) -> bool:
        return all(
            self._servers[n].answers(probe_target)
            for n, probe_target in self._probe_targets.items()
        )

    def silent_server(self, *, with_proxy: bool) -> str | None:
        servers, targets = self._servers.copy(), self._probe_targets.copy()
        if not (numbers := servers.keys() & targets.keys()):
            return None
        if not all(servers[number].responds(targets[number]) for number in numbers):
            return "dnsmasq"
        return "haproxy" if with_proxy and not self._haproxy.responds() else ""

    def is_present(self) -> bool:
        return bool(self._servers)

    def pids(self) -> list[int]:
        return [pid for server in self._servers.copy().values() if (pid := server.process.pid)]

    def last_leases(self, network: Network, ports: Mapping[str, Port]) -> dict[str, ServiceUse]:
        records = filter(None, (server.lease_record() for server in self._servers.copy().values()))
        return last_lease.by_port(list(records), network, ports, time.time())

    def newly_leased(self) -> list[str]:
        servers = self._servers.copy().values()
        return [address for each in servers for address in each.lease_reader.newly_leased()]

    def watched_devices(self) -> list[tuple[str, str]]:
        watched = self._namespace.devices.watched.copy()
        return [(each.namespace, each.device) for each in watched.values()]

    def _forget(self, number: int) -> None:
        self._probe_targets.pop(number, None)
        self._namespace.forget(number)

    def _stop(self, number: int) -> None:
        self._forget(number)
        self._namespace.unplug(number, self._servers[number].process.stop)

    def _erase(self, number: int) -> None:
        self._namespace.remove_folder(number)
        del self._servers[number]

    def stop(self) -> None:
        self._haproxy.remove()
        for number in self._servers:
            self._stop(number)
        if self._servers:
            self._end_orphans()
            self._namespace.remove()

    def remove(self) -> None:
        for number in list(self._servers):
            self._erase(number)
