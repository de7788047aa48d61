"""Join Open vSwitch's interfaces with the southbound database's ports. No I/O."""

import collections
from collections.abc import Collection, Mapping
from dataclasses import replace

from metadata_proxy.model.constants import MAC, TAP_NAME
from metadata_proxy.model.inventory import Inventory, UnusableRecord
from metadata_proxy.model.network import Network
from metadata_proxy.model.port import Port, localport_device
from metadata_proxy.sources.ovn.southbound import Bindings
from metadata_proxy.sources.ovn.switch import Interface, SwitchState

# Each such port has its own nftables chain on the localport's device, and Linux allows 1,024.
MAX_PORTS_PER_LOCALPORT = 1000

# The switch's end of a localport's device is named so.
_OWN_INTERFACE = "mp-o"


def local_port_ids(switch: SwitchState) -> frozenset[str]:
    return frozenset(_interfaces(switch))


def _interfaces(switch: SwitchState) -> dict[str, Interface]:
    """Find each port's interface. If a port has several, its tap counts.

    A request that comes through the localport may be from any of them, so the one that is returned
    then names the instances of all.
    """
    found: dict[str, Interface] = {}
    for each in sorted(switch.interfaces, key=_is_tap):
        if each.name.startswith(_OWN_INTERFACE):
            continue
        if (other := found.get(each.port_id)) and not _is_captured(each, switch):
            each = replace(each, instances=each.instances | other.instances)
        found[each.port_id] = each
    return found


def _is_tap(interface: Interface) -> bool:
    return bool(TAP_NAME.fullmatch(interface.name))


def _is_captured(interface: Interface, switch: SwitchState) -> bool:
    """With hardware offload, tc filters take a tap's frames before nftables sees them."""
    return _is_tap(interface) and not switch.has_offload


def _is_hosts_own(port: Port, interface: Interface) -> bool:
    """Whether a service has plugged the port, such as Octavia's health manager or Manila."""
    return not (interface.instances or port.owner.startswith("compute:"))


def build(switch: SwitchState, bindings: Bindings) -> Inventory:
    interfaces, unusable = _interfaces(switch), [*bindings.unusable]
    ports, others = {}, {*bindings.others}
    counts: collections.Counter[str] = collections.Counter()
    for port in sorted(bindings.ports.values(), key=lambda port: port.id):
        interface = None if port.id in bindings.external else interfaces.get(port.id)
        if not interface and port.id not in bindings.external:
            continue
        if interface and _is_hosts_own(port, interface):
            others.add(port.id)
            continue
        try:
            port = _attached(port, interface)
            if not (interface and _is_captured(interface, switch)):
                port = _behind_localport(port, bindings.localports.get(port.id), counts)
        except ValueError as error:
            unusable.append(UnusableRecord("port", port.id, port.network_id, str(error)))
        else:
            ports[port.id] = port
    for port in _sharing_a_mac(ports.values(), bindings):
        reason = "another port without a tap on its network has the same MAC"
        unusable.append(UnusableRecord("port", ports.pop(port.id).id, port.network_id, reason))
    localports = {each.id: each for key in ports if (each := bindings.localports.get(key))}
    return Inventory(
        ports=ports,
        networks={port.network_id: Network(port.network_id, ()) for port in ports.values()},
        gateways=tuple(localports[key] for key in sorted(localports)),
        other_ports=frozenset(others),
        other_taps=_other_taps(switch, ports),
        unusable=tuple(unusable),
    )


def _sharing_a_mac(ports: Collection[Port], bindings: Bindings) -> list[Port]:
    """List the ports that a localport could not tell from another. Neutron itself allows none.

    A MAC from the southbound database outranks one that only an interface states.
    """
    shared = [port for port in ports if port.localport_id]
    certain = [port for port in shared if bindings.ports[port.id].mac]
    among_all, among_certain = (
        collections.Counter((port.localport_id, port.mac) for port in some)
        for some in (shared, certain)
    )
    rivals = ((p, among_certain if bindings.ports[p.id].mac else among_all) for p in shared)
    return [port for port, counts in rivals if counts[port.localport_id, port.mac] > 1]


def _other_taps(switch: SwitchState, ports: Mapping[str, Port]) -> frozenset[str]:
    """The stock agent's veths are named like taps, and are off the switch while we replace them."""
    tapless = {key: port for key, port in ports.items() if port.localport_id}
    names = {
        each.name
        for each in filter(_is_tap, switch.interfaces)
        if each.port_id in tapless or not (each.instances or each.port_id in ports)
    }
    return frozenset(names | {f"tap{port.network_id[:10]}0" for port in tapless.values()})


def _attached(port: Port, interface: Interface | None) -> Port:
    if not MAC.fullmatch(mac := port.mac or (interface.mac if interface else "")):
        raise ValueError("OVN has no MAC for it; turn on its port security or its subnet's DHCP")
    return replace(
        port,
        mac=mac,
        localport_id="",
        interface_name=interface.name if interface else "",
        interface_instances=interface.instances if interface else None,
    )


def _behind_localport(port: Port, localport: Port | None, counts: collections.Counter[str]) -> Port:
    if not localport:
        raise ValueError("it has no tap, and its network has no metadata port")
    counts[localport.id] += 1
    if counts[localport.id] > MAX_PORTS_PER_LOCALPORT:
        raise ValueError(f"its network has over {MAX_PORTS_PER_LOCALPORT} ports without a tap here")
    # The source address is all that identifies such a port, and a tenant can list any as a pair.
    device = localport_device(localport.id)
    return replace(port, localport_id=localport.id, interface_name=device, address_pairs=())


def saved_bindings(saved: Inventory) -> Bindings:
    """Stand in for the southbound database, from what an earlier worker read there."""
    by_id = {each.id: each for each in saved.gateways}
    by_network = {each.network_id: each for each in saved.gateways}
    found = {
        key: by_id.get(port.localport_id) or by_network.get(port.network_id)
        for key, port in saved.ports.items()
    }
    return Bindings(
        ports=saved.ports,
        localports={key: localport for key, localport in found.items() if localport},
        external=frozenset(k for k, p in saved.ports.items() if p.interface_instances is None),
        others=saved.other_ports,
    )
