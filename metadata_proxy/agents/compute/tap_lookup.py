"""Find the instance behind a metadata request by the tap that its connection came through."""

import functools
import queue
import time
from collections.abc import Callable
from concurrent.futures import Future

from metadata_proxy.agents.compute.guest_table import GuestTable
from metadata_proxy.agents.compute.tap_pinner import TapDevices
from metadata_proxy.agents.compute.tap_state import PinStatus
from metadata_proxy.agents.compute.taps import Tap
from metadata_proxy.model.identity import Identity, InstanceNotFound, MetadataClient, check_ids
from metadata_proxy.runtime import futures
from metadata_proxy.runtime.upstream_health import Unavailable

_POLL_SECONDS = 0.02


@functools.lru_cache(1024)  # A boot is some thirty requests with the same result.
def _identity(instance_id: str, project_id: str, port_id: str, network_id: str) -> Identity:
    check_ids(port_id, instance_id, project_id)
    return Identity(instance_id, project_id, port_id, network_id, "tap")


class TapLookup:
    """Implements InstanceLookup from the guest table. `request_sync` asks `peer` for a sync."""

    def __init__(
        self,
        guest_table: GuestTable,
        devices: TapDevices,
        request_sync: Callable[[], None],
        peer: str = "neutron",
    ) -> None:
        self._peer = peer
        self._guest_table, self._devices, self._request_sync = guest_table, devices, request_sync
        self._waiting: queue.SimpleQueue[tuple[Future[Identity], str, float]] = queue.SimpleQueue()

    def identify_now(self, client: MetadataClient, only_reads: bool) -> Identity | None:
        return self.known(client.ip_or_mac)

    def identify(
        self, client: MetadataClient, request_id: str, deadline: float
    ) -> Future[Identity]:
        future: Future[Identity] = futures.uncancellable()
        self._attempt(future, client.ip_or_mac, deadline)
        return future

    def run(self) -> None:
        """Retry the requests whose tap is not confirmed yet. The HTTP server limits them."""
        while True:
            first = self._waiting.get()
            time.sleep(_POLL_SECONDS)
            for each in [first, *(self._waiting.get() for _ in range(self._waiting.qsize()))]:
                self._attempt(*each)

    def _attempt(self, future: Future[Identity], peer: str, deadline: float) -> None:
        try:
            if identity := self.known(peer):
                future.set_result(identity)
            elif time.monotonic() < deadline:
                self._waiting.put((future, peer, deadline))
            else:
                raise Unavailable(self._peer, "no lookup has confirmed this tap yet")
        except Exception as error:
            future.set_exception(error)

    def known(self, peer: str) -> Identity | None:
        """Return the identity for a private address, or None while its tap awaits confirmation."""
        found = self._guest_table.pin_status_at(peer)
        if not found or not self._is_current(found[0].tap):
            raise Unavailable("agent", "this tap has gone, or has a new guest")
        entry, pin_status = found
        port = entry.handler.guest.port
        if pin_status is PinStatus.CONFIRMED:
            return _identity(port.device_id, port.project_id, port.id, port.network_id)
        if pin_status is PinStatus.MOVED:
            raise InstanceNotFound(f"port {port.id}: {pin_status.value}")
        # The port may have changed since the last sync, and its notification may have been lost.
        state = self._guest_table.states.get(entry.tap.device)
        awaits_pin = state and state.looked_up and not state.contradicts(state.proposed)
        if pin_status is not PinStatus.PENDING or not awaits_pin:
            self._request_sync()
        if pin_status is PinStatus.NO_INSTANCE:
            raise InstanceNotFound(f"port {port.id}: {pin_status.value}")
        if pin_status in (PinStatus.DISPUTED, PinStatus.DUPLICATED):
            source = self._peer if port.interface_instances is None else "southbound"
            raise Unavailable(source, f"port {port.id}: {pin_status.value}")
        return None

    def _is_current(self, tap: Tap) -> bool:
        """Check that no new guest has opened the tap. Linux can announce that a second late."""
        try:
            return bool(self._devices.link(tap))
        except OSError as error:
            raise Unavailable("agent", f"cannot read {tap.name}: {error}") from None
