"""Everything that one network has on this host. Only one thread at a time may use a Station.

A folder is made before all else and removed after it, so a crash leaves nothing that the next
worker cannot find.
"""

import contextlib
import logging
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from pathlib import Path

from metadata_proxy.agents.network import network_plan, readiness
from metadata_proxy.agents.network.devices import NetworkDevices
from metadata_proxy.agents.network.dnsmasq import leases, probe, render
from metadata_proxy.agents.network.dnsmasq.daemon import Daemon, DaemonSpec, ExitWatcher, end
from metadata_proxy.agents.network.dnsmasq.dnsmasq_process import DnsmasqProcess, DnsmasqSpec
from metadata_proxy.agents.network.dnsmasq.haproxy import HaproxyProcess
from metadata_proxy.agents.network.dnsmasq.rollout import Restarter, Rollout
from metadata_proxy.agents.network.network_plan import Segment
from metadata_proxy.agents.network.settings import DnsmasqSettings
from metadata_proxy.model.constants import METADATA_V6
from metadata_proxy.model.ids import is_id
from metadata_proxy.model.network import Network
from metadata_proxy.model.port import Port
from metadata_proxy.privileged import daemons, interface_config, interface_drivers
from metadata_proxy.privileged.interface_config import InterfaceConfig
from metadata_proxy.protocols.dhcp import policy
from metadata_proxy.runtime import disk

LOG = logging.getLogger(__name__)


def on_disk(base: Path) -> dict[str, set[int]]:
    """The networks that have folders, each with its segments' numbers."""
    found: dict[str, set[int]] = {}
    for path in [*base.glob("*/"), *base.glob("*/*/")]:
        number = 0 if path.parent == base else network_plan.segment_number(path.parent.name)
        if is_id(path.name) and number is not None:
            found.setdefault(path.name, set()).add(number)
    return found


