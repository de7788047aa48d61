"""Have the real networking-calico write a network's subnets and ports from Neutron to etcd.

Its ML2 driver does not load in a current Neutron, so this calls the two methods that write.
The arguments are the network's id and Neutron's config options.
"""

import os
import sys
import types

from networking_calico.common import config as calico_config
from networking_calico.plugins.ml2.drivers.calico import endpoints, subnets
from neutron import manager, objects
from neutron.common import config
from neutron_lib import context
from neutron_lib.db import api
from neutron_lib.plugins import directory
from oslo_config import cfg


def main(network_id, *argv):
    config.register_common_config_options()
    calico_config.register_options(cfg.CONF, [cfg.IntOpt("project_name_cache_max", default=100)])
    config.init(list(argv))
    objects.register_objects()
    manager.init()
    plugin, admin = directory.get_plugin(), context.get_admin_context()
    on_network = {"network_id": [network_id]}
    for subnet in plugin.get_subnets(admin, on_network):
        subnets.SubnetSyncer(plugin, None).subnet_created(subnet, admin)
    policies = types.SimpleNamespace(write_sgs_to_etcd=lambda *_: None)
    keystone = types.SimpleNamespace(projects=types.SimpleNamespace(list=list))
    syncer = endpoints.WorkloadEndpointSyncer(plugin, None, policies, keystone)
    for port in plugin.get_ports(admin, on_network | {"device_owner": ["compute:nova"]}):
        with api.CONTEXT_WRITER.using(admin):
            syncer.write_endpoint(port, admin)


if __name__ == "__main__":
    main(*sys.argv[1:])
    os._exit(0)  # The plugin has started threads.
