"""The Calico source on a real etcd, behind the fake Neutron's methods."""

import contextlib
import uuid

from tests.lab import install
from tests.support.calico_source import source_of
from tests.support.etcd import PACKAGES, Etcd
from tests.support.fake_neutron.calico_driver import CalicoDriver


class CalicoCloud(CalicoDriver):
    outage_text = "Connection refused"

    def __init__(self, etcd, source):
        super().__init__(etcd)
        self.source, self.failing, self._ports = source, etcd.first.stopped, {}
        self.damage = {"mac_address": "not a MAC"}

    def create_port(self, network_id, address, **fields):
        port = super().create_port(network_id, address, **fields)
        self._ports[port["id"]] = port
        return port

    def add_router(self, network_id, address):
        """Calico has no routers. A search for one finds the port that has its device_id."""
        return self.create_port(network_id, address, device_id=str(uuid.uuid4()))

    def update_port(self, port_id, **fields):
        self._ports[port_id] = self.write_port(self._ports[port_id], **fields)


@contextlib.contextmanager
def calico(folder):
    install.apt(*PACKAGES)
    with Etcd(folder) as etcd, source_of(etcd) as source:
        yield CalicoCloud(etcd, source)
