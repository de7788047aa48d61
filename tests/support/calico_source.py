"""Calico mode's port source in the test's own process."""

import contextlib

from metadata_proxy.runtime.thread_group import ThreadGroup
from metadata_proxy.sources.calico.client import EtcdClient
from metadata_proxy.sources.calico.keys import Keys
from metadata_proxy.sources.calico.settings import EtcdSettings
from metadata_proxy.sources.calico.source import CalicoSource
from tests.support.fake_neutron.calico_driver import HOST


@contextlib.contextmanager
def source_of(etcd, region="", compare_seconds=10**5, **settings):
    """By default it makes no comparison, so only its watches can tell it of a change."""
    usual = {"hosts": tuple(each.address for each in etcd.members), "port": etcd.port}
    client = EtcdClient(EtcdSettings(**usual | settings))
    source = CalicoSource(client, Keys(HOST, region), ThreadGroup(), compare_seconds)
    with contextlib.closing(source):
        yield source
