"""What is read from OVN's southbound database, and its parser. No I/O."""

import contextlib
import ipaddress
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from metadata_proxy.model.constants import MAC
from metadata_proxy.model.ids import checked_id, is_id
from metadata_proxy.model.inventory import UnusableRecord
from metadata_proxy.model.port import OVN_METADATA_OWNER, AddressPair, FixedIp, Port
from metadata_proxy.sources.ovn import schema
from metadata_proxy.sources.ovn.schema import STRING, STRING_MAP, Clause, Database, Row, Rows

NAME = "OVN_Southbound"
DATABASE = Database(
    NAME,
    {
        "Chassis": {"name": STRING},
        "Port_Binding": {
            "logical_port": STRING,
            "type": STRING,
            "datapath": "uuid",
            "chassis": schema.optional("uuid"),
            "mac": schema.set_of(STRING),
            "port_security": schema.set_of(STRING),
            "external_ids": STRING_MAP,
        },
        "Logical_Flow": {"match": STRING, "actions": STRING},
    },
)

NETWORK_KEY, INSTANCE_KEY, OWNER_KEY = (
    f"neutron:{name}" for name in ("network_name", "device_id", "device_owner")
)


@dataclass(frozen=True)
class Bindings:
    """The ports that matter to this host, by id. A port's `mac` is empty if OVN has none.

    `localports` has each port's metadata localport, under the id of the port. `external` are the
    SR-IOV and bare metal ports that this chassis must serve, and `others` belong to no guest.
    """

    ports: Mapping[str, Port] = field(default_factory=dict)
    localports: Mapping[str, Port] = field(default_factory=dict)
    external: frozenset[str] = frozenset()
    others: frozenset[str] = frozenset()
    unusable: Sequence[UnusableRecord] = ()


def conditions(rows: Rows, chassis: str, port_ids: Collection[str]) -> dict[str, list[Clause]]:
    """Choose the rows for these local ports, given the rows so far.

    The server tests each changed row against each host's clauses, unless all use `==`. So a
    localport is searched for only until it is found, and is then followed by its name.
    """
    localports, found, networks = _localports(rows), set(), set()
    for row in _guests(rows, port_ids):
        if localport := localports.get(row["datapath"]):
            found.add(localport["logical_port"])
        elif network := row["external_ids"].get(NETWORK_KEY):
            networks.add(network)
    searches = ({NETWORK_KEY: name, OWNER_KEY: OVN_METADATA_OWNER} for name in sorted(networks))
    return {
        "Chassis": [["name", "==", chassis]],
        "Port_Binding": [
            *(["logical_port", "==", name] for name in sorted({*port_ids, *found})),
            *(["chassis", "==", ["uuid", str(row["_uuid"])]] for row in rows.get("Chassis", ())),
            *(["external_ids", "includes", schema.ovsdb_map(each)] for each in searches),
        ],
        "Logical_Flow": [["match", "==", output_match(name)] for name in sorted(port_ids)],
    }


def output_match(port_id: str) -> str:
    """The match of the flow by which northd drops a disabled port's frames.

    That flow is the only trace of `admin_state_up` in this database.
    """
    return f'outport == "{port_id}"'


def disabled_matches(rows: Rows) -> set[str]:
    return {row["match"] for row in rows["Logical_Flow"] if "drop" in row["actions"]}


def parse(rows: Rows, port_ids: Collection[str]) -> Bindings:
    ports: dict[str, Port] = {}
    localports, unusable, external = {}, [], set()
    by_datapath, disabled = _localports(rows), disabled_matches(rows)
    guests = _guests(rows, port_ids)
    for row in guests:
        try:
            port = parse_port(row, disabled)
        except ValueError as error:
            unusable.append(UnusableRecord("port", row["logical_port"], "", str(error)))
            continue
        ports[port.id] = port
        if row["type"] == "external":
            external.add(port.id)
        with contextlib.suppress(KeyError, ValueError):
            if (localport := parse_port(by_datapath[row["datapath"]])).mac:
                localports[port.id] = replace(localport, network_id=port.network_id)
    names = {row["logical_port"] for row in rows["Port_Binding"]}
    others = names.intersection(port_ids) - {row["logical_port"] for row in guests}
    return Bindings(ports, localports, frozenset(external), frozenset(others), unusable)


def parse_port(row: Row, disabled: Collection[str] = ()) -> Port:
    """Raises ValueError. `disabled` is the result of `disabled_matches`."""
    ids = row["external_ids"]
    if not is_id(network_id := ids.get(NETWORK_KEY, "").removeprefix("neutron-")):
        raise ValueError(f"its {NETWORK_KEY} names no network")
    mac, *listed = _own_entry(row["mac"])
    listed += [each.partition("/")[0] for each in ids.get("neutron:cidrs", "").split()]
    own = dict.fromkeys(str(ipaddress.ip_address(each)) for each in listed if "%" not in each)
    pairs = (p for p in _address_pairs(row) if p.mac != mac or str(p.address[0]) not in own)
    return Port(
        id=checked_id(row["logical_port"]),
        network_id=network_id,
        mac=mac,
        fixed_ips=tuple(FixedIp("", address) for address in own),
        owner=ids.get(OWNER_KEY, ""),
        device_id=ids.get(INSTANCE_KEY, ""),
        project_id=ids.get("neutron:project_id", ""),
        admin_state_up=output_match(row["logical_port"]) not in disabled,
        port_security=bool(row["port_security"]),
        address_pairs=tuple(pairs),
    )


def _own_entry(texts: Sequence[str]) -> list[str]:
    """Find the port's own MAC and addresses. The MAC is empty if that is not certain.

    Each MAC of an allowed address pair has an entry too, without addresses, and a tenant can name
    any MAC there. Without port security and DHCP, the only entry is "unknown".
    """
    entries = [
        words for text in texts if (words := text.lower().split()) and MAC.fullmatch(words[0])
    ]
    own = [each for each in entries if each[1:]] or entries
    return own[0] if len(own) == 1 else [""]


def _address_pairs(row: Row) -> Iterator[AddressPair]:
    for mac, *addresses in (text.lower().split() or [""] for text in row["port_security"]):
        for address in addresses if MAC.fullmatch(mac) else ():
            with contextlib.suppress(ValueError):
                if "%" not in address:
                    yield AddressPair(mac, ipaddress.ip_network(address, strict=False))


def _guests(rows: Rows, port_ids: Collection[str]) -> list[Row]:
    """Select the rows of the local interfaces' ports, and of our chassis's external ports."""
    ours = {row["_uuid"] for row in rows.get("Chassis", ())}
    return [
        row
        for row in rows.get("Port_Binding", ())
        if (row["type"] == "" and row["logical_port"] in port_ids)
        or (row["type"] == "external" and ours.intersection(row["chassis"]))
    ]


def _localports(rows: Rows) -> dict[object, Row]:
    """Find each datapath's metadata localport. Load balancers have localports too."""
    return {
        row["datapath"]: row
        for row in sorted(rows.get("Port_Binding", ()), key=lambda row: row["logical_port"])
        if row["type"] == "localport"
        and row["external_ids"].get(INSTANCE_KEY, "").startswith("ovnmeta-")
    }
