"""The compute agent's steps of `explain`: from the guest's binding, over its tap, to Nova."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence

from metadata_proxy.agents.compute import taps
from metadata_proxy.agents.compute.tap_server import TapServer
from metadata_proxy.agents.compute.tap_state import PinStatus, verdict
from metadata_proxy.agents.explaining import nova_step, search, steps
from metadata_proxy.model.diagnosis import Step
from metadata_proxy.model.guest_status import GuestStatus
from metadata_proxy.model.inventory import Inventory
from metadata_proxy.model.network import Network
from metadata_proxy.model.port import Port
from metadata_proxy.model.port_reference import guest_macs
from metadata_proxy.model.port_source import PortFinder, PortQuery
from metadata_proxy.monitoring import activity
from metadata_proxy.privileged import links, pins

# A prefix is traced through at most this many taps that match no port.
_MAX_TRACED_TAPS = 3

DescribeOffer = Callable[[str], dict[str, object] | None]

_PIN_FIXES = {
    PinStatus.PENDING: "check with `metadata-proxy-ctl status` that the agent reaches its peers",
    PinStatus.DUPLICATED: "have Calico's Neutron driver resync, which deletes stale endpoints",
    PinStatus.DISPUTED: "compare the port's device_id with `ovs-vsctl list Interface TAP`",
    PinStatus.MOVED: "restore the port's device_id, or hard-reboot the instance that now has it",
    PinStatus.NO_INSTANCE: "attach the port to its instance again",
}


class ComputeExplainer:
    """Implements Explainer for host mode. Calico mode replaces the steps that differ."""

    def __init__(
        self,
        server: TapServer,
        offer: DescribeOffer,
        finder: PortFinder,
        host: str,
    ) -> None:
        self._server, self._table, self._offer = server, server.table, offer
        self._finder, self._host, self._started_at = finder, host, time.time()
        self._migrated: set[str] = set()

    def note_sync(self) -> None:
        """Remember the guests that migrate here: they booted, and so asked, on another host."""
        ports = self._table.inventory.ports
        arriving = {port.id for port in ports.values() if port.host not in ("", self._host)}
        self._migrated = (self._migrated & ports.keys()) | arriving

    def local_port_ids(self, prefix: str) -> set[str]:
        found = {key for key in self._table.inventory.ports if key.startswith(prefix)}
        unmatched = [t for t in self._table.unmatched if t.name.startswith(f"tap{prefix[:11]}")]
        for tap in unmatched[:_MAX_TRACED_TAPS] if prefix else ():
            found |= {key for key in self._ports_behind(tap) if key.startswith(prefix)}
        return found

    def synced_ports(self) -> list[Port]:
        return [*self._table.inventory.ports.values()]

    def _ports_behind(self, tap: taps.Tap) -> list[str]:
        """Trace a tap whose port is not bound here, by Open vSwitch's iface-id or by its MAC."""
        ids, macs = list[str](), tuple[str, ...]()
        with contextlib.suppress(OSError):
            macs = guest_macs(links.mac(tap.index))
            if on_switch := pins.switch_port(tap.name):
                ids = [on_switch[1]]
        if not any(ids):
            queries = (PortQuery(mac=mac, any_network=True) for mac in macs)
            ids = [port.id for port in search.ports_for(self._finder, queries)]
        return [key for key in ids if taps.name_for(key) == tap.name]

    def steps(self, port: Port, earlier: Sequence[Step]) -> Iterator[Step]:
        inventory, states = self._table.snapshot()
        yield self._binding(port, inventory)
        known, network = inventory.ports.get(port.id), inventory.networks.get(port.network_id)
        if not (known and network):
            yield self._not_listed(port, inventory)
            return
        if not network.up:
            yield steps.network_disabled(network)
        yield Step("network", "ok", f"served on {self._host}")
        yield self._subnets(port, network)
        name = known.interface_name or taps.name_for(port.id)
        if not (tap := next((each for each in states if each.name == name), None)):
            fix = "start the instance; SR-IOV and vhost-user ports have no tap and are not served"
            yield Step("device", "broken", f"this host has no device {name}", fix)
            return
        yield from self._data_path(tap, verdict(states[tap], known))
        yield steps.offer(self._offer(port.id))
        self._server.update_activity()
        record = activity.TABLE.read()
        dropped = record.fill(GuestStatus.of(port, "served")).dhcp.dropped
        # An earlier worker may have seen the guest migrate here.
        gap = steps.record_gap(port, max(record.since, self._started_at))
        if port.id in self._migrated:
            gap = "the guest has migrated here"
        versions, now = steps.lease_versions(port, network), time.time()
        yield steps.dhcp(
            [
                steps.last_exchange(each, record.lease_attempts(port, each), dropped, gap, now)
                for each in versions
            ]
        )
        if nova := self._server.nova:
            yield steps.last_metadata(record, port, gap, now, must_ask=not versions)
            yield nova_step.ask(nova, port)
        else:
            yield self._metadata_elsewhere()

    def _subnets(self, port: Port, network: Network) -> Step:
        return steps.subnets(port, network)

    def _data_path(self, tap: taps.Tap, pin: PinStatus) -> Iterator[Step]:
        yield device_step(self._server, tap, pin)
        yield self._vlan(tap.name)

    def _metadata_elsewhere(self) -> Step:
        return Step("proxy", "unknown", "metadata goes to a router or a DHCP namespace")

    def _not_listed(self, port: Port, inventory: Inventory) -> Step:
        return _not_listed(port, inventory)

    def _binding(self, port: Port, inventory: Inventory) -> Step:
        if port.host == self._host:
            return steps.binding(port)
        # A sync also lists the ports that have an inactive binding here.
        if (known := inventory.ports.get(port.id)) and known.host == port.host != "":
            return Step("binding", "ok", f"bound to {port.host}, and migrating to {self._host}")
        detail = f"the port is bound to {port.host or 'no host'}, not to {self._host}"
        if taps.name_for(port.id) in {tap.name for tap in self._table.taps}:
            fix = (
                "if the instance runs here, make the agent's `host` equal Nova's, or run "
                f"`openstack port set --host {self._host} {port.id}`; otherwise delete the tap"
            )
            return Step("binding", "broken", f"{detail}, although its tap is here", fix)
        fix = f"run this command on {port.host}" if port.host else "attach the port to an instance"
        return Step("binding", "broken", detail, fix)

    def _vlan(self, name: str) -> Step:
        try:
            on_switch = pins.switch_port(name)
        except OSError as error:
            return Step("vlan", "unknown", f"cannot ask Open vSwitch: {error}")
        if not on_switch:
            return Step("vlan", "skipped", f"{name} is not on Open vSwitch")
        return steps.vlan(name, on_switch[0], self._host)


