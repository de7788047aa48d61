"""The NetworkBackend that serves a network from the worker itself."""

import contextlib
import logging
import threading
import time
from collections.abc import Iterable, Mapping

from metadata_proxy.agents.network import network_plan
from metadata_proxy.agents.network.builtin import dnsmasq_files, network_file
from metadata_proxy.agents.network.builtin.guest_server import GuestServer
from metadata_proxy.agents.network.builtin.network_sockets import NetworkSockets
from metadata_proxy.agents.network.builtin.port_index import PortIndex
from metadata_proxy.agents.network.builtin.served_network import Plan, ServedNetwork
from metadata_proxy.agents.network.namespace import DhcpNamespace
from metadata_proxy.agents.network.network_plan import Segment
from metadata_proxy.model.guest_status import ServiceUse
from metadata_proxy.model.network import Network
from metadata_proxy.model.port import DHCP_OWNER, Port
from metadata_proxy.privileged import dhcp_sockets
from metadata_proxy.privileged.interface_config import InterfaceConfig
from metadata_proxy.protocols.dhcp import extra_opts

LOG = logging.getLogger(__name__)


def _missing_routes(config: InterfaceConfig) -> set[int]:
    """The IP versions for which the device should have a default route, and has none."""
    wanted = {6 if ":" in each else 4 for each in config.gateways or ()}
    return wanted - {*dhcp_sockets.default_routes(config.namespace)} if wanted else set()


