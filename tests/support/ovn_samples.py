"""Rows of OVN's and Open vSwitch's databases, for the unit tests of the OVN service."""

from metadata_proxy.sources.ovn import inventory, southbound
from metadata_proxy.sources.ovn.switch import Interface, SwitchState
from tests.support.host_samples import numbered_id

CHASSIS = {"_uuid": "our-chassis", "name": "node-1"}
NETWORK, LOCALPORT = numbered_id(1000), numbered_id(2)


def binding(number, keys=(), **columns):
    """A Port_Binding row. `keys` change its external_ids, without their `neutron:`."""
    own = f"fa:16:3e:00:{number.to_bytes(2).hex(':')} 10.0.{number // 256}.{number % 256}"
    named = {
        "network_name": f"neutron-{NETWORK}",
        "device_id": f"vm-{number}",
        "device_owner": "compute:nova",
        "project_id": "project",
    } | dict(keys)
    return {
        "logical_port": numbered_id(number),
        "type": "",
        "datapath": "switch",
        "chassis": [],
        "mac": [own],
        "port_security": [own],
        "external_ids": {f"neutron:{key}": value for key, value in named.items()},
    } | columns


def localport(number=2, **columns):
    keys = {"device_id": f"ovnmeta-{NETWORK}", "device_owner": "network:distributed"}
    return binding(number, keys, **{"type": "localport", "port_security": []} | columns)


def external(number, **columns):
    return binding(number, **{"type": "external", "chassis": [CHASSIS["_uuid"]]} | columns)


def interface(number, prefix="tap", instances=None, mac=""):
    named = frozenset([f"vm-{number}"] if instances is None else instances)
    return Interface(prefix + numbered_id(number)[:11], numbered_id(number), mac, named)


def rows(*bindings, flows=()):
    return {"Chassis": [CHASSIS], "Port_Binding": [*bindings], "Logical_Flow": [*flows]}


def build(copy, *interfaces, **fields):
    switch = SwitchState("node-1", interfaces=interfaces, **fields)
    return inventory.build(switch, southbound.parse(copy, inventory.local_port_ids(switch)))
