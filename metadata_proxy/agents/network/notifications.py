"""Receive Neutron's RPC notifications (casts) to a DHCP agent, and update the desired state."""

import logging
import threading
import time
from collections.abc import Callable

import oslo_messaging

from metadata_proxy.agents.network.desired_state import DesiredState
from metadata_proxy.model.ids import checked_id
from metadata_proxy.runtime.upstream_health import Unavailable
from metadata_proxy.sources.neutron.client import Rejected, RpcClient, RpcMethod, parsing
from metadata_proxy.sources.neutron.listener import RpcListener
from metadata_proxy.sources.neutron.parsing import Raw, parse_port

LOG = logging.getLogger(__name__)

TOPIC = "dhcp_agent"

_PING = "metadata_proxy_ping"


class NotificationEndpoint:
    """The RPC endpoint. Anyone on the broker can call each of its public methods."""

    target = oslo_messaging.Target(version="1.0")

    def __init__(
        self, state: DesiredState, want_sync: Callable[[], None], received: Callable[[], None]
    ) -> None:
        self._state, self._want_sync, self._received = state, want_sync, received

    def _apply(self, change: Callable[[], None]) -> None:
        self._received()
        try:
            with parsing("a cast"):
                change()
        except Rejected as error:
            LOG.warning("%s; syncing instead", error.reason)
            self._want_sync()

    def network_create_end(self, context: object, payload: Raw) -> None:
        self._apply(lambda: self._state.network_scheduled(checked_id(payload["network"]["id"])))

    def network_update_end(self, context: object, payload: Raw) -> None:
        self._apply(lambda: self._state.network_changed(checked_id(payload["network"]["id"])))

    def network_delete_end(self, context: object, payload: Raw) -> None:
        self._apply(lambda: self._state.network_left(checked_id(payload["network_id"])))

    def subnet_update_end(self, context: object, payload: Raw) -> None:
        self._apply(
            lambda: self._state.network_changed(checked_id(payload["subnet"]["network_id"]))
        )

    subnet_create_end = subnet_update_end

    def subnet_delete_end(self, context: object, payload: Raw) -> None:
        def change() -> None:
            if payload["network_id"] in self._state.networks():
                self._state.network_changed(payload["network_id"])

        self._apply(change)

    def port_update_end(self, context: object, payload: Raw) -> None:
        self._apply(lambda: self._state.port_changed(parse_port(payload["port"]), cast=True))

    port_create_end = port_update_end

    def port_delete_end(self, context: object, payload: Raw) -> None:
        self._apply(lambda: self._state.port_deleted(payload["network_id"], payload["port_id"]))

    def agent_updated(self, context: object, payload: Raw) -> None:
        self._apply(self._want_sync)

    def metadata_proxy_ping(self, context: object) -> None:
        self._received()


class NotificationListener:
    """Runs the RPC server, and checks that it still receives by casting pings to itself."""

    def __init__(
        self,
        client: RpcClient,
        host: str,
        state: DesiredState,
        want_sync: Callable[[], None],
        period: float,
    ) -> None:
        self._client, self._want_sync, self._period = client, want_sync, period
        self._ping = RpcMethod(_PING, TOPIC, server=host, cast=True)
        self._received = threading.Event()
        self._silent_since: float | None = None
        self.listener = RpcListener(
            client, TOPIC, host, NotificationEndpoint(state, want_sync, self._received.set)
        )

    def run(self) -> None:
        self.listener.start()
        self._silent_since = None
        while True:
            if self.listener.wait_for_reconnect(self._period):
                LOG.info("Reconnected to the broker; syncing")
                self._silent_since = None
                self._want_sync()
            if self._received.is_set():
                self._received.clear()
                self._silent_since = None
            try:
                self._client.call(self._ping, {}, self._period)
                self._silent_since = self._silent_since or time.monotonic()
            except Unavailable:
                self._silent_since = None  # A broker outage is not the listener's fault.

    def broker_works(self) -> None:
        """Note a successful heartbeat. A listener that has still not started is then stuck."""
        if not self.listener.listening.is_set():
            self._silent_since = self._silent_since or time.monotonic()

    def silent_seconds(self) -> float:
        """Return how long the broker has accepted our pings without any cast arriving."""
        since = self._silent_since
        return time.monotonic() - since if since and not self._received.is_set() else 0
