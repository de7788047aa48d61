"""A stand-in Neutron with the DHCP calls and casts. It records them, and fails on demand."""

import contextlib
import copy
import ipaddress
import itertools
import threading

import oslo_messaging

from tests.support.deployment import new_id
from tests.support.fake_neutron import get_ports
from tests.support.held_replies import HeldReplies

HOST = "node-1"
DHCP_OWNER = "network:dhcp"


class Neutron(get_ports.Neutron):
    """A DHCP agent's Neutron. `hooks[method]` runs before that call; `quiet()` drops casts."""

    def __init__(self, transport_url):
        super().__init__(transport_url)
        self.networks, self.subnets, self.hosts = {}, {}, {}
        self.calls, self.ready, self.hooks, self.replies = [], [], {}, []
        self.other_segments = set()
        self.registers, self.knows_agents = True, False
        self._lock = threading.RLock()
        self._quiet = False
        self._macs = itertools.count(1)
        self._servers[0].dispatcher.endpoints.append(_Endpoint(self))
        target = oslo_messaging.Target(exchange="neutron", topic="dhcp_agent", server=HOST)
        self._agent = oslo_messaging.get_rpc_client(self._transport, target)

    def cast(self, method, **payload):
        if not self._quiet:
            self._agent.cast({}, method, payload=payload)

    @contextlib.contextmanager
    def quiet(self):
        self._quiet = True
        try:
            yield
        finally:
            self._quiet = False

    @contextlib.contextmanager
    def hook(self, method, function):
        self.hooks[method] = function
        try:
            yield
        finally:
            del self.hooks[method]

    @contextlib.contextmanager
    def delaying(self, method):
        held = HeldReplies()
        try:
            with self.hook(method, lambda **arguments: held.hold(arguments)):
                yield held
        finally:
            held.release()

    def count(self, method):
        return sum(name == method for name, _ in self.calls)

    def report_state(self, report):
        if not self.registers:
            raise RuntimeError("the database is read-only")
        usual = super().report_state(report)
        if self.replies:
            return self.replies.pop()
        return "alive" if self.knows_agents else usual

    def add_network(self, **fields):
        network = {"id": new_id(), "project_id": "p", "admin_state_up": True, "mtu": 1450}
        with self._lock:
            self.networks[network["id"]], self.hosts[network["id"]] = network | fields, HOST
        self.cast("network_create_end", network={"id": network["id"]})
        return network["id"]

    def delete_network(self, network_id):
        with self._lock:
            del self.networks[network_id], self.hosts[network_id]
            for port in self.ports(network_id):
                del self._ports[port["id"]]
        self.cast("network_delete_end", network_id=network_id)

    def add_subnet(self, network_id, cidr, **fields):
        block = ipaddress.ip_network(cidr)
        subnet = {
            "id": new_id(),
            "network_id": network_id,
            "cidr": cidr,
            "ip_version": block.version,
            "gateway_ip": str(block[1]),
            "enable_dhcp": True,
            "dns_nameservers": [],
            "host_routes": [],
            "ipv6_address_mode": "dhcpv6-stateful" if block.version == 6 else None,
        } | fields
        with self._lock:
            self.subnets[subnet["id"]] = subnet
        self.cast("subnet_create_end", subnet=subnet)
        return subnet

    def delete_subnet(self, subnet):
        with self._lock:
            del self.subnets[subnet["id"]]
            for port in self.ports(subnet["network_id"]):
                kept = [ip for ip in port["fixed_ips"] if ip["subnet_id"] != subnet["id"]]
                self._change(port["id"], fixed_ips=kept)
        self.cast("subnet_delete_end", subnet_id=subnet["id"], network_id=subnet["network_id"])

    def _subnets(self, network_id):
        return [each for each in self.subnets.values() if each["network_id"] == network_id]

    def ports(self, network_id, owner=None):
        with self._lock:
            found = [port for port in self._ports.values() if port["network_id"] == network_id]
        return [port for port in found if owner in (None, port["device_owner"])]

    def _new_port(self, network_id, fixed_ips, **fields):
        mac = f"fa:16:3e:{next(self._macs).to_bytes(3).hex(':')}"
        usual = {"mac_address": mac, "status": "DOWN", "revision_number": 1}
        return self.add_port(network_id, fixed_ips=fixed_ips, **usual | fields)

    def create_port(self, network_id, *addresses, **fields):
        fixed_ips = [
            {"subnet_id": subnet["id"], "ip_address": address}
            for address in addresses
            for subnet in self._subnets(network_id)
            if ipaddress.ip_address(address) in ipaddress.ip_network(subnet["cidr"])
        ]
        port = self._new_port(network_id, fixed_ips, **fields)
        self.cast("port_create_end", port=port)
        return port

    def _change(self, port_id, **fields):
        with self._lock:
            revision = self._ports[port_id]["revision_number"] + 1
            self.update_port(port_id, revision_number=revision, **fields)
            return self._ports[port_id]

    def change_port(self, port, **fields):
        self.cast("port_update_end", port=(changed := self._change(port["id"], **fields)))
        return changed

    def remove_port(self, port):
        self.delete_port(port["id"])
        self.cast("port_delete_end", port_id=port["id"], network_id=port["network_id"])

    def _allocate(self, network_id, asked):
        taken = {ip["ip_address"] for port in self.ports(network_id) for ip in port["fixed_ips"]}

        def free(subnet_id):
            hosts = map(str, ipaddress.ip_network(self.subnets[subnet_id]["cidr"]).hosts())
            return next(each for each in itertools.islice(hosts, 1, None) if each not in taken)

        return [ip | {"ip_address": ip.get("ip_address") or free(ip["subnet_id"])} for ip in asked]

    def get_network_info(self, network_id, **_):
        if network_id not in self.networks:
            return None
        subnets = self._subnets(network_id)
        far = [each for each in subnets if each.get("segment_id") in self.other_segments]
        return self.networks[network_id] | {
            "subnets": [each for each in subnets if each not in far],
            "non_local_subnets": far,
            "ports": self.ports(network_id),
        }

    def get_active_networks_info(self, host, **_):
        ours = [key for key, bound in self.hosts.items() if bound == host and self.reports]
        return [self.get_network_info(key) for key in ours if self.networks[key]["admin_state_up"]]

    def create_dhcp_port(self, host, port):
        asked = port["port"]
        if asked["network_id"] not in self.networks:
            return None
        fixed_ips = self._allocate(asked["network_id"], asked["fixed_ips"])
        fields = {"device_id": asked["device_id"], "device_owner": DHCP_OWNER}
        return self._new_port(asked["network_id"], fixed_ips, **fields, **{"binding:host_id": host})

    def update_dhcp_port(self, host, port_id, port):
        if port_id not in self._ports:
            return None
        fields = port["port"] | {"binding:host_id": host}
        if "fixed_ips" in fields:
            fields["fixed_ips"] = self._allocate(fields["network_id"], fields["fixed_ips"])
        return self._change(port_id, **fields)

    def release_dhcp_port(self, host, network_id, device_id):
        for port in self.ports(network_id):
            if port["device_id"] == device_id:
                del self._ports[port["id"]]

    def dhcp_ready_on_ports(self, port_ids):
        self.ready += port_ids
        for port_id in self._ports.keys() & set(port_ids):
            self.update_port(port_id, status="ACTIVE")

    def serve(self, method, arguments):
        self.calls.append((method, arguments))
        if hook := self.hooks.get(method):
            hook(**arguments)
        with self._lock:
            return copy.deepcopy(getattr(self, method)(**arguments))


class _Endpoint:
    target = oslo_messaging.Target(version="1.10")

    def __init__(self, neutron):
        for method in (
            *("get_network_info", "get_active_networks_info", "dhcp_ready_on_ports"),
            *("create_dhcp_port", "update_dhcp_port", "release_dhcp_port"),
        ):
            setattr(self, method, lambda _, name=method, **given: neutron.serve(name, given))