def device_step(server: TapServer, tap: taps.Tap, pin: PinStatus) -> Step:
    entry = server.table.entries.get(tap)
    if not entry:
        why = server.table.unserved.get(tap, "its port has just changed, or two ports share it")
        return Step("device", "broken", f"{tap.name} is not served: {why}", steps.RESYNC)
    key = entry.redirect.redirect_id
    if (server.rules.applied or {}).get(key) != entry.redirect:
        why = server.rules.refused.get(key) or server.rules.error or "they are being installed"
        fix = "run `metadata-proxy-ctl status`; the agent retries by itself"
        return Step("device", "broken", f"{tap.name} has no nftables rules: {why}", fix)
    if pin is not PinStatus.CONFIRMED:
        detail = f"the port of {tap.name} is not confirmed: {pin.value}"
        return Step("device", "broken", detail, _PIN_FIXES[pin])
    return Step("device", "ok", f"{tap.name} is redirected to the agent")


def _not_listed(port: Port, inventory: Inventory) -> Step:
    if port.id in inventory.other_ports:
        detail = f"host mode serves only instances' ports, and this one's owner is {port.owner!r}"
        return Step("network", "broken", detail, "attach the port to an instance through Nova")
    if record := next((r for r in inventory.unusable if r.id in (port.id, port.network_id)), None):
        return Step("network", "broken", str(record), f"correct that {record.kind} in Neutron")
    return Step("network", "broken", "the agent's last sync did not list the port", steps.RESYNC)
