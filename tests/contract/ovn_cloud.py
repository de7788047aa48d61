"""The OVN source on real databases and northd, behind the fake Neutron's methods."""

import contextlib
import ipaddress
import tempfile
import uuid
from pathlib import Path

from metadata_proxy.runtime.thread_group import ThreadGroup
from metadata_proxy.sources.ovn.endpoints import Endpoint
from metadata_proxy.sources.ovn.source import OvnSource
from tests.lab import install
from tests.support.compute_host import tap_name
from tests.support.fake_neutron.compute_ports import HOST
from tests.support.fake_neutron.northbound import Northbound
from tests.support.ovn import PACKAGES, Central


class OvnCloud:
    """The source's promises start at the southbound database, so each change waits for northd."""

    created_at, outage_text = None, "no connection to"

    def __init__(self, central):
        self._central, self._northbound, self._ports = central, Northbound(central), {}
        self.damage = {"cidrs": "not an address"}
        central.database("db", "openvswitch/vswitch")
        self._vsctl("init", "--", "add-br", "br-int")
        local = Endpoint("ovsdb", (f"unix:{central.folder}/db.sock",))
        self.source = OvnSource(local, Endpoint("southbound", (central.southbound,)), ThreadGroup())

    def _vsctl(self, *argv):
        self._central.run("ovs-vsctl", "--no-wait", *argv)

    def add_network(self):
        self._central.nbctl("ls-add", f"neutron-{(network_id := str(uuid.uuid4()))}")
        return network_id

    def add_subnet(self, network_id, cidr):
        self._northbound.cidrs[network_id] = [ipaddress.ip_network(cidr)]

    def _add(self, network_id, address, **fields):
        port = self._northbound.create_port(network_id, address, **fields)
        self._ports[port["id"]] = port
        self._central.raise_nb_cfg()
        return port

    def create_port(self, network_id, address, **fields):
        port = self._add(network_id, address, **{"binding:host_id": HOST} | fields)
        tap, key = tap_name(port), f"external_ids:iface-id={port['id']}"
        self._vsctl("add-port", "br-int", tap, "--", "set", "Interface", tap, key)
        self.source.refresh().result(60)  # Only local ports are found by their address alone.
        return port

    def add_router(self, network_id, address):
        router = {"device_id": str(uuid.uuid4()), "device_owner": "network:router_interface"}
        return self._add(network_id, address, **router)

    def add_dhcp_port(self, network_id, address):
        return self._add(network_id, address, device_owner="network:dhcp")

    def update_port(self, port_id, **fields):
        self._northbound.update_port(self._ports[port_id], **fields)
        self._central.raise_nb_cfg()

    @contextlib.contextmanager
    def failing(self):
        """A sync needs only the local database, and a search only the southbound one."""
        with self._central.stopped("db"), self._central.stopped("sb"):
            yield


@contextlib.contextmanager
def ovn(_):
    install.apt(*PACKAGES)
    # pytest's own folders are too long for a unix socket's path.
    with tempfile.TemporaryDirectory(prefix="mp-") as name, Central(Path(name, "ovn")) as central:
        yield OvnCloud(central)