class BuiltinBackend:
    """Serves one network. NetworkBackend documents the public methods.

    `numbers` are the network's segments that have a folder on disk.
    """

    def __init__(self, network_id: str, numbers: Iterable[int], server: GuestServer) -> None:
        self._id, self._numbers, self._server = network_id, set(numbers), server
        self._settings, self._created_at = server.settings.network, time.time()
        self._namespace = DhcpNamespace(network_id, self._settings.folder, self._settings.driver)
        self._sockets = NetworkSockets(network_id, server)
        self._is_loaded = self._is_applied = self._is_unchecked = False
        self._may_have_daemons = self._may_have_their_files = self._review = True
        self._plan_for: object = None
        self._is_replugged = True
        self._saved: object = None
        self._skipped: dict[str, tuple[str, ...]] = {}  # The logged reasons, by port.
        # The IP versions whose gateway the kernel refuses, which no repair can change.
        self._refused_routes: set[int] = set()
        self._file_lock = threading.Lock()

    def begin_pass(self, *, review: bool, force_restart: bool) -> None:
        self._review |= review

    def load(self) -> None:
        """Answer at once on the devices that exist. Only the first call does anything."""
        if not self._is_loaded:
            self._is_loaded = True
            self._is_unchecked = self._load()

    def revive(self) -> None:
        if self._is_applied:
            return
        self.load()
        # If the file has come from another node, that node has the DHCP port.
        if self._id in self._server.earlier_hosts:
            return
        if not (served := self._server.networks.get(self._id)):
            return
        is_healthy = self.is_healthy()
        if not (self._is_unchecked and is_healthy) or self._namespace.has_lost_device():
            self._is_unchecked = False
            self._set_up(served, verify=not is_healthy)

    def _load(self) -> bool:
        """Return whether all sockets are open. The first `apply` inspects their devices."""
        folders = [self._namespace.folder(number) for number in sorted(self._numbers)]
        served = self._server.networks.get(self._id)
        for folder in () if served else folders:
            if saved := network_file.load(folder, self._id):
                served = self._server.restore(saved)
                break
        if not served or any(map(dnsmasq_files.are_present, folders)):
            return False
        try:
            for segment in served.plan.segments.values():
                self._sockets.open(served, segment)
        except OSError:
            return False
        self._may_have_daemons = False
        if self._id not in self._server.earlier_hosts:
            for number, config in self._configs(served.plan).items():
                self._namespace.watch(served.plan.segments[number], config)
        self._request_save(served)  # The previous worker may not have had the time.
        return True

    def apply(self, network: Network, ports: Mapping[str, Port], *, verify: bool) -> set[str]:
        self._is_applied = True
        if not network_plan.segments(network, (), self._server.host):
            self.stop()
            self.remove()
            return set()
        served = self._update(network, ports)
        self._set_up(served, verify=verify or self._review)
        self._review = False
        if silence := self._server.silence():
            raise OSError(silence)
        return {subnet.id for each in served.plan.segments.values() for subnet in each.served}

    def _update(self, network: Network, ports: Mapping[str, Port]) -> ServedNetwork:
        """Change what guests are told. This comes first, as it needs neither helper nor disk."""
        server, settings = self._server, self._settings.dhcp_settings
        with server.changing():
            served = server.networks.get(self._id)
            index = served.index if served else PortIndex(settings.domain)
            changed = index.update(ports)
            inputs = network, index.service_ports.copy()
            if not served or inputs != self._plan_for:
                duids = served.plan.duids if served else {}
                plan = Plan(network, index.service_ports.values(), server.host, settings, duids)
                served = server.networks[self._id] = served or ServedNetwork(plan, index)
                served.plan, self._plan_for = plan, inputs
                server.earlier_hosts.pop(self._id, None)
        self._log_skipped_options(changed, ports)
        self._request_save(served)
        return served

    def _log_skipped_options(self, changed: Iterable[Port], ports: Mapping[str, Port]) -> None:
        self._skipped = {key: each for key, each in self._skipped.items() if key in ports}
        for port in changed:
            known = self._skipped.pop(port.id, ())
            if port.options and (reasons := extra_opts.read(port).skipped):
                self._skipped[port.id] = reasons
                for reason in (each for each in reasons if each not in known):
                    LOG.warning("Port %s: skipped the option %s", port.id, reason)

    def _configs(self, plan: Plan) -> dict[int, InterfaceConfig]:
        plugged, settings = [*plan.segments.values()], self._settings
        return network_plan.interface_configs(
            plan.network, plugged, settings.driver, settings.dhcp_settings
        )

    def _set_up(self, served: ServedNetwork, *, verify: bool) -> None:
        plan, namespace = served.plan, self._namespace
        for segment in plan.needed:
            if (earlier := network_plan.same_port_as(segment.number)) in self._numbers:
                self._move(earlier, segment.number)
        for number in self._numbers - {segment.number for segment in plan.needed}:
            self._unplug(number)
            self._erase(number)
        if not (plugged := [*plan.segments.values()]):
            return
        configs, has_run_before = self._configs(plan), self._may_have_daemons and namespace.exists()
        for segment in plugged:
            wanted, inspect = configs[segment.number], verify or self._sockets.are_stale(segment)
            if namespace.needs_plugging(segment, wanted, verify=inspect, ask_switch=True):
                self._is_replugged, self._saved = True, None
                namespace.prepare(segment.number)
                self._numbers.add(segment.number)
                self._plug(segment, wanted)
        if self._is_replugged:
            rates = self._server.settings.dhcp_rate, self._server.settings.dns_rate
            dhcp_sockets.set_limits(namespace.name, [c.device for c in configs.values()], *rates)
        if has_run_before and (ended := dhcp_sockets.end_daemons(namespace.name)):
            LOG.info("Network %s: took over from %s", self._id, " and ".join(sorted({*ended})))
        if self._may_have_daemons:
            self._adopt_duids(served)
        self._request_save(served)
        try:
            for segment in plugged:
                if self._is_replugged or not self._sockets.has_kinds(plan, segment):
                    self._sockets.open(served, segment)
        except OSError:
            self._may_have_daemons = True  # One may hold the port.
            raise
        self._is_replugged = False
        if any(subnet.version == 6 for subnet in plugged[0].served):
            device = configs[plugged[0].number].device
            namespace.set_v6_metadata_address(device, wanted=bool(plan.identity_header))

    def _plug(self, segment: Segment, wanted: InterfaceConfig) -> None:
        for _ in range(2):  # A route may also be missing because the device was down just now.
            self._namespace.plug(segment, wanted, self._unplug, self._sockets.close)
            if not (missing := _missing_routes(wanted)):
                break
        if wanted.gateways is not None:
            self._refused_routes = missing

    def _adopt_duids(self, served: ServedNetwork) -> None:
        """Answer under the identifiers that guests know, now that no dnsmasq runs."""
        duids = {
            number: dnsmasq_files.server_duid(self._namespace.folder(number)) or link.identity.duid
            for number, link in served.plan.links.items()
        }
        with self._server.changing():
            ports, settings = served.index.service_ports.values(), self._settings.dhcp_settings
            served.plan = Plan(served.plan.network, ports, self._server.host, settings, duids)
        self._may_have_daemons, self._may_have_their_files = False, True

    def _move(self, old: int, new: int) -> None:
        """Give a segment's folder its new number. It keeps its device."""
        self._sockets.close(old)
        self._namespace.forget(old)
        with self._file_lock:
            if (self._namespace.folder(old) / "interface").exists():
                self._may_have_daemons = True  # So that the DUID is read from the new folder.
                self._namespace.move_folder(old, new)
                self._numbers.add(new)
        self._erase(old)

    def _request_save(self, served: ServedNetwork) -> None:
        state = served.plan, served.index.version
        if state != self._saved and not self._may_have_daemons:
            self._saved, served.leases6.on_change = state, self._request_lease_save
            self._server.saver.request(self._id, self._save)
            self._request_lease_save()

    def _request_lease_save(self) -> None:
        self._server.saver.request(f"{self._id} leases", self._save_leases)

    def _save(self) -> None:
        with self._file_lock:
            folders = [self._namespace.folder(number) for number in sorted(self._numbers.copy())]
            if not (folders and (served := self._server.networks.get(self._id))):
                return
            if self._may_have_their_files:
                dnsmasq_files.remove_haproxy(self._settings.haproxy, self._id)
                for folder in folders:
                    dnsmasq_files.remove(folder)
                self._may_have_their_files = False
            network_file.write(folders[0], self._server.encode(served))
            for folder in folders[1:]:
                (folder / network_file.NAME).unlink(missing_ok=True)

    def _save_leases(self) -> None:
        with self._file_lock:
            if not self._may_have_daemons and (served := self._server.networks.get(self._id)):
                for number in self._numbers.copy():
                    dnsmasq_files.save_leases(self._namespace.folder(number), served, number)

    def is_healthy(self) -> bool:
        # A device that was down for a moment also loses its routes, which forwarded DNS needs.
        watched = self._namespace.devices.watched.copy().values()
        return self._listens() and all(_missing_routes(c) <= self._refused_routes for c in watched)

    def _listens(self) -> bool:
        if not (served := self._server.networks.get(self._id)):
            return True
        # A device that was down for a moment keeps its sockets, but loses its IPv6 addresses.
        watched = self._namespace.devices.watched.copy().values()
        return self._sockets.are_open(served.plan) and all(
            dhcp_sockets.has_addresses(each.namespace, each.addresses) for each in watched
        )

    def silent_server(self, *, with_proxy: bool) -> str | None:
        if not ((served := self._server.networks.get(self._id)) and served.plan.segments):
            return None
        return "DHCP worker" if self._server.silence() or not self._listens() else ""

    def is_restart_deferred(self) -> bool:
        return False

    def finish_restart(self) -> str | None:
        return None

    def is_present(self) -> bool:
        return bool(self._numbers)

    def pids(self) -> list[int]:
        return []

    def last_leases(self, network: Network, ports: Mapping[str, Port]) -> dict[str, ServiceUse]:
        """Say only since when the record is complete. The activity table has the exchanges."""
        self._server.update_activity()
        reserved, host = network_plan.RESERVED, self._server.host
        servers = [p for p in ports.values() if p.owner == DHCP_OWNER and p.device_id != reserved]
        has_peers = len(servers) > len(network_plan.own_ports(self._id, servers, host))
        since = time.time() if has_peers else self._created_at
        return {key: ServiceUse(complete_since=since) for key in ports}

    def newly_leased(self) -> list[str]:
        return []  # Each exchange is logged as it happens.

    def watched_devices(self) -> list[tuple[str, str]]:
        watched = self._namespace.devices.watched.copy()
        return [(each.namespace, each.device) for each in watched.values()]

    def _unplug(self, number: int) -> None:
        self._sockets.close(number)
        self._namespace.forget(number)
        self._namespace.unplug(number, self._end_daemons)

    def _end_daemons(self) -> None:
        if self._may_have_daemons and self._namespace.exists():
            with contextlib.suppress(OSError):  # The namespace's file may have outlived it.
                dhcp_sockets.end_daemons(self._namespace.name)

    def _erase(self, number: int) -> None:
        with self._file_lock:
            self._namespace.remove_folder(number)
            self._numbers.discard(number)
        self._saved = None

    def stop(self) -> None:
        self._sockets.close_all()
        with self._server.changing():
            self._server.networks.pop(self._id, None)
            self._server.earlier_hosts.pop(self._id, None)
        self._is_applied, self._plan_for = True, None
        with self._file_lock:
            for number in self._numbers:
                (self._namespace.folder(number) / network_file.NAME).unlink(missing_ok=True)
        for number in self._numbers:
            self._unplug(number)
        if self._numbers:
            self._end_daemons()
            dnsmasq_files.remove_haproxy(self._settings.haproxy, self._id)
            self._namespace.remove()

    def remove(self) -> None:
        for number in [*self._numbers]:
            self._erase(number)
