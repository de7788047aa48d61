"""Work out the OVSDB operations that attach the localports' devices to the switch. No I/O.

ovn-controller binds a localport to one interface only. So another interface that names it, such as
the stock agent's, is parked: its `iface-id` moves to another key, until the agent lets go again.
"""

from collections.abc import Collection, Iterator

from metadata_proxy.model.port import localport_device
from metadata_proxy.privileged.localports import switch_end
from metadata_proxy.sources.ovn import schema
from metadata_proxy.sources.ovn.schema import Operation
from metadata_proxy.sources.ovn.switch import OWN_PORT, PARKED_ID, Interface, SwitchState


def rivals(switch: SwitchState, localport_ids: Collection[str]) -> list[Interface]:
    """List the other programs' interfaces that name one of these localports."""
    others = (each for each in switch.interfaces if each.name not in switch.own_ports)
    return [each for each in others if each.port_id in localport_ids]


def operations(
    switch: SwitchState, wanted: Collection[str], spared: Collection[str] = ()
) -> list[Operation]:
    """`wanted` are localports' ids. Rivals are parked, except those named in `spared`."""
    names = {switch_end(localport_device(key)): key for key in sorted(wanted)}
    found = [
        _mutate_ports([], "delete", ["uuid", uuid])
        for name, uuid in switch.own_ports.items()
        if name not in names
    ]
    for each in switch.interfaces:
        if each.parked_id and each.parked_id not in wanted:
            found.append(_set_keys(each, each.port_id or each.parked_id, None))
    parked = (each for each in rivals(switch, wanted) if each.name not in spared)
    found += [_set_keys(each, None, each.port_id) for each in parked]
    for number, (name, key) in enumerate(names.items()):
        if name not in switch.own_ports:
            found += _add_port(switch.bridge, name, key, number)
    return found


def _set_keys(interface: Interface, port_id: str | None, parked_id: str | None) -> Operation:
    keys = {"iface-id": port_id, PARKED_ID: parked_id}
    return schema.set_keys("Interface", ["name", "==", interface.name], keys)


def _mutate_ports(where: list[schema.Clause], verb: str, port: list[str]) -> Operation:
    return {"op": "mutate", "table": "Bridge", "where": where, "mutations": [["ports", verb, port]]}


def _add_port(bridge: str, name: str, localport_id: str, number: int) -> Iterator[Operation]:
    interface = {"name": name, "external_ids": schema.ovsdb_map({"iface-id": localport_id})}
    yield {"op": "insert", "table": "Interface", "row": interface, "uuid-name": f"i{number}"}
    port = {
        "name": name,
        "interfaces": ["named-uuid", f"i{number}"],
        "external_ids": schema.ovsdb_map(OWN_PORT),
    }
    yield {"op": "insert", "table": "Port", "row": port, "uuid-name": f"p{number}"}
    yield _mutate_ports([["name", "==", bridge]], "insert", ["named-uuid", f"p{number}"])
