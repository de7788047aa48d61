"""From a guest's connection to its instance, by the tap that the connection came through."""

import time
from collections.abc import Callable

from metadata_proxy.agents.compute.guest_table import GuestTable
from metadata_proxy.agents.compute.tap_pinner import TapDevices
from metadata_proxy.agents.compute.tap_state import PinStatus
from metadata_proxy.agents.compute.taps import Tap
from metadata_proxy.model.identity import Identity, InstanceNotFound, MetadataClient, check_ids
from metadata_proxy.runtime.upstream_health import Unavailable

_POLL_SECONDS = 0.02


class TapLookup:
    """`want_lookup` asks for a sync on a guest's behalf."""

    def __init__(
        self, guest_table: GuestTable, devices: TapDevices, want_lookup: Callable[[], None]
    ) -> None:
        self._guest_table, self._devices, self._want_lookup = guest_table, devices, want_lookup

    def identify(
        self, metadata_client: MetadataClient, request_id: str, deadline: float
    ) -> Identity:
        while not (found := self.known(metadata_client.ip_or_mac)):
            if time.monotonic() >= deadline:
                raise Unavailable("neutron", "no lookup has confirmed this tap yet")
            time.sleep(_POLL_SECONDS)
        return found

    def known(self, peer: str) -> Identity | None:
        """None while the answer is on its way."""
        if not (found := self._guest_table.pin_status_at(peer)) or not self._is_current(
            found[0].tap
        ):
            raise Unavailable("agent", "this tap has gone, or has a new guest")
        entry, verdict = found
        port = entry.handler.guest.port
        if verdict is PinStatus.CONFIRMED:
            check_ids(port.id, port.device_id, port.project_id)
            return Identity(port.device_id, port.project_id, port.id, port.network_id, "tap")
        if verdict is PinStatus.MOVED:
            raise InstanceNotFound(f"port {port.id}: {verdict.value}")
        # Neutron may know better by now, and its push may have been lost.
        state = self._guest_table.states.get(entry.tap)
        awaits_pin = state and state.looked_up and not state.contradicts(state.proposed)
        if verdict is not PinStatus.PENDING or not awaits_pin:
            self._want_lookup()
        if verdict is PinStatus.NO_INSTANCE:
            raise InstanceNotFound(f"port {port.id}: {verdict.value}")
        if verdict is PinStatus.DISPUTED:
            raise Unavailable("neutron", f"port {port.id}: {verdict.value}")
        return None

    def _is_current(self, tap: Tap) -> bool:
        """Linux can take a second to announce a new carrier, so the device itself is asked."""
        try:
            return tap.carrier_up_count is None or bool(self._devices.link(tap))
        except OSError as error:
            raise Unavailable("agent", f"cannot read {tap.name}: {error}") from None