class DhcpNamespace:
    def __init__(
        self,
        network_id: str,
        numbers: Iterable[int],
        host: str,
        own: DnsmasqSettings,
        watch: ExitWatcher,
        rollout: Rollout,
    ) -> None:
        self._rollout = rollout
        self._id, self._host, self._own, self._watch = network_id, host, own, watch
        self._namespace = network_plan.namespace(network_id)
        self._driver = asdict(own.driver)
        self.servers = {number: self._server(number) for number in numbers}
        self.proxy = HaproxyProcess(own.haproxy, network_id, own.kill_scripts, watch, rollout)
        self._is_adopted = False
        self.devices = NetworkDevices(network_id, own.driver)
        self._wired: dict[int, InterfaceConfig] = {}
        self._contacts: dict[int, probe.ProbeTarget] = {}
        self._lines: dict[str, render.PortLines] = {}
        self._lines_for: Network | None = None
        self._v6_settled_for: tuple[str, bool] | None = None
        self._has_v6_metadata = False
        self._replugged = False
        # Their files are elsewhere: dhcp_confs has changed, or stock named them after a router.
        self._may_have_strangers = not self.servers or own.dhcp_settings.metadata_network

    def _server(self, number: int) -> DnsmasqProcess:
        folder = network_plan.folder(self._own.folder, self._id, number)
        tag = network_plan.process_tag(self._id, number)
        cmdline_marker = render.pid_argument(folder)
        who = DaemonSpec(self._id, self._namespace, "dnsmasq", cmdline_marker, folder / "pid", tag)
        restarter = Restarter(self._rollout, self._id, "dnsmasq", [folder])
        return DnsmasqProcess(folder, Daemon(who, self._own.kill_scripts, self._watch), restarter)

    def daemons(self) -> list[DnsmasqProcess | HaproxyProcess]:
        return [*self.servers.values(), self.proxy]

    def revive(self) -> None:
        """Start again each daemon that has ended. Raises OSError, once all have been tried."""
        # After a reboot there is nothing to take over, and nowhere to start one.
        if not interface_drivers.exists(self._namespace):
            self._is_adopted = True
            return
        errors = []
        for daemon in self.daemons():
            try:
                if not self._is_adopted:
                    daemon.adopt()
                daemon.revive()
            except OSError as error:
                errors.append(error)
        self._is_adopted = True
        if errors:
            raise errors[0]

    def serve(self, network: Network, ports: Mapping[str, Port], *, verify: bool) -> set[str]:
        """Returns the subnets that are now served with exactly these ports. Raises OSError."""
        needed = network_plan.segments(network, ports.values(), self._host)
        if not needed:
            self.close()
            self.erase()
            return set()
        if self._may_have_strangers:
            self._end_strangers()
        for segment in needed:
            if (earlier := network_plan.same_port_as(segment.number)) in self.servers:
                self._move(earlier, segment.number)
        for number in self.servers.keys() - {segment.number for segment in needed}:
            self._stop(number)
            self._erase(number)
        if not (plugged := [segment for segment in needed if segment.served]):
            return set()
        service_ports = policy.find_service_ports(network, ports.values())
        lines = self._port_lines(network, ports)
        owners = leases.owners(lines)
        wirings = network_plan.wirings(network, plugged, self._own.driver, self._own.dhcp_settings)
        for segment in plugged:
            self._wire(segment, wirings[segment.number], verify=verify)
        for daemon in self.daemons():
            daemon.restarter.may_halt = not readiness.is_impossible(network)
        # Any process that still listens on every device must make way before another starts.
        for segment in sorted(
            plugged, key=lambda s: not (self.servers[s.number].folder / "pid").exists()
        ):
            device = wirings[segment.number].device
            options = render.subnet_options(
                network, segment, service_ports, self._own.dhcp_settings
            )
            contact = self._contacts[segment.number] = self._contact(segment, device)
            arguments = self._arguments(network, segment, device, shared=len(needed) > 1)
            blocks = [subnet.cidr for subnet in segment.served]
            wanted = DnsmasqSpec(arguments, render.files(options, lines), owners, contact, blocks)
            self.servers[segment.number].ensure(wanted, verify=verify)
        self._serve_metadata(network, service_ports, plugged[0], wirings[plugged[0].number].device)
        self.devices.confirm()
        return {subnet.id for segment in plugged for subnet in segment.served}

    def _move(self, old: int, new: int) -> None:
        """Give a port's files their new folder. The device and the leases stay."""
        source = self.servers[old]
        restarter = source.restarter
        if source.process.runs() and (why := restarter.objection() or restarter.disk_problem()):
            raise OSError(f"dnsmasq needs a restart in its new folder: {why}")
        target = self.servers.setdefault(new, self._server(new))
        source.process.stop()
        self._forget(old)
        if (source.folder / "interface").exists() and not target.process.find():
            target.process.stop()
            with contextlib.suppress(FileNotFoundError):
                shutil.rmtree(target.folder)
            disk.make_folder(target.folder.parent)
            source.folder.rename(target.folder)
        self._erase(old)

    def _end_strangers(self) -> None:
        """They would go on answering beside ours, from files that nobody keeps up to date."""
        cmdline_markers = [
            self.proxy.process.cmdline_marker,
            *(each.process.cmdline_marker for each in self.servers.values()),
        ]
        if interface_drivers.exists(self._namespace):
            for pid, program, cmdline_marker in daemons.orphans(self._namespace, cmdline_markers):
                LOG.warning("Network %s: ending %s %d, which is not ours", self._id, program, pid)
                end(pid, program, cmdline_marker, self._own.kill_scripts)
        self._may_have_strangers = False

    def _port_lines(self, network: Network, ports: Mapping[str, Port]) -> list[render.PortLines]:
        subnets = {subnet.id: subnet for subnet in network.subnets}
        earlier, same = self._lines, self._lines_for == network
        self._lines, self._lines_for = {}, network
        for key in sorted(ports):
            old = lines = earlier.get(key)
            if not (lines and same and lines.port is ports[key]):
                lines = render.port_lines(ports[key], subnets, self._own.dhcp_settings)
                for reason in lines.offer.extras.skipped:
                    if not (old and reason in old.offer.extras.skipped):
                        LOG.warning("Port %s: skipped the option %s", key, reason)
            self._lines[key] = lines
        return list(self._lines.values())

    def _wire(self, segment: Segment, wanted: InterfaceConfig, *, verify: bool) -> None:
        number = segment.number
        server = self.servers.setdefault(number, self._server(number))
        # An L2 agent may take down the device of a port that is disabled.
        enabled = bool(segment.port and segment.port.admin_state_up)
        if not enabled:
            self.devices.forget(number)
        # Starting a dnsmasq that has ended must not wait for the switch's database.
        lost = enabled and self.devices.needs_repair(number, ask_switch=server.process.runs())
        if not (verify or lost) and self._wired.get(number) == wanted:
            return
        self._wired.pop(number, None)
        disk.make_folder(server.folder)
        if self._own.dnsmasq.log_folder:
            disk.make_folder(Path(self._own.dnsmasq.log_folder, self._id))
        if disk.read(server.folder / "interface") != wanted.device:
            self._stop(number)
            disk.write(server.folder / "interface", wanted.device)
        self._v6_settled_for = None
        if self.devices.wire(number, wanted, watch=enabled):
            self._replugged = True
            if server.process.find():
                server.process.clear()  # Its sockets may be bound to the old device.
        self._wired[number] = wanted

    def _contact(self, segment: Segment, device: str) -> probe.ProbeTarget:
        by_version = sorted(segment.served, key=lambda subnet: subnet.version)
        return probe.ProbeTarget(
            self._namespace,
            device,
            addresses=tuple(str(segment.address_in(subnet)) for subnet in by_version),
            ranges=tuple(str(segment.address_in(s)) for s in by_version if policy.has_range(s)),
        )

    def _arguments(
        self, network: Network, segment: Segment, device: str, *, shared: bool
    ) -> list[list[str]]:
        folder = self.servers[segment.number].folder
        usual = render.arguments(
            network, segment, folder, self._own.dhcp_settings, self._own.dnsmasq
        )
        confined = [*usual, *render.confinement(device)]
        return [confined] if shared else [confined, usual] if segment.number else [usual, confined]

    def _serve_metadata(
        self, network: Network, service_ports: policy.ServicePorts, first: Segment, device: str
    ) -> None:
        identity_header = network_plan.proxy_identity(
            network, service_ports, self._own.dhcp_settings
        )
        if has_v6 := any(subnet.version == 6 for subnet in first.served):
            self._settle_v6_metadata(device, wanted=bool(identity_header))
        if not identity_header:
            self.proxy.remove()
            return
        v6_device = device if has_v6 and self._has_v6_metadata else None
        self.proxy.ensure(identity_header, v6_device, restart=self._replugged)
        self._replugged = False

    def _settle_v6_metadata(self, device: str, *, wanted: bool) -> None:
        """The address is on the guests' link, so keeping it unused would hide a router's."""
        if self._v6_settled_for == (device, wanted):
            return
        place = self._namespace, device, METADATA_V6
        self._has_v6_metadata = wanted and interface_config.claim_address(*place)
        if not wanted:
            interface_config.drop_address(*place)
        elif not self._has_v6_metadata:
            LOG.info("Network %s: another agent has %s", self._id, METADATA_V6)
        self._v6_settled_for = device, wanted

    def answers(self) -> bool:
        return all(self.servers[n].answers(contact) for n, contact in self._contacts.items())

    def _forget(self, number: int) -> None:
        self._wired.pop(number, None)
        self._contacts.pop(number, None)
        self.devices.forget(number)

    def _stop(self, number: int) -> None:
        server = self.servers[number]
        self._forget(number)
        if device := disk.read(server.folder / "interface").strip():
            server.process.stop()
            interface_config.remove_device(self._driver, self._namespace, device)
            (server.folder / "interface").unlink()

    def _erase(self, number: int) -> None:
        folder = self.servers[number].folder
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(folder)
        del self.servers[number]

    def close(self) -> None:
        """Stop serving, and remove all but the folders."""
        self.proxy.remove()
        for number in self.servers:
            self._stop(number)
        if self.servers:
            self._end_strangers()
            interface_config.remove_namespace(self._driver, self._namespace)

    def erase(self) -> None:
        for number in list(self.servers):
            self._erase(number)
