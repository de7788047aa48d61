"""Search the whole southbound database for ports."""

import time
from collections.abc import Collection
from dataclasses import replace

from metadata_proxy.model.port import Port
from metadata_proxy.model.port_source import PortQuery
from metadata_proxy.sources.ovn import client, schema, southbound
from metadata_proxy.sources.ovn.endpoints import Endpoint
from metadata_proxy.sources.ovn.schema import STRING_MAP, Clause, Database, Row

_TABLES = southbound.DATABASE.tables
_STATE = {"up": schema.optional("boolean"), "options": STRING_MAP}
_DATABASE = Database(
    southbound.NAME, {**_TABLES, "Port_Binding": {**_TABLES["Port_Binding"], **_STATE}}
)


def find(
    endpoint: Endpoint, query: PortQuery, local_ports: Collection[Port], deadline: float
) -> list[Port]:
    """Raises Unavailable.

    OVSDB cannot search inside a string. So unless the query names networks, ports or an instance,
    an address or MAC is found only among `local_ports`.
    """
    searches = {"Port_Binding": _searches(query, local_ports)}
    if not searches["Port_Binding"]:
        return []
    rows = client.select(endpoint, _DATABASE, searches, deadline - time.monotonic())
    local_macs = {port.id: port.mac for port in local_ports}
    found = (port for row in rows["Port_Binding"] if (port := _parse(row)))
    found = (replace(port, mac=port.mac or local_macs.get(port.id, "")) for port in found)
    if not (ports := [port for port in found if query.admits(port)]) or not query.any_network:
        return ports
    flows = [[["match", "==", southbound.output_match(port.id)]] for port in ports]
    rows = client.select(endpoint, _DATABASE, {"Logical_Flow": flows}, deadline - time.monotonic())
    disabled = southbound.disabled_matches(rows)
    return [replace(p, admin_state_up=southbound.output_match(p.id) not in disabled) for p in ports]


def _searches(query: PortQuery, local_ports: Collection[Port]) -> list[list[Clause]]:
    def having(key: str, value: str) -> list[Clause]:
        return [["external_ids", "includes", schema.ovsdb_map({key: value})]]

    ids: Collection[str] = query.port_ids
    if not ids:
        if device_id := query.instance_id or query.router_id:
            return [having(southbound.INSTANCE_KEY, device_id)]
        if query.network_ids:
            return [having(southbound.NETWORK_KEY, f"neutron-{key}") for key in query.network_ids]
        if query.address or query.mac:
            ids = [port.id for port in local_ports if query.admits(port)]
    return [[["logical_port", "==", key]] for key in ids]


def _parse(row: Row) -> Port | None:
    try:
        port = southbound.parse_port(row)
    except ValueError:
        return None  # OVN's own ports have no Neutron ids.
    # In a live migration, the first chassis is the source.
    host = row["options"].get("requested-chassis", "").partition(",")[0]
    return replace(port, active=any(row["up"]), host=host, address_pairs=())
