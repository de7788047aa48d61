"""Calico mode's steps of `explain`: from the guest's endpoint, over its routed tap, to DHCP."""

from collections.abc import Iterator

from metadata_proxy.agents.compute import taps
from metadata_proxy.agents.compute.calico import gateways
from metadata_proxy.agents.compute.calico.services import RoutedGuest
from metadata_proxy.agents.compute.explainer import ComputeExplainer, device_step
from metadata_proxy.agents.compute.guest_entry import GuestEntry
from metadata_proxy.agents.compute.tap_state import PinStatus
from metadata_proxy.agents.explaining import steps
from metadata_proxy.model.diagnosis import Step
from metadata_proxy.model.inventory import Inventory
from metadata_proxy.model.network import Network
from metadata_proxy.model.port import Port

_RESYNC_CALICO = "have Calico's Neutron driver resync, which writes each key again"


class CalicoExplainer(ComputeExplainer):
    def _ports_behind(self, tap: taps.Tap) -> list[str]:
        return []  # Only an endpoint tells whose a routed tap is.

    def _binding(self, port: Port, inventory: Inventory) -> Step:
        if port.host == self._host or port.id in inventory.ports:
            return Step("endpoint", "ok", f"etcd has an endpoint for it on {self._host}")
        detail = f"the port's endpoint is on {port.host}, not on {self._host}"
        if taps.name_for(port.id) not in {tap.name for tap in self._table.taps}:
            return Step("endpoint", "broken", detail, f"run this command on {port.host}")
        fix = f"unless the instance is migrating here, set the agent's `host` to {port.host}"
        return Step("endpoint", "broken", f"{detail}, although its tap is here", fix)

    def _not_listed(self, port: Port, inventory: Inventory) -> Step:
        if record := next((each for each in inventory.unusable if each.id == port.id), None):
            return Step("network", "broken", str(record), _RESYNC_CALICO)
        return super()._not_listed(port, inventory)

    def _subnets(self, port: Port, network: Network) -> Step:
        in_v4 = [ip for ip in port.fixed_ips if ":" not in ip.address]
        needed = in_v4 or port.fixed_ips
        if not needed or any(ip.subnet_id for ip in needed):
            return steps.subnets(port, network)
        fix = f"turn DHCP on for its subnet; if it is on, {_RESYNC_CALICO}"
        return Step("subnet", "broken", f"etcd has no usable subnet for {needed[0].address}", fix)

    def _data_path(self, tap: taps.Tap, pin: PinStatus) -> Iterator[Step]:
        # Only metadata waits for a stale endpoint to go.
        is_harmless = pin is PinStatus.DUPLICATED and not self._server.nova
        yield device_step(self._server, tap, PinStatus.CONFIRMED if is_harmless else pin)
        if is_harmless:
            detail = "the lease is from the newest of several instances' endpoints"
            yield Step("instance", "unknown", detail, _RESYNC_CALICO)
        if entry := self._table.entries.get(tap):
            yield from _routing(entry)

    def _metadata_elsewhere(self) -> Step:
        return Step("metadata", "skipped", "Felix passes the guest's requests to Nova")


def _routing(entry: GuestEntry) -> Iterator[Step]:
    if missing := gateways.without_route(named := entry.redirect.gateways):
        yield Step("gateway", "broken", gateways.problem(missing[0]), gateways.FIX)
    elif named:
        yield Step("gateway", "ok", f"this host has a route to {', '.join(named)}")
    guest, name = entry.handler.guest, entry.tap.name
    if advertisement := entry.handler.advertisement:
        yield Step("router", "ok", f"advertised from {advertisement.source}")
    elif isinstance(guest, RoutedGuest) and guest.advertised:
        detail = f"{name} has no IPv6 link-local address, so the guest is sent no IPv6 router"
        fix = f"check that {name} is up, and that its sysctl disable_ipv6 is 0"
        yield Step("router", "unknown" if guest.has_dhcp(4) else "broken", detail, fix)
