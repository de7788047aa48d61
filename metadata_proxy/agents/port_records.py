"""Ports and subnets as the state files hold them, in the shapes of Neutron's API. No I/O."""

from dataclasses import replace

from metadata_proxy.model.ids import checked_id
from metadata_proxy.model.network import Subnet
from metadata_proxy.model.port import Port
from metadata_proxy.sources.neutron import parsing
from metadata_proxy.sources.neutron.parsing import Raw


def parse_port(raw: Raw) -> Port:
    if not (interface := raw.get("interface")):
        return parsing.parse_port(raw)
    instances = interface["instances"]
    return replace(
        parsing.parse_port(raw),
        interface_name=interface["name"],
        interface_instances=None if instances is None else frozenset(instances),
        localport_id=interface["localport"] and checked_id(interface["localport"]),
        other_instances=tuple(interface.get("other_instances", ())),
    )


def port_fields(port: Port) -> dict[str, object]:
    instances = port.interface_instances
    interface = {
        "name": port.interface_name,
        "instances": None if instances is None else sorted(instances),
        "localport": port.localport_id,
        "other_instances": port.other_instances,
    }
    return {
        **({"interface": interface} if port.interface_name else {}),
        "id": port.id,
        "network_id": port.network_id,
        "mac_address": port.mac,
        "device_owner": port.owner,
        "device_id": port.device_id,
        "project_id": port.project_id,
        "admin_state_up": port.admin_state_up,
        "port_security_enabled": port.port_security,
        "allowed_address_pairs": [
            {"mac_address": pair.mac, "ip_address": str(pair.address)}
            for pair in port.address_pairs
        ],
        "fixed_ips": [{"subnet_id": i.subnet_id, "ip_address": i.address} for i in port.fixed_ips],
        "dns_assignment": [
            {"ip_address": ip.address, "hostname": ip.hostname, "fqdn": ip.fqdn}
            for ip in port.fixed_ips
        ],
        "extra_dhcp_opts": [
            {"opt_name": o.name, "opt_value": o.value, "ip_version": o.version}
            for o in port.options
        ],
    }


def subnet_fields(subnet: Subnet) -> dict[str, object]:
    return {
        "id": subnet.id,
        "cidr": str(subnet.cidr),
        "enable_dhcp": subnet.dhcp,
        "gateway_ip": subnet.gateway,
        "dns_nameservers": subnet.resolvers,
        "host_routes": [
            {"destination": r.destination, "nexthop": r.next_hop} for r in subnet.routes
        ],
        "ipv6_address_mode": subnet.address_mode,
        "ipv6_ra_mode": subnet.ra_mode,
        "segment_id": subnet.segment_id,
    }
