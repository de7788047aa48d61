"""A stand-in Neutron with host mode's calls and with fanout notifications."""

import contextlib
import copy
import ipaddress

import oslo_messaging

from tests.support.deployment import new_id
from tests.support.fake_neutron import dhcp_plugin

HOST = dhcp_plugin.HOST
VERSIONS = {"Port": "1.11", "Subnet": "1.2", "Network": "1.3"}
# The fields of a provider's network, for `add_network`.
PROVIDER = {"provider:network_type": "flat", "provider:physical_network": "physnet1"}

_ELSEWHERE = {"binding:host_id": "network-node"}


def _object(name, data, version="1.0"):
    fields = {"name": name, "namespace": "versionedobjects", "version": version, "data": data}
    return {f"versioned_object.{key}": value for key, value in fields.items()}


def _versioned(kind, item, version=None):
    data = dict(item)
    if "dns_nameservers" in item:
        servers = [{"address": a, "order": n} for n, a in enumerate(item["dns_nameservers"])]
        data["dns_nameservers"] = [_object("DNSNameServer", each) for each in reversed(servers)]
        data["host_routes"] = [_object("Route", each) for each in item["host_routes"]]
    if "fixed_ips" in item:
        data["fixed_ips"] = [_object("IPAllocation", each) for each in item["fixed_ips"]]
    if "binding:host_id" in item:
        data["bindings"] = [_object("PortBinding", {"host": data.pop("binding:host_id")})]
    return _object(kind, data, version or VERSIONS[kind])


class Neutron(dhcp_plugin.Neutron):
    """Host mode's view of Neutron. `quiet()` drops the fanout notifications.

    Ports are bound to HOST unless given another "binding:host_id". They take
    `allowed_address_pairs`, `port_security_enabled` and `admin_state_up`. `inactive` maps a port's
    id to the target of its migration. `calls` includes get_ports.
    """

    def __init__(self, transport_url):
        super().__init__(transport_url)
        self.inactive = {}
        self._servers[0].dispatcher.endpoints.insert(0, _Endpoint(self))

    def cast(self, method, **payload):
        """Send a fanout notification for the object, instead of a cast to a DHCP agent."""
        name, verb, _ = method.split("_")
        kind, deleted = name.title(), verb == "delete"
        key = payload[f"{name}_id"] if deleted else payload[name]["id"]
        if not self._quiet:
            topic = f"neutron-vo-{kind}-{VERSIONS[kind]}"
            target = oslo_messaging.Target(topic=topic, fanout=True, version="1.1")
            oslo_messaging.get_rpc_client(self._transport, target).cast(
                {},
                "push",
                resource_list=[_versioned(kind, {"id": key} if deleted else self._all(kind)[key])],
                event_type="deleted" if deleted else "updated",
            )

    def _all(self, kind):
        return {"Port": self._ports, "Subnet": self.subnets, "Network": self.networks}[kind]

    def add_network(self, **fields):
        return super().add_network(**{"revision_number": 1} | fields)

    def create_port(self, network_id, *addresses, **fields):
        return super().create_port(network_id, *addresses, **{"binding:host_id": HOST} | fields)

    def add_dhcp_port(self, network_id, *addresses, **fields):
        """A central agent's port. Once it is reserved, its device_id is "reserved_dhcp_port"."""
        usual = {
            "device_owner": dhcp_plugin.DHCP_OWNER,
            "device_id": f"dhcp{new_id()}-{network_id}",
        }
        return self.create_port(network_id, *addresses, **_ELSEWHERE | usual | fields)

    def add_router(self, network_id, *addresses, external=False, **fields):
        """Returns the interface of a new router, which has an external gateway if asked."""
        usual = {"device_owner": "network:router_interface", "device_id": new_id()}
        interface = self.create_port(network_id, *addresses, **_ELSEWHERE | usual | fields)
        if external:
            self.set_gateway(interface)
        return interface

    def set_gateway(self, interface):
        """Returns the router's new external port. `remove_port` clears the gateway."""
        self.add_subnet(outside := self.add_network(**{"router:external": True}), "203.0.113.0/24")
        whose = {"device_owner": "network:router_gateway", "device_id": interface["device_id"]}
        return self.create_port(outside, "203.0.113.2", **_ELSEWHERE | whose)

    def fixed_ips(self, network_id, *addresses):
        return [
            {"subnet_id": subnet["id"], "ip_address": address}
            for address in addresses
            for subnet in self._subnets(network_id)
            if ipaddress.ip_address(address) in ipaddress.ip_network(subnet["cidr"])
        ]

    def change_subnet(self, subnet, **fields):
        with self._lock:
            self.subnets[subnet["id"]] = self.subnets[subnet["id"]] | fields
        self.cast("subnet_update_end", subnet=subnet)

    def change_network(self, network_id, **fields):
        with self._lock:
            revision = {"revision_number": self.networks[network_id]["revision_number"] + 1}
            self.networks[network_id] = self.networks[network_id] | revision | fields
        self.cast("network_update_end", network={"id": network_id})

    @contextlib.contextmanager
    def failing(self):
        """Every call fails, as when the database is down."""

        def fail(**_):
            raise RuntimeError("the database is down")

        with contextlib.ExitStack() as stack:
            for method in _METHODS:
                stack.enter_context(self.hook(method, fail))
            yield

    def serve(self, method, arguments):
        """Serve a call without the lock, so that a reply delayed by `holding` blocks no change."""
        self.calls.append((method, arguments))
        if hook := self.hooks.get(method):
            hook(**arguments)
        return copy.deepcopy(getattr(self, method)(**arguments))

    def get_ports(self, filters):
        ports = super().get_ports(filters)
        if not (hosts := set(filters.get("binding:host_id", ()))):
            return ports
        return [p for p in ports if hosts & {p.get("binding:host_id"), self.inactive.get(p["id"])}]

    def _find(self, kind, filters):
        with self._lock:
            every = list(self._all(kind).values())
        return [each for each in every if all(each[key] in filters[key] for key in filters)]

    def get_networks(self, filters, fields):
        found = self._find("Network", filters)
        return [{key: each[key] for key in fields if key in each} for each in found]

    def bulk_pull(self, resource_type, version, filter_kwargs):
        found = self._find(resource_type, filter_kwargs)
        return [_versioned(resource_type, each, version) for each in found]


_METHODS = ("get_ports", "get_networks", "bulk_pull")


class _Endpoint:
    target = oslo_messaging.Target(version="1.10")

    def __init__(self, neutron):
        for method in _METHODS:
            setattr(self, method, lambda _, name=method, **given: neutron.serve(name, given))
