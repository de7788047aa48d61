"""The DHCP worker in dnsmasq mode: its parts, its threads, and what it says of itself."""

import functools
import threading
import time
from collections.abc import Sequence

from metadata_proxy.agents.network import (
    namespace,
    network_plan,
    network_sync,
    notifications,
    readiness,
)
from metadata_proxy.agents.network.desired_state import DesiredState
from metadata_proxy.agents.network.devices import DeviceMonitor
from metadata_proxy.agents.network.dhcp_port_manager import DhcpPortManager
from metadata_proxy.agents.network.dnsmasq import preflight, render
from metadata_proxy.agents.network.dnsmasq.daemon import ExitWatcher
from metadata_proxy.agents.network.dnsmasq.rollout import Rollout
from metadata_proxy.agents.network.host_record import HostRecord
from metadata_proxy.agents.network.ready_port_queue import ReadyPortQueue
from metadata_proxy.agents.network.reconciler import Reconciler
from metadata_proxy.agents.network.settings import DnsmasqSettings
from metadata_proxy.agents.network.work_queue import Priority, WorkQueue
from metadata_proxy.config.settings import Settings
from metadata_proxy.monitoring import metrics
from metadata_proxy.monitoring.health import status
from metadata_proxy.privileged import daemons
from metadata_proxy.protocols.dhcp import policy
from metadata_proxy.protocols.dhcp.extra_opts import DhcpOption
from metadata_proxy.runtime.thread_group import ThreadGroup
from metadata_proxy.sources.neutron.client import RpcClient
from metadata_proxy.sources.neutron.dhcp_plugin_api import DhcpPluginApi

_RECONCILERS = 16
# Every step of a reconciler has a shorter limit of its own.
_STUCK_SECONDS = 300
_DEAF_TIMEOUTS = 3


