"""Work out the OVSDB operations that attach the localports' devices to the switch. No I/O.

ovn-controller binds a localport to one interface only, and moves it as soon as another names it. So
our interface goes into the Port that has the stock agent's name for the network, in place of that
agent's interface. A stock agent that starts meanwhile finds its Port and adds no interface, so it
cannot take guests' open connections away. It gets its interface when we let go of the Port.
"""

from collections.abc import Iterator, Mapping

from metadata_proxy.model.port import localport_device
from metadata_proxy.privileged.localports import switch_end
from metadata_proxy.sources.ovn import schema
from metadata_proxy.sources.ovn.schema import Operation
from metadata_proxy.sources.ovn.switch import OWN_PORT, SwitchState


def stock_device(network_id: str) -> str:
    """The name of the stock agent's veth for a network, and of its Port and Interface."""
    return f"tap{network_id[:10]}0"


def operations(
    switch: SwitchState, wanted: Mapping[str, str], stock_devices: Mapping[str, str]
) -> list[Operation]:
    """`wanted` has the network of each localport that we need, by the localport's id.

    `stock_devices` has the localport of each stock agent's veth that exists, by the veth's name.
    """
    ports, found = _port_names(switch, wanted), list[Operation]()
    interfaces = {each.name for each in switch.interfaces}
    for name, uuid in switch.own_ports.items():
        if name in ports:
            continue
        if name in stock_devices:
            found += _fill_port(name, name, stock_devices[name], {})
        else:
            found.append(_mutate_ports([], "delete", ["uuid", uuid]))
    for name, localport_id in ports.items():
        device = switch_end(localport_device(localport_id))
        if name not in switch.own_ports and name not in interfaces:
            found += _add_port(switch.bridge, name, device, localport_id)
        elif name not in switch.own_ports or device not in interfaces:
            found += _fill_port(name, device, localport_id, OWN_PORT)
    return found


def _port_names(switch: SwitchState, wanted: Mapping[str, str]) -> dict[str, str]:
    """Name each localport's Port. A name has only part of an id, so another may have it already."""
    guests = {each.name for each in switch.interfaces if each.instances or each.mac}
    ports: dict[str, str] = {}
    for localport_id, network_id in sorted(wanted.items()):
        if (name := stock_device(network_id)) in guests or name in ports:
            name = switch_end(localport_device(localport_id))
        ports[name] = localport_id
    return ports


def _label(table: str, name: str) -> str:
    """A name for a new row within its transaction. RFC 7047 allows no hyphen there."""
    return f"{table}_{name.replace('-', '_')}"


def _add_interface(device: str, localport_id: str) -> Operation:
    row = {"name": device, "external_ids": schema.ovsdb_map({"iface-id": localport_id})}
    return {"op": "insert", "table": "Interface", "row": row, "uuid-name": _label("i", device)}


def _port_row(device: str, marks: Mapping[str, str]) -> dict[str, object]:
    interface = ["named-uuid", _label("i", device)]
    return {"interfaces": interface, "external_ids": schema.ovsdb_map(marks)}


def _fill_port(
    name: str, device: str, localport_id: str, marks: Mapping[str, str]
) -> Iterator[Operation]:
    """Replace a Port's interface. The database deletes the old one, since nothing refers to it."""
    yield _add_interface(device, localport_id)
    where = [["name", "==", name]]
    yield {"op": "update", "table": "Port", "where": where, "row": _port_row(device, marks)}


def _add_port(bridge: str, name: str, device: str, localport_id: str) -> Iterator[Operation]:
    yield _add_interface(device, localport_id)
    row = {"name": name, **_port_row(device, OWN_PORT)}
    yield {"op": "insert", "table": "Port", "row": row, "uuid-name": _label("p", name)}
    yield _mutate_ports([["name", "==", bridge]], "insert", ["named-uuid", _label("p", name)])


def _mutate_ports(where: list[schema.Clause], verb: str, port: list[str]) -> Operation:
    return {"op": "mutate", "table": "Bridge", "where": where, "mutations": [["ports", verb, port]]}
