"""What is read from this host's Open vSwitch database, and its parser. No I/O."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from metadata_proxy.model.ids import is_id
from metadata_proxy.sources.ovn import schema
from metadata_proxy.sources.ovn.schema import (
    INTEGER,
    STRING,
    STRING_MAP,
    Clause,
    Database,
    Row,
    Rows,
)

DATABASE = Database(
    "Open_vSwitch",
    {
        "Open_vSwitch": {"external_ids": STRING_MAP, "other_config": STRING_MAP},
        "Bridge": {"name": STRING, "datapath_type": STRING},
        "Port": {"name": STRING},
        "Interface": {
            "name": STRING,
            "external_ids": STRING_MAP,
            "ofport": schema.optional(INTEGER),
        },
    },
)

# This pair marks the ports that the agent has added to the integration bridge.
OWN_PORT = {"metadata-proxy": "localport"}

# os-vif writes the first of these keys, and libvirt the second.
_INSTANCE_KEYS = ("vm-uuid", "vm-id")


@dataclass(frozen=True)
class Interface:
    """`port_id` is its `iface-id`. `instances` are those that its creator has named on it.

    It `is_open` once ovs-vswitchd has opened its device and given it an OpenFlow port.
    """

    name: str
    port_id: str
    mac: str = ""
    instances: frozenset[str] = frozenset()
    is_open: bool = True


@dataclass(frozen=True)
class SwitchState:
    """`datapath` is that of the integration bridge, and None if there is no such bridge.

    `own_ports` has the UUID of each Port row that is marked as ours, by name.
    """

    chassis: str = ""
    bridge: str = "br-int"
    datapath: str | None = None
    has_offload: bool = False
    interfaces: Sequence[Interface] = ()
    own_ports: Mapping[str, str] = field(default_factory=dict)


def conditions(_: Rows) -> dict[str, list[Clause]]:
    """Leave out the tunnels, of which there is one for every other host."""
    return {
        "Port": [["external_ids", "includes", schema.ovsdb_map(OWN_PORT)]],
        "Interface": [["external_ids", "!=", schema.ovsdb_map({})]],
    }


def parse(rows: Rows) -> SwitchState:
    root: Row = next(iter(rows["Open_vSwitch"]), {"external_ids": {}, "other_config": {}})
    bridge = root["external_ids"].get("ovn-bridge") or SwitchState.bridge
    datapaths = {row["name"]: row["datapath_type"] or "system" for row in rows["Bridge"]}
    interfaces = sorted(map(_interface, rows["Interface"]), key=lambda each: each.name)
    return SwitchState(
        chassis=root["external_ids"].get("system-id", ""),
        bridge=bridge,
        datapath=datapaths.get(bridge),
        has_offload=root["other_config"].get("hw-offload", "").lower() == "true",
        interfaces=[each for each in interfaces if is_id(each.port_id)],
        own_ports={row["name"]: str(row["_uuid"]) for row in rows["Port"]},
    )


def _interface(row: Row) -> Interface:
    ids = row["external_ids"]
    return Interface(
        name=row["name"],
        port_id=ids.get("iface-id", ""),
        mac=ids.get("attached-mac", "").lower(),
        instances=frozenset(ids[key].lower() for key in _INSTANCE_KEYS if ids.get(key)),
        is_open=any(number > 0 for number in row["ofport"]),
    )
