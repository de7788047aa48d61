"""Write ports and subnets to etcd as Calico's Neutron driver does.

interop/test_calico_driver.py compares this with the real driver. Ports and subnets are dicts, as
in Neutron's API.
"""

import ipaddress
import json
import secrets
import uuid

HOST = "node-1"
ENDPOINTS = "/calico/resources/v3/projectcalico.org/workloadendpoints"


def _host_route(address):
    return f"{address}/{128 if ':' in address else 32}"


class CalicoDriver:
    def __init__(self, etcd, region=""):
        self.etcd, self.subnets = etcd, {}
        self.namespace = f"openstack-region-{region}" if region else "openstack"
        self.subnet_prefix = f"/calico/dhcp/v2/{f'region-{region}' if region else 'no-region'}/"

    def subnet_key(self, subnet):
        return f"{self.subnet_prefix}subnet/{subnet['id']}"

    def subnet_value(self, subnet):
        value = {name: subnet[name] for name in ("network_id", "cidr", "gateway_ip", "host_routes")}
        if subnet["dns_nameservers"]:
            value["dns_servers"] = subnet["dns_nameservers"]
        if subnet.get("ipv6_ra_mode") and subnet.get("ipv6_address_mode"):
            value |= {name: subnet[name] for name in ("ipv6_ra_mode", "ipv6_address_mode")}
        return json.dumps(value)

    def _endpoint_name(self, port):
        parts = port["binding:host_id"], "openstack", port["device_id"], port["id"]
        return "-".join(part.replace("-", "--") for part in parts)

    def endpoint_key(self, port):
        return f"{ENDPOINTS}/{self.namespace}/{self._endpoint_name(port)}"

    def endpoint_value(self, port):
        allowed = [_host_route(each["ip_address"]) for each in port["allowed_address_pairs"]]
        spec = {
            "orchestrator": "openstack",
            "workload": port["device_id"],
            "node": port["binding:host_id"],
            "endpoint": port["id"],
            "interfaceName": f"tap{port['id'][:11]}",
            "mac": port["mac_address"],
            "ipNetworks": [_host_route(ip["ip_address"]) for ip in port["fixed_ips"]] + allowed,
            "allowedIps": allowed,
        }
        for ip in port["fixed_ips"]:
            if gateway := self.subnets.get(ip["subnet_id"], {}).get("gateway_ip"):
                spec[f"ipv{ipaddress.ip_address(gateway).version}Gateway"] = gateway
        annotations = {"openstack.projectcalico.org/network-id": port["network_id"]}
        for each in port.get("dns_assignment", ())[:1]:
            annotations["openstack.projectcalico.org/fqdn"] = each["fqdn"]
        labels = {
            "projectcalico.org/namespace": self.namespace,
            "projectcalico.org/orchestrator": "openstack",
            "projectcalico.org/openstack-project-id": port["project_id"],
            "projectcalico.org/openstack-project-name": "project",
            "projectcalico.org/openstack-project-parent-id": "default",
        }
        metadata = {
            "name": self._endpoint_name(port),
            "namespace": self.namespace,
            "uid": str(uuid.uuid4()),
            "creationTimestamp": "2001-09-09T01:46:40Z",
            "labels": labels,
            "annotations": annotations,
        }
        head = {"apiVersion": "projectcalico.org/v3", "kind": "WorkloadEndpoint"}
        return json.dumps(head | {"metadata": metadata, "spec": spec})

    def add_network(self):
        return str(uuid.uuid4())

    def new_subnet(self, network_id, cidr, **fields):
        subnet = {"id": str(uuid.uuid4()), "network_id": network_id, "cidr": cidr}
        subnet |= {"gateway_ip": str(ipaddress.ip_network(cidr)[1])}
        subnet |= {"host_routes": [], "dns_nameservers": []} | fields
        self.subnets[subnet["id"]] = subnet
        return subnet

    def add_subnet(self, network_id, cidr, **fields):
        return self.update_subnet(self.new_subnet(network_id, cidr, **fields))

    def update_subnet(self, subnet, **fields):
        subnet |= fields
        self.etcd.write({self.subnet_key(subnet): self.subnet_value(subnet)})
        return subnet

    def subnets_of(self, network_id):
        return [each for each in self.subnets.values() if each["network_id"] == network_id]

    def delete_subnet(self, subnet):
        self.etcd.write({self.subnet_key(self.subnets.pop(subnet["id"])): None})

    def new_port(self, network_id, *addresses, fqdn=None, **fields):
        def fixed_ip(address):
            holds = ipaddress.ip_address(address)
            subnets = self.subnets_of(network_id)
            ids = (each["id"] for each in subnets if holds in ipaddress.ip_network(each["cidr"]))
            return {"ip_address": address, "subnet_id": next(ids, None)}

        return {
            "id": str(uuid.uuid4()),
            "network_id": network_id,
            "mac_address": "fa:16:3e:" + secrets.token_bytes(3).hex(":"),
            "fixed_ips": [*map(fixed_ip, addresses)],
            "allowed_address_pairs": [],
            "dns_assignment": [{"fqdn": fqdn}] if fqdn else [],
            "device_id": str(uuid.uuid4()),
            "project_id": uuid.uuid4().hex,
            "binding:host_id": HOST,
        } | fields

    def create_port(self, network_id, *addresses, **fields):
        return self.write_port(self.new_port(network_id, *addresses, **fields))

    def write_port(self, port, **fields):
        """Return the changed port. A new host or instance leaves the old endpoint behind."""
        port = port | fields
        self.etcd.write({self.endpoint_key(port): self.endpoint_value(port)})
        return port

    def delete_port(self, port):
        self.etcd.write({self.endpoint_key(port): None})
