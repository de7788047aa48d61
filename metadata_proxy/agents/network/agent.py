"""The network agent: connects its parts, starts their threads and reports their status."""

import functools
import threading
import time
from collections.abc import Mapping, Sequence

from metadata_proxy.agents.network import guests, network_sync, notifications, readiness
from metadata_proxy.agents.network.desired_state import DesiredState
from metadata_proxy.agents.network.devices import DeviceMonitor
from metadata_proxy.agents.network.dhcp_port_manager import DhcpPortManager
from metadata_proxy.agents.network.driver import NetworkDriver
from metadata_proxy.agents.network.explainer import NetworkExplainer
from metadata_proxy.agents.network.guest_events import LeaseLog, ReadyLog
from metadata_proxy.agents.network.host_record import HostRecord
from metadata_proxy.agents.network.ready_port_queue import ReadyPortQueue
from metadata_proxy.agents.network.reconciler import Reconciler
from metadata_proxy.agents.network.settings import DnsmasqSettings
from metadata_proxy.agents.network.work_queue import Priority, WorkQueue
from metadata_proxy.config.settings import Settings
from metadata_proxy.model.diagnosis import Explainer
from metadata_proxy.model.guest_status import GuestStatus, ServiceUse
from metadata_proxy.model.network import Network
from metadata_proxy.model.port import Port
from metadata_proxy.model.port_source import PortFinder
from metadata_proxy.monitoring import activity, metrics
from metadata_proxy.runtime import agent_state
from metadata_proxy.runtime.thread_group import ThreadGroup
from metadata_proxy.sources.neutron.client import RpcClient
from metadata_proxy.sources.neutron.dhcp_plugin_api import DhcpPluginApi
from metadata_proxy.sources.neutron.port_finder import NeutronPortFinder

_RECONCILERS = 16
# A pass that takes this long is stuck, because each of its steps has a shorter timeout.
_STUCK_SECONDS = 300
_SILENT_TIMEOUTS = 3


