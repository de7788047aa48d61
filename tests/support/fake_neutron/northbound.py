"""Writes to OVN's northbound database what Neutron's ML2/OVN driver writes for each object."""

import ipaddress
import json
import secrets
import uuid


def _mac():
    return f"fa:16:3e:{secrets.token_bytes(3).hex(':')}"


class Northbound:
    """Ports are dicts in the shape of Neutron's API. A call returns before northd has seen it."""

    def __init__(self, central):
        self._nbctl = central.nbctl
        self.cidrs, self.localports, self._dhcp = {}, {}, {}

    def add_network(self, *cidrs, vlan_transparent=False):
        """Each subnet's second address goes to the metadata localport, and IPv4 ones get DHCP.

        On a VLAN-transparent network, OVN answers no ARP.
        """
        network_id, subnets = str(uuid.uuid4()), [*map(ipaddress.ip_network, cidrs)]
        self.cidrs[network_id] = subnets
        name, passes = f"neutron-{network_id}", str(vlan_transparent).lower()
        settings = "set", "Logical_Switch", name, f"other_config:vlan-passthru={passes}"
        self._nbctl("ls-add", name, "--", *settings)
        self.localports[network_id] = self.create_port(
            network_id,
            *(str(subnet[2]) for subnet in subnets),
            kind="localport",
            device_owner="network:distributed",
            device_id=f"ovnmeta-{network_id}",
            port_security_enabled=False,
        )
        for subnet in (each for each in subnets if each.version == 4):
            options = {
                "server_id": subnet[1],
                "server_mac": _mac(),
                "lease_time": 43200,
                "router": subnet[1],
                "classless_static_route": f"{{169.254.169.254/32,{subnet[2]}}}",
            }
            pairs = (f'options:{key}="{value}"' for key, value in options.items())
            self._dhcp[network_id] = self._nbctl("create", "DHCP_Options", f"cidr={subnet}", *pairs)
        return network_id

    def add_security_group(self, port):
        """Put the port in a group that lets everything out, and only the replies in."""
        name = f"pg_{uuid.uuid4().hex}"
        self._nbctl(
            *("pg-add", name, port["id"]),
            *("--", "acl-add", name, "from-lport", 1002, f"inport == @{name}", "allow-related"),
            *("--", "acl-add", name, "to-lport", 1001, f"outport == @{name} && ip", "drop"),
        )

    def bind_external(self, port, chassis):
        """Have a chassis serve an external port. Returns the name of its provider network."""
        network_id, group = port["network_id"], port["id"][:8] + "-group"
        physnet, localnet = network_id[:8], f"provnet-{network_id}"
        self._nbctl(
            *("--may-exist", "lsp-add", f"neutron-{network_id}", localnet),
            *("--", "lsp-set-type", localnet, "localnet"),
            *("--", "lsp-set-addresses", localnet, "unknown"),
            *("--", "lsp-set-options", localnet, f"network_name={physnet}"),
            *("--", "--id=@member", "create", "HA_Chassis", f"chassis_name={chassis}"),
            *("--", "--id=@group", "create", "HA_Chassis_Group", f"name={group}"),
            *("ha_chassis=@member", "--", "set", "Logical_Switch_Port", port["id"]),
            "ha_chassis_group=@group",
        )
        return physnet

    def create_port(self, network_id, *addresses, **fields):
        """`kind` is the Logical_Switch_Port's type. `addresses_column` and `cidrs` replace ours."""
        port = {
            "id": str(uuid.uuid4()),
            "network_id": network_id,
            "mac_address": _mac(),
            "fixed_ips": [{"ip_address": each} for each in addresses],
            "device_owner": "compute:nova",
            "device_id": "",
            "project_id": "",
            "admin_state_up": True,
            "port_security_enabled": True,
            "binding:host_id": "",
            "kind": "",
        } | fields
        self._nbctl("lsp-add", f"neutron-{network_id}", port["id"], "--", *self._settings(port))
        return port

    def update_port(self, port, **fields):
        """Change the port in place."""
        port |= fields
        self._nbctl(*self._settings(port))

    def delete_port(self, port):
        self._nbctl("lsp-del", port["id"])

    def _settings(self, port):
        addresses = [ipaddress.ip_address(each["ip_address"]) for each in port["fixed_ips"]]
        subnets = self.cidrs[port["network_id"]]
        cidrs = (f"{ip}/{next(s for s in subnets if ip in s).prefixlen}" for ip in addresses)
        own = " ".join(map(str, [port["mac_address"], *addresses]))
        keys = {
            "cidrs": port.get("cidrs", " ".join(cidrs)),
            "port_name": port.get("name", ""),
            "network_name": f"neutron-{port['network_id']}",
            **{name: port[name] for name in ("device_id", "device_owner", "project_id")},
        }
        host, pairs = port["binding:host_id"], port.get("allowed_address_pairs", ())
        allowed = [own, *(f"{each['mac_address']} {each['ip_address']}" for each in pairs)]
        other_macs = {each["mac_address"] for each in pairs} - {port["mac_address"]}
        return [
            *("set", "Logical_Switch_Port", port["id"]),
            f'type="{port["kind"]}"',
            f"addresses={json.dumps([port.get('addresses_column', own), *other_macs])}",
            f"port_security={json.dumps(allowed if port['port_security_enabled'] else [])}",
            f"enabled={str(port['admin_state_up']).lower()}",
            f'options={{requested-chassis="{host}"}}' if host else "options={}",
            f"dhcpv4_options={self._dhcp.get(port['network_id'], '[]')}",
            *(f'external_ids:"neutron:{key}"={json.dumps(value)}' for key, value in keys.items()),
        ]
