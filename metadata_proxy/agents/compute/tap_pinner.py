"""Store each tap's pin, a hash of its port, instance and project, in the tap's interface alias.

Also read the tap's instance id from Open vSwitch's `external_ids`, to cross-check the pin.
"""

import logging
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from metadata_proxy.agents.compute.guest_table import GuestTable
from metadata_proxy.agents.compute.taps import Tap
from metadata_proxy.privileged import links, pins
from metadata_proxy.privileged.links import Link
from metadata_proxy.runtime import backoff

LOG = logging.getLogger(__name__)

# The agent gets no event when Open vSwitch's database changes, so it polls.
_REREAD_SECONDS = 10
_FIRST_RETRY = 0.5


@dataclass(frozen=True)
class TapDevices:
    """Access to the host's devices and to Open vSwitch. Each call may raise OSError."""

    read: Callable[[int], Link | None] = links.read
    pin: Callable[[Sequence[tuple[str, int, int | None, str]]], None] = pins.pin_taps
    switch_instances: Callable[[], Mapping[str, Sequence[str]] | None] = pins.switch_instances

    def link(self, tap: Tap) -> Link | None:
        """Return the tap's device, or None if it was deleted or reopened for another guest."""
        link = self.read(tap.index)
        same = link and (link.name, link.carrier_up_count) == (tap.name, tap.carrier_up_count)
        return link if same else None

    def pins(self, taps: Collection[Tap]) -> dict[Tap, str]:
        """Return the pin, or an empty string, of each of these taps that still exists."""
        return {tap: pins.pin_of(link) for tap in taps if (link := self.link(tap))}


class TapPinner:
    """The thread that pins taps. `error` says why its last round failed."""

    def __init__(self, guest_table: GuestTable, devices: TapDevices) -> None:
        self._guest_table, self._devices = guest_table, devices
        self.changed = threading.Event()
        self.error = ""

    def run(self) -> None:
        failures, debounce_seconds = 0, 0.0
        while True:
            began = time.monotonic()
            pause = backoff.back_off(failures or backoff.AT_CEILING, _FIRST_RETRY, _REREAD_SECONDS)
            self.changed.wait(pause)
            debounce_seconds = backoff.debounce(debounce_seconds, time.monotonic() - began)
            self.changed.clear()
            self.update()
            failures = failures + 1 if self.error else 0
            if failures == 1:
                LOG.error("New guests get no metadata: %s", self.error)
            time.sleep(debounce_seconds)

    def update(self) -> None:
        try:
            self._update()
            self.error = ""
        except OSError as error:
            self.error = f"cannot pin taps to their instances: {error}"

    def _update(self) -> None:
        # Write only pins that were proposed before this round asks Open vSwitch.
        if not (before := self._guest_table.states):
            return
        found, ovs_instances, failure = self._devices.pins(before), {}, None
        try:
            if (named := self._devices.switch_instances()) is not None:
                ovs_instances = {t: frozenset(map(str.lower, named.get(t.name, ()))) for t in found}
        except OSError as error:
            failure = error
        self._guest_table.devices_read(found, ovs_instances)
        missing = {
            tap: state
            for tap, state in self._guest_table.states.items()
            if found.get(tap) == "" and state.pin and state.pin == before[tap].pin
            if not state.contradicts(state.proposed)
        }
        due = {tap: s.pin for tap, s in missing.items() if not (failure and s.proposed)}
        if due:
            self._devices.pin([(t.name, t.index, t.carrier_up_count, due[t]) for t in due])
            self._guest_table.devices_read(self._devices.pins(due), {})
        if failure and len(due) < len(missing):
            raise failure
