"""Fill the OVN lab with other hosts' ports. Neutron's API would take hours to create so many."""

import contextlib
import json
import socket
import uuid

from tests.lab import services

PORTS_PER_NETWORK = 10

_NETWORKS_AT_ONCE = 100


def _transact(lab, operations):
    request = {"id": 0, "method": "transact", "params": ["OVN_Northbound", *operations]}
    with socket.socket(socket.AF_UNIX) as link:
        link.settimeout(120)
        link.connect(str(lab.northbound))
        link.sendall(json.dumps(request).encode())
        text, results = b"", None
        while results is None:
            text += (data := link.recv(2**22))
            assert data, "the northbound database has closed the connection"
            with contextlib.suppress(ValueError):  # A reply is complete when it parses.
                results = json.loads(text)["result"]
    assert not (errors := [each for each in results if each and "error" in each]), errors
    return results


def _row(lab, table, clause, *columns):
    select = {"op": "select", "table": table, "where": [clause], "columns": ["name", *columns]}
    [row] = _transact(lab, [select])[0]["rows"]
    return row


def _insert(table, model, replacements, label):
    text = json.dumps(model)
    for old, new in replacements.items():
        text = text.replace(old, new)
    return {"op": "insert", "table": table, "row": json.loads(text), "uuid-name": label}


def add_copies(lab, guest, count):
    """Add `count` ports, as copies of the rows that Neutron wrote for `guest` and its network.

    Each new network has a metadata localport and nine instances' ports. Returns once northd has put
    them, and their logical flows, in the southbound database. Stop Neutron first.
    """
    columns = "type", "addresses", "port_security", "enabled", "options", "external_ids"
    columns += ("dhcpv4_options",)
    is_localport = ["map", [["neutron:device_id", f"ovnmeta-{guest.network_id}"]]]
    port, localport = (
        _row(lab, "Logical_Switch_Port", clause, *columns)
        for clause in (["name", "==", guest.port_id], ["external_ids", "includes", is_localport])
    )
    name = ["name", "==", f"neutron-{guest.network_id}"]
    switch = _row(lab, "Logical_Switch", name, "other_config", "external_ids")

    def network(number):
        network_id, labels = {guest.network_id: str(uuid.uuid4())}, []
        for place in range(PORTS_PER_NETWORK):
            model = port if place else localport
            own = {
                model["name"]: str(uuid.uuid4()),
                guest.instance_id: str(uuid.uuid4()),
                guest.mac: f"fa:16:3f:{(number << 8 | place).to_bytes(3).hex(':')}",
                guest.ip: f"{guest.ip.rpartition('.')[0]}.{100 + place}",
            }
            labels.append(f"port_{number}_{place}")
            yield _insert("Logical_Switch_Port", model, network_id | own, labels[-1])
        ports = {"ports": ["set", [["named-uuid", label] for label in labels]]}
        yield _insert("Logical_Switch", switch | ports, network_id, f"switch_{number}")

    services.stop(lab, "ovn-northd")  # It would compute everything again after each transaction.
    numbers = range(count // PORTS_PER_NETWORK)
    for first in numbers[::_NETWORKS_AT_ONCE]:
        some = numbers[first : first + _NETWORKS_AT_ONCE]
        _transact(lab, [operation for number in some for operation in network(number)])
    services.start(lab, "ovn-northd")
    services.ovn_ctl(lab, "nb", "--wait=sb", "sync")
