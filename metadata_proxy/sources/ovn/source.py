"""The PortSource for ML2/OVN."""

import functools
import math
import queue
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor

from metadata_proxy.model.inventory import Inventory
from metadata_proxy.model.port_source import FoundPorts, InventoryObserver, PortQuery, SourceStatus
from metadata_proxy.monitoring import metrics
from metadata_proxy.runtime import futures
from metadata_proxy.runtime.thread_group import ThreadGroup
from metadata_proxy.runtime.upstream_health import Unavailable
from metadata_proxy.sources.ovn import inventory, port_finder, southbound, switch
from metadata_proxy.sources.ovn.endpoints import Endpoint
from metadata_proxy.sources.ovn.replica import Choice, Replica
from metadata_proxy.sources.ovn.switch import SwitchState

_SWITCH_SECONDS = 5
# A sync goes on without the southbound database after this long, since the interfaces decide.
_SOUTHBOUND_SECONDS = 1
_RETRY_SECONDS = 1
_BURST_SECONDS = 0.02
_SEARCHES_AT_ONCE = 4


def _rows_for(state: SwitchState) -> Choice:
    port_ids = inventory.local_port_ids(state)
    return functools.partial(southbound.conditions, chassis=state.chassis, port_ids=port_ids)


class OvnSource:
    """Implements PortSource. Both databases push their changes, so nothing is polled.

    The southbound database lags Neutron by any length of time. So each port comes with the
    instances that its local interface names, and a sync guarantees only that those are current.
    `switch` is None until Open vSwitch's database has been read.
    """

    def __init__(self, local: Endpoint, central: Endpoint, threads: ThreadGroup) -> None:
        self._central, self._threads = central, threads
        self.local = Replica(local, switch.DATABASE, switch.conditions, self._switch_changed)
        self._due = threading.Event()
        nothing = _rows_for(SwitchState())
        self.southbound = Replica(central, southbound.DATABASE, nothing, self._due.set)
        self.switch: SwitchState | None = None
        self._has_switch = threading.Event()
        self._waiting: queue.SimpleQueue[Future[Inventory]] = queue.SimpleQueue()
        self._status = SourceStatus(-math.inf, "", None)
        self._searches = ThreadPoolExecutor(_SEARCHES_AT_ONCE, "search")
        self._inventory = Inventory()

    def _switch_changed(self) -> None:
        self.switch = switch.parse(self.local.rows or {})
        self.southbound.choose(_rows_for(self.switch))
        self._has_switch.set()
        self._due.set()

    def watch(self, observer: InventoryObserver) -> None:
        def follow_southbound() -> None:
            self._has_switch.wait()  # The interfaces say which rows to ask for.
            self.southbound.run()

        self._inventory = observer.inventory()
        self._threads.start("ovsdb", self.local.run)
        self._threads.start("southbound", follow_southbound)
        self._threads.start("sync", lambda: self._run(observer))

    def _run(self, observer: InventoryObserver) -> None:
        saved = self._inventory
        while True:
            self._due.clear()
            waiting = [self._waiting.get() for _ in range(self._waiting.qsize())]
            try:
                pause = self._sync(observer, saved)
            except Unavailable as error:
                metrics.SYNCS.add("failed")
                self._status = SourceStatus(self._status.last_success, str(error), str(error))
                for future in waiting:
                    future.set_exception(error)
                pause = _RETRY_SECONDS
            else:
                for future in waiting:
                    future.set_result(self._inventory)
            self._due.wait(pause)
            time.sleep(_BURST_SECONDS)

    def _sync(self, observer: InventoryObserver, saved: Inventory) -> float | None:
        observer.on_sync_start()
        try:
            self.local.catch_up(_SWITCH_SECONDS)
        except Unavailable:
            # A port can still be disabled, deleted or given to another instance meanwhile.
            if self.southbound.rows and self._build(saved) != observer.inventory():
                observer.on_update(self._inventory)
            raise
        try:
            self.southbound.catch_up(_SOUTHBOUND_SECONDS)
        except Unavailable:
            if self.southbound.rows is None and not saved.ports:
                raise
        pause = observer.on_change(self._build(saved))
        self._status = SourceStatus(now := time.monotonic(), "", None)
        metrics.SYNCS.add("done")
        metrics.LAST_SYNC.set(now)
        return pause

    def _build(self, saved: Inventory) -> Inventory:
        state, rows = self.switch or SwitchState(), self.southbound.rows
        if rows is None:
            bindings = inventory.saved_bindings(saved)
        else:
            bindings = southbound.parse(rows, inventory.local_port_ids(state))
        self._inventory = inventory.build(state, bindings)
        return self._inventory

    def refresh(self) -> Future[Inventory]:
        future: Future[Inventory] = futures.uncancellable()
        self._waiting.put(future)
        self._due.set()
        return future

    def find_ports(self, query: PortQuery, deadline: float) -> Future[FoundPorts]:
        def find() -> FoundPorts:
            local = [*self._inventory.ports.values()]
            return FoundPorts(port_finder.find(self._central, query, local, deadline), "")

        return self._searches.submit(find)

    def refresh_for_guest(self) -> None:
        """No change can be lost, so a guest's request needs no sync."""

    def check_port(self, port_id: str) -> bool:
        return False

    def sync_pending(self) -> bool:
        return False

    def on_heartbeat(self, reply: str) -> None:
        """The connections recover by themselves."""

    def status(self) -> SourceStatus:
        return self._status

    def close(self) -> None:
        """The connections end with the process, and nothing outlives them."""
