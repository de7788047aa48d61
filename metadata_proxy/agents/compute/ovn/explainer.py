"""The OVN service's steps of `explain`: from the guest's interface to Nova."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

from metadata_proxy.agents.compute import tap_state
from metadata_proxy.agents.compute.explainer import device_step
from metadata_proxy.agents.compute.tap_server import TapServer
from metadata_proxy.agents.compute.tap_state import PinStatus
from metadata_proxy.agents.explaining import nova_step, steps
from metadata_proxy.model.diagnosis import Step
from metadata_proxy.model.inventory import Inventory
from metadata_proxy.model.port import Port
from metadata_proxy.monitoring import activity
from metadata_proxy.privileged.localports import switch_end
from metadata_proxy.sources.ovn import inventory as ovn_inventory
from metadata_proxy.sources.ovn.source import OvnSource
from metadata_proxy.sources.ovn.switch import SwitchState

_STATUS = "run `metadata-proxy-ctl status`; the agent retries by itself"


class OvnExplainer:
    """Implements Explainer."""

    def __init__(self, server: TapServer, source: OvnSource) -> None:
        self._server, self._source = server, source

    def _switch(self) -> SwitchState:
        return self._source.switch or SwitchState()

    def local_port_ids(self, prefix: str) -> set[str]:
        attached = ovn_inventory.local_port_ids(self._switch())
        known = attached.union(self._server.table.inventory.ports)
        return {key for key in known if key.startswith(prefix)}

    def synced_ports(self) -> list[Port]:
        return [*self._server.table.inventory.ports.values()]

    def steps(self, port: Port, earlier: Sequence[Step]) -> Iterator[Step]:
        server = self._server
        inventory, states = server.table.snapshot()
        if not (known := inventory.ports.get(port.id)):
            yield _not_here(port, inventory, is_attached=port.id in self.local_port_ids(port.id))
            return
        yield _binding(known)
        yield _instance(known)
        yield _localport(known, inventory)
        matched = tap_state.match(states, inventory)
        if not (tap := next((key for key, each in matched.items() if each.id == port.id), None)):
            fix = _STATUS if known.localport_id else "start the instance"
            yield Step("device", "broken", f"this host has no device {known.interface_name}", fix)
            return
        attached = {each.name for each in self._switch().interfaces}
        if known.localport_id and switch_end(tap.name) not in attached:
            detail = f"the localport's device {switch_end(tap.name)} is not on Open vSwitch"
            yield Step("device", "broken", detail, _STATUS)
        pin = tap_state.verdict(states[tap.device], known)
        step = device_step(server, tap, pin)
        # Host mode's advice for these cases is about Neutron and `resync`.
        is_waiting = step.fix == steps.RESYNC or pin is PinStatus.PENDING
        yield replace(step, fix=_STATUS) if is_waiting else step
        server.update_activity()
        gap = "the guest may have asked before this agent started, or on another host"
        yield steps.last_metadata(activity.TABLE.read(), known, gap, time.time(), must_ask=True)
        if server.nova:
            yield nova_step.ask(server.nova, known)


def _not_here(port: Port, inventory: Inventory, *, is_attached: bool) -> Step:
    if record := next((each for each in inventory.unusable if each.id == port.id), None):
        return Step("binding", "broken", str(record), "correct the port or its network in Neutron")
    if port.owner == "trunk:subport":
        fix = "have the guest ask through the trunk's parent port"
        return Step("binding", "broken", "a trunk's subports get no metadata", fix)
    if port.id in inventory.other_ports:
        detail = "the port belongs to no guest: its interface in Open vSwitch names no instance"
        return Step("binding", "broken", detail, "attach the port to an instance through Nova")
    if is_attached:
        return Step("binding", "broken", "the agent has not read the port's binding yet", _STATUS)
    fix = (
        f"run this command on {port.host or 'the host of its instance'}; for an SR-IOV or bare "
        "metal port, run it on the gateway node that `ovn-sbctl show` lists for the port"
    )
    return Step("binding", "broken", "this host's Open vSwitch has no interface for the port", fix)


def _binding(port: Port) -> Step:
    if port.interface_instances is None:
        return Step("binding", "ok", "an external port, which OVN has bound to this chassis")
    return Step("binding", "ok", "attached to this host's Open vSwitch")


def _instance(port: Port) -> Step:
    if (named := port.interface_instances) is None:
        return Step("instance", "skipped", "an external port has no interface to compare with")
    if not named:
        detail = "the port's interface in Open vSwitch has neither vm-uuid nor vm-id"
        return Step("instance", "broken", detail, "hard-reboot the instance, to plug it again")
    if port.is_disputed():
        detail = (
            f"the port's interface names the instance {', '.join(sorted(named))}, but the "
            f"southbound database names {port.device_id or 'none'}"
        )
        fix = "check that ovn-northd runs, and compare the port's device_id in Neutron with these"
        return Step("instance", "broken", detail, fix)
    return Step("instance", "ok", "the interface and the southbound database agree")


def _localport(port: Port, inventory: Inventory) -> Step:
    on_network = (each for each in inventory.gateways if each.network_id == port.network_id)
    if addresses := [ip.address for each in on_network for ip in each.fixed_ips]:
        return Step("localport", "ok", f"the network's metadata port has {', '.join(addresses)}")
    detail = "the network's metadata port has no address, so OVN's lease has no route to metadata"
    fix = "turn on the subnet's DHCP, and check `ovn_metadata_enabled` on the Neutron server"
    return Step("localport", "unknown", detail, fix)
