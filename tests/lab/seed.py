"""Fills a lab with numbered networks and guests, and keeps a list of them in its inventory."""

import json
import uuid
from dataclasses import asdict

from tests.lab import services
from tests.lab.cloud import Cloud, Guest, Network


def inventory(lab):
    """The networks and the guests seeded so far."""
    if not lab.inventory.exists():
        return [], []
    stored = json.loads(lab.inventory.read_text())
    return [Network(**row) for row in stored["networks"]], [Guest(**row) for row in stored["ports"]]


def seed(lab, network_count, ports_each, hosts=4):
    """Add a router, networks behind it and guests on each. Return the new guests.

    Every second network also gets a stateful DHCPv6 subnet.
    """
    cloud = Cloud(lab)
    networks, guests = inventory(lab)
    known, router = len(guests), cloud.router()
    for index in range(len(networks), len(networks) + network_count):
        cidr6 = f"fd00:1ab:{index:x}::/64" if index % 2 else None
        network = cloud.network(f"10.{index // 16}.{index % 16 * 16}.0/20", cidr6, router)
        networks.append(network)
        for number in range(len(guests), len(guests) + ports_each):
            guests.append(cloud.port(network, f"vm-{number}", host=f"lab-host-{number % hosts}"))
    cloud.boot(guests[known:])
    stored = {"networks": list(map(asdict, networks)), "ports": list(map(asdict, guests))}
    lab.inventory.write_text(json.dumps(stored, indent=1))
    return guests[known:]


def insert_ports(lab, rows):
    """Insert ports in SQL, which is quicker than the API and sends no cast. Return their ids."""
    ids, statements = [], []
    for network, host, mac, address in rows:
        ids.append(key := str(uuid.uuid4()))
        network_id = network.network_id
        statements.append(f"""
            INSERT INTO standardattributes (resource_type, revision_number, created_at, updated_at)
            VALUES ('ports', 1, NOW(), NOW());
            INSERT INTO ports (id, project_id, name, network_id, mac_address, admin_state_up,
                               status, device_id, device_owner, standard_attr_id)
            VALUES ('{key}', '{network.project_id}', '', '{network_id}', '{mac}', 1,
                    'ACTIVE', UUID(), 'compute:nova', LAST_INSERT_ID());
            INSERT INTO ipallocations (port_id, ip_address, subnet_id, network_id)
            VALUES ('{key}', '{address}', '{network.subnet_ids[0]}', '{network_id}');
            INSERT INTO ml2_port_bindings (port_id, host, vif_type)
            VALUES ('{key}', '{host}', 'bridge');
        """)
    services.sql(lab, f"BEGIN; {''.join(statements)} COMMIT;")
    return ids