class NetworkAgent:
    """It changes nothing, and does not talk to Neutron, until `start`."""

    def __init__(
        self,
        settings: Settings,
        dnsmasq_settings: DnsmasqSettings,
        client: RpcClient,
        driver: NetworkDriver,
    ) -> None:
        self._settings, self._dnsmasq_settings = settings, dnsmasq_settings
        host, thread_group = settings.host, ThreadGroup()
        self._thread_group, self._sync_wanted = thread_group, threading.Event()
        plugin_api = DhcpPluginApi(client, host, dnsmasq_settings.call_seconds)
        self._driver, found = driver, driver.found()
        self.runs_daemons, self._is_started = driver.runs_daemons, False
        self._ready_ports = ReadyPortQueue(plugin_api.ready, ReadyLog().reported)
        self._state = DesiredState(found, self._ready_ports, self._changed, self._sync_wanted.set)
        self._port_manager = DhcpPortManager(self._state, plugin_api, host)
        self._reconciler = Reconciler(
            self._state, host, found, self._driver.create_backend, self._ask_neutron
        )
        self._host_queue = WorkQueue(
            "reconciler",
            self._reconciler.reconcile,
            _RECONCILERS,
            thread_group,
            debounces=driver.runs_daemons,
        )
        self._neutron_queue = WorkQueue(
            "dhcp-ports", self._reconcile_ports, dnsmasq_settings.calls_at_once, thread_group
        )
        self._priorities: dict[str, Priority] = {}
        self._listener = notifications.NotificationListener(
            client, host, self._state, self._sync_wanted.set, settings.child_timeout / 2
        )
        is_registered = functools.partial(agent_state.is_registered, "dhcp", host)
        record = HostRecord(settings.private_folder("dhcp"), host)
        self._sync = network_sync.NetworkSync(
            self._state,
            plugin_api,
            dnsmasq_settings,
            host,
            record,
            self._sync_wanted,
            is_registered,
            self._listed,
        )
        self.finder: PortFinder = NeutronPortFinder(client)
        self.explainer: Explainer = NetworkExplainer(
            self, self._state, self.finder, dnsmasq_settings, host
        )

    def start(self) -> None:
        thread_group, backends = self._thread_group, self._reconciler.backends
        self._driver.start(thread_group, self._host_queue.add)
        self._is_started = True
        # Look after the networks on disk at once, without waiting for Neutron.
        for network_id in backends.copy():
            self._host_queue.add(network_id, Priority.EVENT)
        monitor = DeviceMonitor(
            self._dnsmasq_settings.driver, backends.copy, self._state.device_changed
        )
        thread_group.start("devices", monitor.run)
        thread_group.start("casts", self._listener.run)
        thread_group.start(
            "sync", functools.partial(self._sync.run, self._listener.listener.listening)
        )
        thread_group.start("new-ports", functools.partial(self._ready_ports.run, urgent=True))
        thread_group.start("old-ports", functools.partial(self._ready_ports.run, urgent=False))
        thread_group.start("periodic", self._run_periodic_tasks)

    def _changed(self, network_id: str, priority: Priority) -> None:
        self._priorities[network_id] = priority
        self._host_queue.add(network_id, priority)

    def _ask_neutron(self, network_id: str) -> None:
        # A network whose calls fail keeps its back-off, however many notifications arrive.
        failing = self._neutron_queue.error(network_id)
        priority = Priority.RETRY if failing else self._priorities.get(network_id, Priority.EVENT)
        self._neutron_queue.add(network_id, priority)

    def _reconcile_ports(self, network_id: str) -> None:
        try:
            self._port_manager.reconcile(network_id)
        except BaseException:
            self._reconciler.first_sync.tried(network_id)
            raise

    def _listed(self, network_ids: Sequence[str]) -> None:
        self._reconciler.first_sync.listed(network_ids)
        self._reconciler.to_verify.update(network_ids)

    def _run_periodic_tasks(self) -> None:
        next_audit = time.monotonic() + self._dnsmasq_settings.audit_seconds
        lease_log = LeaseLog(self._state)
        while True:
            metrics.QUEUE_DEPTH.set(self._host_queue.depth(), "host")
            metrics.QUEUE_DEPTH.set(self._neutron_queue.depth(), "neutron")
            metrics.QUEUE_DEPTH.set(self._ready_ports.depth(), "ready")
            if time.monotonic() > next_audit:
                next_audit = time.monotonic() + (self._dnsmasq_settings.audit_seconds or 60)
                self._audit()
            self._driver.tick()
            lease_log.poll(self._reconciler.backends.copy())
            time.sleep(0.5)

    def _audit(self) -> None:
        present = {*self._state.networks(), *self._state.leaving(), *self._state.found_on_disk()}
        for network_id in set(self._priorities) - present:
            self._host_queue.forget(network_id)
            self._neutron_queue.forget(network_id)
            self._priorities.pop(network_id, None)
            self._reconciler.restarts.forget(network_id)
        for network_id in present if self._dnsmasq_settings.audit_seconds else ():
            if not self._host_queue.is_busy(network_id):
                self._reconciler.to_audit.add(network_id)
                self._host_queue.add(network_id, Priority.SYNC)

    def describe(self) -> dict[str, object]:
        conf = self._settings.conf
        return {
            "topic": notifications.TOPIC,
            "availability_zone": conf.agent.availability_zone,
            "configurations": {"dhcp_driver": conf.dhcp_driver, **self._state.counts()},
        }

    def reported(self, reply: str) -> None:
        if self._is_started:
            self._listener.broker_works()
        self._sync.reported(reply)

    def readiness_error(self) -> str | None:
        if progress := self._reconciler.first_sync.progress():
            return "; ".join(filter(None, (f"first sync: {progress}", self._sync.problem)))
        if self._sync.held and (count := len(self._state.found_on_disk())):
            return network_sync.HELD.format(count=count, host=self._settings.host)
        if self._listener.silent_seconds() > self._settings.child_timeout:
            return "the worker receives no RPC casts, although the broker accepts them"
        count = len(self._state.networks())
        return (
            self._driver.problem()
            or readiness.host_problem(self._failing(self._host_queue))
            or readiness.neutron_problem(self._failing(self._neutron_queue), count)
            or self._ready_ports.problem()
            or self._sync.problem
        )

    def _failing(self, queue: WorkQueue) -> list[readiness.FailingNetwork]:
        """List the queue's failing networks, except those being removed, which no guest needs."""
        return [
            readiness.FailingNetwork(key, view.network, *failure)
            for key, failure in queue.failures().items()
            if (view := self._state.view(key))
        ]

    def liveness_error(self) -> str | None:
        if self._listener.silent_seconds() > _SILENT_TIMEOUTS * self._settings.child_timeout:
            return "it receives no RPC casts, although the broker accepts them"
        if self._host_queue.longest_run() > _STUCK_SECONDS:
            return "a reconciler is stuck"
        return self._thread_group.liveness_error()

    def networks(self) -> list[dict[str, object]]:
        special_states = dict.fromkeys(self._state.found_on_disk(), "held")
        special_states |= dict.fromkeys(self._state.leaving(), "leaving")
        return [
            self._describe_network(key, special_states.get(key))
            for key in sorted({*self._state.networks(), *special_states})
        ]

    def _describe_network(self, network_id: str, special_state: str | None) -> dict[str, object]:
        queues = self._host_queue, self._neutron_queue
        error = self.network_error(network_id)
        view, backend = self._state.view(network_id), self._reconciler.backends.get(network_id)
        busy = any(queue.is_busy(network_id) for queue in queues)
        idle = "served" if backend and backend.is_present() else "unneeded"
        return {
            "id": network_id,
            "state": special_state or ("failing" if error else "pending" if busy else idle),
            "ports": len(view.ports) if view else 0,
            "pids": backend.pids() if backend else [],
            "error": error,
        }

    def network_error(self, network_id: str) -> str:
        queues = self._host_queue, self._neutron_queue
        return "; ".join(filter(None, (queue.error(network_id) for queue in queues)))

    def guests(self) -> list[GuestStatus]:
        snapshot, found = activity.TABLE.read(), []
        for key in self._state.networks():
            backend = self._reconciler.backends.get(key)
            found += guests.of_network(self._state, key, backend, self.network_error(key), snapshot)
        return found

    def last_leases(self, network: Network, ports: Mapping[str, Port]) -> dict[str, ServiceUse]:
        backend = self._reconciler.backends.get(network.id)
        return backend.last_leases(network, ports) if backend else {}

    def silent_server(self, network_id: str, *, with_proxy: bool) -> str | None:
        backend = self._reconciler.backends.get(network_id)
        return backend.silent_server(with_proxy=with_proxy) if backend else None

    def offer(self, port_id: str) -> dict[str, object] | None:
        for view in map(self._state.view, self._state.networks()):
            if view and view.network and (port := view.ports.get(port_id)):
                return self._driver.describe_offer(port, view.network, view.ports)
        return None

    def resync(self, *, confirm_removal: bool) -> None:
        if confirm_removal:
            self._state.confirm_removal()
        self._sync_wanted.set()
        self._driver.resume()
        for network_id in self._reconciler.backends.copy() if self._is_started else ():
            self._reconciler.to_review.add(network_id)
            self._host_queue.add(network_id, Priority.SYNC)

    def restart(self, network_id: str | None) -> list[str] | None:
        """Request a restart of one network's daemons, or of all. Return the networks affected."""
        if not self._driver.runs_daemons:
            return None
        backends = self._reconciler.backends.copy()
        serving = {key for key, each in backends.items() if each.is_present()}
        serving -= {*self._state.leaving()}
        if chosen := sorted(serving & {network_id} if network_id is not None else serving):
            self._driver.resume()
        self._reconciler.restarts.ask(chosen)
        for key in chosen:
            self._host_queue.add(key, Priority.SYNC)
        return chosen

    def restarts(self) -> list[dict[str, object]]:
        return self._reconciler.restarts.rows()