class NetworkAgent:
    def __init__(self, settings: Settings, own: DnsmasqSettings, client: RpcClient) -> None:
        self._settings, self._own = settings, own
        host, thread_group = settings.host, ThreadGroup()
        self._thread_group, self._sync_wanted = thread_group, threading.Event()
        calls, found = DhcpPluginApi(client, host, own.call_seconds), namespace.on_disk(own.folder)
        self._reports = ReadyPortQueue(calls.ready)
        self._state = DesiredState(found, self._reports, self._changed, self._sync_wanted.set)
        self._dealings = DhcpPortManager(self._state, calls, host)
        watch = ExitWatcher(lambda network_id: self._at_host.add(network_id, Priority.CRASH))
        self._rollout = Rollout(
            own.dnsmasq.config_file, self._test, lambda key: self._at_host.add(key, Priority.SYNC)
        )
        self._reconciler = Reconciler(
            self._state, own, host, found, watch, self._rollout, self._ask_neutron
        )
        self._at_host = WorkQueue(
            "reconciler", self._reconciler.reconcile, _RECONCILERS, thread_group
        )
        self._at_neutron = WorkQueue("dealings", self._settle, own.calls_at_once, thread_group)
        self._urgencies: dict[str, Priority] = {}
        self._ear = notifications.NotificationListener(
            client, host, self._state, self._sync_wanted.set, settings.child_timeout / 2
        )
        is_registered = functools.partial(status.is_registered, "dhcp", host)
        record = HostRecord(settings.private_folder("dhcp"), host)
        self._sync = network_sync.NetworkSync(
            self._state, calls, own, host, record, self._sync_wanted, is_registered, self._listed
        )
        monitor = DeviceMonitor(
            own.driver,
            lambda: {key: each.devices for key, each in self._reconciler.stations.copy().items()},
            self._state.device_changed,
        )
        thread_group.start("devices", monitor.run)
        thread_group.start("watch", watch.run)
        thread_group.start("casts", self._ear.run)
        thread_group.start("sync", functools.partial(self._sync.run, self._ear.listener.listening))
        thread_group.start("new-ports", functools.partial(self._reports.run, urgent=True))
        thread_group.start("old-ports", functools.partial(self._reports.run, urgent=False))
        thread_group.start("upkeep", self._keep_up)
        # Their daemons are watched from now on, whatever Neutron says and however long it takes.
        for network_id in found:
            self._at_host.add(network_id, Priority.EVENT)

    def _test(self, program: str) -> list[str]:
        if program == "haproxy":
            return preflight.haproxy_problems(self._own)
        return preflight.dnsmasq_problems(self._own, daemons.test_dnsmasq)

    def _changed(self, network_id: str, urgency: Priority) -> None:
        self._urgencies[network_id] = urgency
        self._at_host.add(network_id, urgency)

    def _ask_neutron(self, network_id: str) -> None:
        # One that failed keeps to its back-off, however many casts arrive.
        failing = self._at_neutron.error(network_id)
        urgency = Priority.RETRY if failing else self._urgencies.get(network_id, Priority.EVENT)
        self._at_neutron.add(network_id, urgency)

    def _settle(self, network_id: str) -> None:
        try:
            self._dealings.settle(network_id)
        except BaseException:
            self._reconciler.first_sync.tried(network_id)
            raise

    def _listed(self, network_ids: Sequence[str]) -> None:
        self._reconciler.first_sync.listed(network_ids)
        self._reconciler.to_verify.update(network_ids)

    def _keep_up(self) -> None:
        next_audit = time.monotonic() + self._own.audit_seconds
        while True:
            metrics.QUEUE_DEPTH.set(self._at_host.depth(), "host")
            metrics.QUEUE_DEPTH.set(self._at_neutron.depth(), "neutron")
            metrics.QUEUE_DEPTH.set(self._reports.depth(), "ready")
            if time.monotonic() > next_audit:
                next_audit = time.monotonic() + (self._own.audit_seconds or 60)
                self._audit()
            self._rollout.call_next()
            time.sleep(0.5)

    def _audit(self) -> None:
        present = {*self._state.networks(), *self._state.leaving(), *self._state.unclaimed()}
        for network_id in set(self._urgencies) - present:
            self._at_host.forget(network_id)
            self._at_neutron.forget(network_id)
            self._urgencies.pop(network_id, None)
            self._reconciler.restarts.forget(network_id)
        for network_id in present if self._own.audit_seconds else ():
            if not self._at_host.is_busy(network_id):
                self._reconciler.to_audit.add(network_id)
                self._at_host.add(network_id, Priority.SYNC)

    def describe(self) -> dict[str, object]:
        conf = self._settings.conf
        return {
            "topic": notifications.TOPIC,
            "availability_zone": conf.agent.availability_zone,
            "configurations": {"dhcp_driver": conf.dhcp_driver, **self._state.counts()},
        }

    def reported(self, reply: str) -> None:
        self._ear.broker_works()
        self._sync.reported(reply)

    def readiness_error(self) -> str | None:
        if progress := self._reconciler.first_sync.progress():
            return "; ".join(filter(None, (f"first sync: {progress}", self._sync.problem)))
        if self._sync.held and (count := len(self._state.unclaimed())):
            return network_sync.HELD.format(count=count, host=self._settings.host)
        if self._ear.deaf_seconds() > self._settings.child_timeout:
            return "the worker hears no casts, although the broker takes them"
        count = len(self._state.networks())
        return (
            self._rollout.problem
            or readiness.host_problem(self._failing(self._at_host))
            or readiness.neutron_problem(self._failing(self._at_neutron), count)
            or self._reports.problem()
            or self._sync.problem
        )

    def _failing(self, queue: WorkQueue) -> list[readiness.FailingNetwork]:
        """A network that is leaving has no view, and no guest depends on it."""
        return [
            readiness.FailingNetwork(key, view.network, *failure)
            for key, failure in queue.failures().items()
            if (view := self._state.view(key))
        ]

    def liveness_error(self) -> str | None:
        if self._ear.deaf_seconds() > _DEAF_TIMEOUTS * self._settings.child_timeout:
            return "it hears no casts, although the broker takes them"
        if self._at_host.longest_run() > _STUCK_SECONDS:
            return "a reconciler is stuck"
        return self._thread_group.liveness_error()

    def networks(self) -> list[dict[str, object]]:
        fates = dict.fromkeys(self._state.unclaimed(), "held")
        fates |= dict.fromkeys(self._state.leaving(), "leaving")
        return [self._row(key, fates.get(key)) for key in sorted({*self._state.networks(), *fates})]

    def _row(self, network_id: str, fate: str | None) -> dict[str, object]:
        queues = self._at_host, self._at_neutron
        error = "; ".join(filter(None, (queue.error(network_id) for queue in queues)))
        view, place = self._state.view(network_id), self._reconciler.stations.get(network_id)
        servers = list(place.servers.values()) if place else []
        busy = any(queue.is_busy(network_id) for queue in queues)
        idle = "served" if servers else "unneeded"
        return {
            "id": network_id,
            "state": fate or ("failing" if error else "pending" if busy else idle),
            "ports": len(view.ports) if view else 0,
            "pids": [server.process.pid for server in servers if server.process.pid],
            "error": error,
        }

    def offer(self, port_id: str) -> dict[str, object] | None:
        dhcp_settings = self._own.dhcp_settings
        for view in map(self._state.view, self._state.networks()):
            if not (view and view.network and (port := view.ports.get(port_id))):
                continue
            network, ports = view.network, view.ports.values()
            service_ports = policy.find_service_ports(network, ports)
            options: dict[str, tuple[DhcpOption, ...]] = {}
            for segment in network_plan.segments(network, ports, self._settings.host):
                of_all = render.subnet_options(network, segment, service_ports, dhcp_settings)
                options |= {subnet.id: of_all[subnet.id] for subnet in segment.served}
            lines = render.port_lines(port, {s.id: s for s in network.subnets}, dhcp_settings)
            return policy.describe(port, lines.offer, network, render.options_for(lines, options))
        return None

    def resync(self, *, confirm_removal: bool) -> None:
        if confirm_removal:
            self._state.confirm_removal()
        self._sync_wanted.set()
        self._rollout.resume()
        for network_id in self._reconciler.stations.copy():
            self._reconciler.to_review.add(network_id)
            self._at_host.add(network_id, Priority.SYNC)

    def restart(self, network_id: str | None) -> list[str]:
        """Returns the networks whose daemons will be restarted."""
        stations = self._reconciler.stations.copy()
        serving = {key for key, each in stations.items() if each.servers} - {*self._state.leaving()}
        if chosen := sorted(serving & {network_id} if network_id is not None else serving):
            self._rollout.resume()
        self._reconciler.restarts.ask(chosen)
        for key in chosen:
            self._at_host.add(key, Priority.SYNC)
        return chosen

    def restarts(self) -> list[dict[str, object]]:
        return self._reconciler.restarts.rows()
